"""CUDA tensors. The ranks share one GPU and stage, or use NCCL.

These run on a card, and on the model in `xtask/peers/cuda`.
"""

import ctypes
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import pytest
import rankwise
import torch
import torch.distributed as dist
from gpus import (
    CARRIERS,
    full,
    has_nccl,
    needs_gpu,
    on_2_and_4_gpus,
    on_gpus,
    run_on_gpus,
    take_gpu,
)
from harness import LIMIT_SECONDS, all_gather_single, fork, join, reduce_scatter_single, same
from torch.distributed import DistBackendError
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from waiting import await_peer, signal_peers, until

# Several pieces, when staged.
LONG = 1_000_003
# GPU cycles that outlast anything the host does meanwhile.
PAUSE = 200_000_000


def column(count: int, value: float) -> torch.Tensor:
    """A strided tensor."""
    return full(2 * count, value)[::2]


def busy_stream() -> torch.cuda.Stream:
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(PAUSE)
    return stream


def premul_sum(factor: object) -> dist.ReduceOp:
    return torch._C._distributed_c10d._make_nccl_premul_sum(factor)


@on_gpus
def test_only_nccl_lets_the_host_past_a_blocking_call(rank: int) -> None:
    data = full(4, rank + 1)
    torch.cuda._sleep(10 * PAUSE)
    (options := dist.AllreduceOptions()).asyncOp = False
    assert dist.group.WORLD.allreduce([data], options).is_completed() != has_nccl()
    same(data, full(4, 3))


