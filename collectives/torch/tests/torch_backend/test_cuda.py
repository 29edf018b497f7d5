"""CUDA tensors. Two ranks share one GPU, or have one each and so use NCCL."""

import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import (
    all_gather_single,
    await_peer,
    fork,
    join,
    reduce_scatter_single,
    same,
    signal_peers,
)
from torch.distributed import DistBackendError

# Unlike `is_available`, this leaves CUDA fit for use after a fork.
GPUS = torch.cuda.device_count()
LONG = 2_000_003
# GPU cycles that outlast anything the host does meanwhile.
PAUSE = 200_000_000

Body = Callable[[int], None]


def needs(gpus: int) -> object:
    reason = f"needs a PyTorch with CUDA, and {gpus} GPU(s)"
    return pytest.param(gpus, marks=pytest.mark.skipif(gpus > GPUS, reason=reason))


def on_gpus(body: Body) -> Callable[[int], None]:
    """Makes a test of a function of the rank, which is run after a first operation."""

    @pytest.mark.parametrize("gpus", [needs(1), needs(2)])
    def test(gpus: int) -> None:
        def joined(rank: int, folder: Path) -> None:
            os.chdir(folder)
            torch.cuda.set_device(rank % gpus)
            join(rank, 2, folder)
            dist.all_reduce(full(1, 0.0))
            os.environ["TEST_GPUS"] = str(gpus)
            body(rank)
            torch.cuda.synchronize()
            dist.destroy_process_group()

        fork(2, joined)

    return test


def full(count: int, value: float) -> torch.Tensor:
    return torch.full((count,), float(value), device="cuda")


@on_gpus
def test_every_collective(rank: int) -> None:
    for count in (0, 5, LONG):
        own, both = full(count, rank + 1), torch.cat([full(count, 1), full(count, 2)])
        dist.all_reduce(data := own.clone(), dist.ReduceOp.AVG)
        same(data, full(count, 1.5))
        dist.broadcast(data := own.clone(), 1)
        same(data, full(count, 2))
        dist.reduce(data := own.clone(), 0)
        same(data, full(count, 2 if rank else 3))
        all_gather_single(data := full(2 * count, 0), own)
        same(data, both)
        dist.all_gather(parts := [full(count, 0), full(count, 0)], own)
        same(torch.cat(parts), both)
        reduce_scatter_single(data := full(count, 0), both)
        same(data, 2 * own)
        dist.all_to_all_single(data := full(2 * count, 0), both)
        same(data, torch.cat([own, own]))
        dist.scatter(data := full(count, 0), parts if rank == 0 else None, 0)
        same(data, own)
        dist.gather(2 * own, parts if rank == 1 else None, 1)
        same(torch.cat(parts), both * (rank + 1))
    dist.all_reduce(bits := full(3, 1 + rank).int(), dist.ReduceOp.BOR)
    same(bits, full(3, 3).int())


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
    if os.environ["TEST_GPUS"] == "2":
        torch.cuda._sleep(10 * PAUSE)
    elif rank == 1:
        await_peer("waited")
    work = dist.all_reduce(data := full(LONG, rank + 1), async_op=True)
    work.wait()
    if rank == 0:
        assert not work.is_completed()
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


@on_gpus
def test_a_batch_of_messages(rank: int) -> None:
    wide = full(2 * LONG, 0)
    ops = [
        dist.P2POp(dist.irecv, wide[::2], 1 - rank),
        dist.P2POp(dist.isend, full(LONG, rank + 1), 1 - rank),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    same([wide[::2], wide[1::2]], [full(LONG, 2 - rank), full(LONG, 0)])


@on_gpus
def test_a_mismatch_is_raised_by_its_call(rank: int) -> None:
    with pytest.raises(DistBackendError, match=r"rank 1 called all_reduce\(sum, f32 x 5\) on a"):
        dist.all_reduce(full(4 + rank, 1))


@on_gpus
def test_ddp_averages_gradients(rank: int) -> None:
    layers = [torch.nn.Linear(64, 64, bias=False) for _ in range(4)]
    for layer in layers:
        torch.nn.init.eye_(layer.weight)
    model = torch.nn.Sequential(*layers).cuda()
    parallel = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    for _ in range(3):
        parallel.zero_grad()
        parallel(full(64, rank + 1)).sum().backward()
        same([layer.weight.grad for layer in layers], [full(64 * 64, 1.5).view(64, 64)] * 4)


@pytest.mark.parametrize("gpus", [needs(1)])
def test_a_failure_after_the_last_wait_is_not_lost(gpus: int) -> None:
    def body(rank: int, folder: Path) -> None:
        os.chdir(folder)
        torch.cuda.set_device(0)
        join(rank, 2, folder)
        dist.all_reduce(data := full(4, 1))
        if rank == 1:
            await_peer("waited")
            os._exit(1)
        dist.all_reduce(data, async_op=True).wait()
        signal_peers("waited")
        torch.cuda.synchronize()
        with pytest.raises(DistBackendError, match="rank 1 died"):
            dist.destroy_process_group()

    fork(2, body, dying=[1])