@on_2_and_4_gpus
def test_every_collective(rank: int, size: int) -> None:
    total, last = size * (size + 1) / 2, size - 1
    for count in (0, 5, LONG // last):
        own, whole = full(count, rank + 1), torch.cat([full(count, it + 1) for it in range(size)])
        dist.all_reduce(data := own.clone(), dist.ReduceOp.AVG)
        same(data, full(count, total / size))
        dist.broadcast(data := own.clone(), last)
        same(data, full(count, size))
        dist.reduce(data := own.clone(), 0)
        same(data, own if rank else full(count, total))
        all_gather_single(data := full(size * count, 0), own)
        same(data, whole)
        dist.all_gather(parts := [full(count, 0) for _ in range(size)], own)
        same(torch.cat(parts), whole)
        reduce_scatter_single(data := full(count, 0), whole)
        same(data, size * own)
        dist.all_to_all_single(data := full(size * count, 0), whole + 10 * rank)
        same(data, torch.cat([own + 10 * it for it in range(size)]))
        dist.scatter(data := full(count, 0), parts if rank == 0 else None, 0)
        same(data, own)
        dist.gather(2 * own, parts if rank == last else None, last)
        same(torch.cat(parts), whole * (2 if rank == last else 1))
    dist.all_reduce(bits := full(3, 1 << rank).int(), dist.ReduceOp.BOR)
    same(bits, full(3, (1 << size) - 1).int())
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    assert objects == [{"rank": it} for it in range(size)]
    dist.barrier(device_ids=[torch.cuda.current_device()])


@on_2_and_4_gpus
def test_strided_and_uneven_lists(rank: int, size: int) -> None:
    ranks = range(size)
    for async_op in (False, True):
        gathered, shard = [column(3 + 2 * it, 0) for it in ranks], column(3 + 2 * rank, 0)
        shares = [(full if it % 2 else column)(3 + 2 * it, it + 1) for it in ranks]
        sent = [column(2 + rank, 10 * rank + to) for to in ranks]
        received = [full(2 + it, 0) for it in ranks]
        works = [
            dist.all_gather(gathered, column(3 + 2 * rank, rank + 1), async_op=async_op),
            dist.reduce_scatter(shard, shares, async_op=async_op),
            dist.all_to_all(received, sent, async_op=async_op),
        ]
        for work in filter(None, works):
            work.wait()
        same(gathered, shares)
        same(shard, size * shares[rank])
        same(received, [full(2 + it, 10 * it + rank) for it in ranks])


@on_gpus
def test_each_rank_has_its_own_factor(rank: int) -> None:
    for dtype in (torch.float32, torch.float16):
        for factor in (rank + 2.0, full(1, rank + 2).to(dtype)):
            dist.all_reduce(data := full(5, rank + 1).to(dtype), premul_sum(factor))
            same(data, full(5, 8).to(dtype))
            whole, shard = full(10, rank + 1).to(dtype), full(5, 0).to(dtype)
            reduce_scatter_single(shard, whole, premul_sum(factor), async_op=True).wait()
            same([shard, whole], [data, full(10, rank + 1).to(dtype)])


@on_gpus
def test_operations_on_one_tensor_follow_each_other(rank: int) -> None:
    with torch.cuda.stream(busy_stream()):
        strided, scaled, parts = column(4, 1), full(4, 1), [full(4, 0), full(4, 0)]
        works = [dist.all_reduce(strided, async_op=True) for _ in range(3)]
        works += [
            dist.all_reduce(scaled, op, async_op=True)
            for op in (dist.ReduceOp.SUM, premul_sum(3.0))
        ]
        works += [
            dist.all_gather(parts, scaled, async_op=True),
            dist.all_reduce(parts[1], async_op=True),
        ]
        for work in works:
            work.wait()
        same([strided, scaled, *parts], [full(4, it) for it in (8, 12, 12, 24)])


@on_gpus
def test_a_blocking_call_completes_the_earlier_ones(rank: int) -> None:
    for value in range(50):
        dist.all_reduce(data := column(4, value), async_op=True)
        dist.all_reduce(on_cpu := torch.ones(LONG), async_op=True)
        dist.barrier()
        assert on_cpu[-1] == 2
        same(data.clone(), full(4, 2 * value))


@on_gpus
def test_a_call_follows_the_current_stream_and_a_wait_holds_back_any(rank: int) -> None:
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    for is_strided in (False, True):
        data = full(2 * LONG, 0)[:: 1 + is_strided]
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(PAUSE)
            data += rank + 1
            work = dist.all_reduce(data, async_op=True)
        with torch.cuda.stream(consumer):
            work.wait()
            same(data.cpu(), torch.full(data.shape, 3.0))


@on_gpus
def test_a_wait_does_not_block_the_host(rank: int) -> None:
    if rank == 1:
        await_peer("waited")
    work = dist.all_reduce(data := full(LONG, rank + 1), async_op=True)
    work.wait()
    if rank == 0:
        assert not work.is_completed()
        assert work.result()[0] is data
        signal_peers("waited")
    same(data, full(LONG, 3))
    work.wait(timedelta(seconds=60))
    assert work.is_completed()


@on_gpus
def test_a_dropped_tensor_is_not_reused_under_its_operation(rank: int) -> None:
    if rank == 1:
        await_peer("reused")
    work = all_gather_single(whole := full(2 * LONG, 0), full(LONG, rank + 1), async_op=True)
    others = [full(LONG, 9) for _ in range(4)]
    signal_peers("reused")
    work.wait()
    same(whole, torch.cat([full(LONG, 1), full(LONG, 2)]))
    same(others, [full(LONG, 9)] * 4)


@on_gpus
def test_a_tensor_from_another_stream_needs_no_record_stream(rank: int) -> None:
    own, whole = full(LONG, rank + 1), full(2 * LONG, 0)
    with torch.cuda.stream(busy_stream()):
        all_gather_single(whole, own, async_op=True).wait()
    del own
    others = [full(LONG, 9) for _ in range(4)]
    torch.cuda.synchronize()
    same([whole, *others], [torch.cat([full(LONG, 1), full(LONG, 2)]), *[full(LONG, 9)] * 4])


@on_gpus
def test_a_dropped_output_is_not_reused_under_its_copy(rank: int) -> None:
    data, caller = column(LONG, 1), torch.cuda.Stream()
    torch.cuda.synchronize()
    if rank == 1:
        await_peer("busy")
    with torch.cuda.stream(caller):
        work = dist.all_reduce(data, async_op=True)
        torch.cuda._sleep(5 * PAUSE)
    signal_peers("busy")
    memory = weakref.ref(data.untyped_storage())
    del data, work
    until(lambda: memory() is None)
    other = full(2 * LONG, 9)
    torch.cuda.synchronize()
    same(other, full(2 * LONG, 9))


@on_gpus
def test_a_kept_work_lets_go_of_its_inputs(rank: int) -> None:
    memory = weakref.ref((own := full(4, 1)).untyped_storage())
    (work := dist.all_gather([full(4, 0), full(4, 0)], own, async_op=True)).wait()
    del own
    until(lambda: memory() is None)
    same(work.result(), [full(4, 1)] * 2)


@on_gpus
def test_every_way_of_waiting_follows_a_late_copy(rank: int) -> None:
    ways: list[Callable[[dist.Work], object]] = [
        lambda work: work.wait(timedelta(seconds=60)),
        lambda work: until(work.is_completed),
        lambda work: work.get_future().wait(),
        lambda work: work.get_future().then(lambda done: done.value()).wait(),
    ]
    for turn, (wait, is_batch) in enumerate(
        (it, is_batch) for it in ways for is_batch in (False, True)
    ):
        data, backend = column(4, rank + 1), dist.group.WORLD._get_backend(torch.device("cuda"))
        torch.cuda.synchronize()
        if rank == 1:
            await_peer(f"busy {turn}")
        with torch.cuda.stream(torch.cuda.Stream()):
            if is_batch:
                backend._start_coalescing()
                dist.all_reduce(full(1, 0), async_op=True)
            work = dist.all_reduce(data, async_op=True)
            if is_batch:
                work = backend._end_coalescing()
            if rank == 0:
                torch.cuda._sleep(PAUSE)
        signal_peers(f"busy {turn}")
        wait(work)
        assert data.tolist() == [3.0] * 4, turn


@on_gpus
def test_a_future_orders_its_callback(rank: int) -> None:
    for data in (full(LONG, rank + 1), full(2 * LONG, rank + 1)[::2]):
        future = dist.all_reduce(data, async_op=True).get_future()
        same(future.then(lambda done: done.value()[0] * 2).wait(), full(LONG, 6))


@on_gpus
def test_a_wait_holds_back_any_stream_for_a_sparse_all_reduce(rank: int) -> None:
    data, consumer = full(LONG, rank + 1).to_sparse(), torch.cuda.Stream()
    work = dist.all_reduce(data, dist.ReduceOp.AVG, async_op=True)
    with torch.cuda.stream(consumer):
        work.wait()
        same(data.values().cpu(), torch.full((LONG,), 1.5))


@on_2_and_4_gpus
def test_a_batch_of_messages(rank: int, size: int) -> None:
    wide, source = full(2 * LONG, 0), (rank - 1) % size
    ops = [
        dist.P2POp(dist.irecv, wide[::2], source),
        dist.P2POp(dist.isend, full(LONG, rank + 1), (rank + 1) % size),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    same([wide[::2], wide[1::2]], [full(LONG, source + 1), full(LONG, 0)])


@on_gpus
def test_a_message_may_cross_to_the_host(rank: int) -> None:
    with torch.cuda.stream(busy_stream()):
        if rank == 0:
            dist.send(column(5, 7), 1)
            dist.recv(data := column(5, 0))
            same(data, full(5, 8))
        else:
            dist.recv(data := torch.zeros(5), 0)
            dist.send(data + 1, 0)


@on_2_and_4_gpus
def test_a_graph_takes_what_nccl_carries_and_refuses_the_rest(rank: int, size: int) -> None:
    data, strided, parts = full(4, 0), column(4, 0), [full(4, 0) for _ in range(size)]
    (earlier := dist.all_reduce(full(4, 1), async_op=True)).wait()

    def step() -> None:
        dist.all_reduce(data)
        gathering = dist.all_gather(parts, data, async_op=True)
        dist.all_reduce(strided, async_op=True).get_future().wait()
        gathering.wait()

    refused = [
        lambda: dist.all_reduce(data, dist.ReduceOp.MAX),
        lambda: dist.all_reduce(data, dist.ReduceOp.MAX, async_op=True),
        lambda: dist.send(data, rank ^ 1),
    ]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        earlier.wait()
        data += 1
        for call in refused if has_nccl() else [*refused, step]:
            with pytest.raises(DistBackendError, match="cannot be captured"):
                call()
        if has_nccl():
            step()
    for value in (1, 2):
        data.fill_(value), strided.fill_(value)
        graph.replay()
        if not has_nccl():
            step()
        same([strided, *parts], [full(4, size * value), *[full(4, size * (value + 1))] * size])


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_group_that_is_bound_to_a_device_can_be_split(carrier: str) -> None:
    def body(rank: int, folder: Path) -> None:
        join(rank, 4, folder, device_id=take_gpu(rank, carrier))
        dist.barrier()
        dist.all_reduce(data := full(4, rank + 1))
        same(data, full(4, 10))
        for pair in (dist.split_group(split_ranks=[[0, 1]]), dist.new_group([0, 1])):
            if rank < 2:
                dist.all_reduce(data := full(4, rank + 1), group=pair)
                same(data, full(4, 3))
        dist.destroy_process_group()

    fork(4, body)


@on_gpus
def test_a_nan_wins_a_maximum(rank: int) -> None:
    dist.all_reduce(data := full(1, 1 if rank else float("nan")), dist.ReduceOp.MAX)
    assert data.isnan().item()


@on_gpus
def test_the_cpu_has_an_order_of_its_own(rank: int) -> None:
    """As when `dcp.async_save` gathers in a thread while training goes on."""
    objects = [None, None]
    saver = threading.Thread(target=dist.all_gather_object, args=(objects, rank))
    if rank == 0:
        saver.start()
    dist.all_reduce(data := full(4, rank + 1))
    dist.barrier()
    if rank == 1:
        saver.start()
    saver.join()
    assert (objects, data.tolist()) == ([0, 1], [3.0] * 4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_no_thread_makes_a_context_on_another_gpu() -> None:
    def body(rank: int, folder: Path) -> None:
        torch.cuda.set_device(1)
        join(rank, 2, folder)
        dist.all_reduce(column(4, 1), async_op=True).get_future().then(lambda _: None).wait()
        flags, is_active = ctypes.c_uint(), ctypes.c_int(-1)
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(is_active))
        assert is_active.value == 0
        dist.destroy_process_group()

    fork(2, body)


@on_gpus
def test_a_refusal_is_raised_once(rank: int) -> None:
    (options := dist.AllreduceCoalescedOptions()).reduceOp = dist.ReduceOp.BAND
    with pytest.raises(DistBackendError, match="cannot reduce f"):
        dist.group.WORLD.allreduce_coalesced([full(4, 1), full(4, 1).half()], options).wait()


@on_2_and_4_gpus
def test_a_mismatch_is_raised_before_anything_can_be_saved(rank: int, size: int) -> None:
    def compute_and_save() -> None:
        dist.all_reduce(data := full(5 if rank == 1 else 4, 1))
        dist.gather_object(data.tolist(), None if rank else [None] * size)

    with pytest.raises(DistBackendError, match=r"rank 1 called all_reduce\(sum, f32 x 5\) on a"):
        compute_and_save()


@on_gpus
def test_a_failure_on_the_cpu_is_one_on_the_gpu(rank: int) -> None:
    dist.all_reduce(torch.ones(4 + rank), async_op=True)
    for call in (dist.barrier, lambda: dist.all_reduce(full(4, 1))):
        with pytest.raises(DistBackendError, match=r"rank 1 called all_reduce\(sum, f32 x 5\)"):
            call()


@needs_gpu
def test_an_abort_ends_a_first_call_that_waits_for_its_peers() -> None:
    def body(rank: int, folder: Path) -> None:
        take_gpu(rank, "nccl")
        join(rank, 2, folder)
        if rank == 1:
            time.sleep(0.2)
            dist.group.WORLD.abort()
        with pytest.raises(DistBackendError, match=r"rank 1 aborted the group: abort\(\) was"):
            dist.all_reduce(full(4, 1))

    fork(2, body)


@pytest.mark.parametrize("carrier", CARRIERS)
def test_the_survivors_of_a_death_shrink_their_group(carrier: str) -> None:
    def body(rank: int) -> None:
        dist.barrier()
        if rank == 2:
            for peer in (0, 1, 3):
                await_peer(f"waited {peer}")
            os._exit(1)
        dist.all_reduce(full(4, 1), async_op=True).wait()
        signal_peers(f"waited {rank}")
        torch.cuda.synchronize()
        with pytest.raises(DistBackendError, match="rank 2 died"):
            dist.barrier()
        dist.shrink_group([2])
        dist.all_reduce(data := full(4, rank))
        dist.barrier()
        same(data, full(4, 4))

    run_on_gpus(4, carrier, body, dying=[2])


@on_gpus
def test_with_nccl_a_step_of_ddp_waits_for_nobody(rank: int) -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False).cuda())
    inputs = full(4, rank + 1)
    for step in range(4):
        # DDP's first steps agree on its buckets.
        if step == 3 and rank == 1 and has_nccl():
            await_peer("ahead")
        model.zero_grad()
        model(inputs).backward(full(1, 1))
    signal_peers("ahead")
    same(model.module.weight.grad[0], full(4, 1.5))


@on_2_and_4_gpus
def test_ddp_averages_gradients(rank: int, size: int) -> None:
    for hook in (None, default_hooks.allreduce_hook, default_hooks.fp16_compress_hook):
        layers = [torch.nn.Linear(64, 64, bias=False) for _ in range(4)]
        for layer in layers:
            torch.nn.init.eye_(layer.weight)
        model = torch.nn.Sequential(*layers).cuda()
        parallel = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
        if hook:
            parallel.register_comm_hook(None, hook)
        for _ in range(3):
            parallel.zero_grad()
            parallel(full(64, rank + 1)).sum().backward()
            mean = full(64 * 64, (size + 1) / 2).view(64, 64)
            same([layer.weight.grad for layer in layers], [mean] * 4)


@on_gpus
def test_compressed_gradients_go_through_the_host(rank: int) -> None:
    os.environ["RANKWISE_TRANSPORT"] = "tcp"
    dist.destroy_process_group()
    Path("apart").mkdir(exist_ok=True)
    join(rank, 2, Path("apart").resolve())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300, 1, bias=False).cuda())
    compressor, inputs = rankwise.compress(model, "int4"), torch.linspace(0, 1, 300)
    total = torch.zeros(300)
    for _ in range(3):
        model.zero_grad()
        model((inputs * (rank + 1)).cuda()).sum().backward()
        total += model.module.weight.grad.cpu()[0]
    owed = compressor.state_dict()["residuals"]["weight"][0]
    assert owed.any()
    torch.testing.assert_close(total + owed, 4.5 * inputs)


@needs_gpu
@pytest.mark.parametrize(
    ("carrier", "ending"),
    [("staged", it) for it in ("call", "exit", "early exit")]
    + [("nccl", it) for it in ("call", "cpu call", "exit", "destroy")],
)
def test_a_failure_after_the_last_wait_is_not_lost(
    carrier: str, ending: str, tmp_path: Path
) -> None:
    command = [sys.executable, Path(__file__).with_name("cuda_job.py"), ending, carrier]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with (tmp_path / "stderr").open("w") as file:
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, stderr=file, timeout=LIMIT_SECONDS, check=False
        )
    printed, is_lost = (tmp_path / "stderr").read_text(), ending.endswith("exit")
    assert printed.count("has gone on with bad data: rank 1 died") == 1, printed
    assert ("nobody waited for has failed: rank 1 died" in printed) == is_lost, printed
    assert done.returncode == is_lost, printed


@on_gpus
def test_a_group_with_other_members_takes_cuda_tensors(rank: int) -> None:
    if hasattr(dist, "_reconfigure"):
        dist.all_gather_object(handles := [None, None], dist._get_reconfigure_handle())
        dist._reconfigure(1, handles[::-1]).wait()
        dist.broadcast(data := full(3, rank), src=0)
        same(data, full(3, 1))
    if rank == 0:
        dist.shrink_group([1 - dist.get_rank()])
        dist.all_reduce(data := full(3, 5))
        same(data, full(3, 5))
