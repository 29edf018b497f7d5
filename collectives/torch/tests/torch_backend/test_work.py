"""Messages, and the handles of operations under way."""

import ctypes
import os
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import ranks, same
from torch.distributed import DistBackendError
from waiting import await_peer, signal_peers, until


@ranks(3)
def test_a_receive_from_anyone_tells_the_sender(rank: int) -> None:
    group = dist.new_group([1, 2])
    data = torch.tensor([float(rank)])
    if rank == 0:
        sources = [(dist.recv(data, tag=-5), data.item()) for _ in range(2)]
        assert sorted(sources) == [(1, 1.0), (2, 2.0)]
        return
    dist.send(data, 0, tag=-5)
    if rank == 1:
        assert dist.recv(data, group=group) == 2
    else:
        dist.send(data, 1, group=group)


@pytest.mark.parametrize("count", [0, 3, 1 << 19])
@ranks(3)
def test_a_batch_goes_round_a_ring(rank: int, count: int) -> None:
    wide = torch.zeros(count, 2)
    ops = [
        dist.P2POp(dist.isend, torch.full((count,), rank + 1.0), (rank + 1) % 3),
        dist.P2POp(dist.irecv, wide[:, 0], (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    same(wide, torch.tensor([(rank - 1) % 3 + 1.0, 0.0]).expand(count, 2))


@ranks(2)
def test_receives_complete_in_any_order_without_a_wait(rank: int) -> None:
    if rank == 1:
        dist.send(torch.tensor([2.0]), 0, tag=2)
        await_peer("second came")
        dist.send(torch.tensor([1.0]), 0, tag=1)
        return
    wide = torch.full((2, 2), 9.0)
    first, second = dist.irecv(wide[:, 0], 1, tag=1), dist.irecv(wide[:, 1], tag=2)
    futures = first.get_future(), second.get_future()
    futures[1].wait()
    assert second._source_rank() == 1 and not first.is_completed() and not futures[0].done()
    signal_peers("second came")
    until(first.is_completed)
    same(wide, torch.tensor([[1.0, 2.0], [9.0, 9.0]]))


@ranks(2)
def test_a_message_that_does_not_fit_stays(rank: int) -> None:
    if rank == 1:
        dist.send(torch.ones(4), 0)
        return
    with pytest.raises(DistBackendError, match="is f32 x 4, but the buffer is f32 x 3"):
        dist.recv(torch.zeros(3), 1)
    assert dist.recv(torch.zeros(4), 1) == 1


@ranks(2)
def test_a_receives_deadline_counts_only_while_someone_waits(rank: int) -> None:
    world = dist.group.WORLD
    standing = dist.irecv(torch.zeros(1), 1 - rank)
    dist.barrier()
    world.set_timeout(timedelta(seconds=0.2))
    time.sleep(1)
    assert not standing.is_completed()
    signal_peers(f"slept {rank}")
    await_peer(f"slept {1 - rank}")
    with pytest.raises(DistBackendError, match="timeout"):
        standing.wait()


@ranks(2)
def test_one_calls_timeout_leaves_messages_alone(rank: int) -> None:
    world, data = dist.group.WORLD, torch.zeros(1 << 20)
    if rank == 0:
        sending = dist.isend(data, 1)
    time.sleep(2.5 + 0.2 * rank)
    world.monitored_barrier(timedelta(seconds=2))
    assert world._get_backend(data.device)._get_sequence_number_for_group() == 1
    sending.wait() if rank == 0 else dist.recv(data, 0)


@ranks(2)
def test_a_wait_that_times_out_fails_nothing(rank: int) -> None:
    data = torch.ones(2)
    if rank == 1:
        await_peer("timed out")
    work = dist.all_reduce(data, async_op=True)
    if rank == 0:
        with pytest.raises(DistBackendError, match="timed out"):
            work.wait(timedelta(milliseconds=120))
        assert not work.is_completed() and work.is_success()
        signal_peers("timed out")
    future = work.get_future()
    assert work.wait(timedelta(seconds=60)) and future.done()
    same(work.result(), [torch.full((2,), 2.0)])


@ranks(2)
def test_a_callback_may_wait_for_another_operation(rank: int) -> None:
    def again(done: torch.Future) -> torch.Tensor:
        dist.all_reduce(done.value()[0])
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    if rank == 1:
        await_peer("chained")
    future = dist.all_reduce(torch.ones(2), async_op=True).get_future().then(again)
    signal_peers("chained")
    same(future.wait(), torch.full((2,), 8.0))


@ranks(2)
def test_callbacks_may_wait_for_later_futures(rank: int) -> None:
    if rank == 1:
        await_peer("chained")
    futures = [dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(4)]
    sums = [it.then(lambda done: done.value()[0] + futures[-1].wait()[0]) for it in futures[:-1]]
    signal_peers("chained")
    same(torch.futures.wait_all(sums), [torch.tensor([4.0])] * 3)
    assert dist.barrier(async_op=True).get_future().wait() == []


@ranks(2)
def test_a_callback_of_either_future_may_wait_for_its_work(rank: int) -> None:
    if rank == 1:
        await_peer("chained")
    work = dist.all_reduce(torch.ones(1), async_op=True)
    futures = [
        it.then(lambda _: work.wait()) for it in (work.get_future_result(), work.get_future())
    ]
    signal_peers("chained")
    assert torch.futures.wait_all(futures) == [True, True]


@ranks(2)
def test_a_forked_child_does_not_answer_for_its_parents_work(rank: int) -> None:
    until(
        (refused := dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND, async_op=True)).is_completed
    )
    refused.get_future_result().wait()
    standing = dist.irecv(torch.ones(1), 1 - rank)
    standing.get_future_result()
    if (child := os.fork()) == 0:
        with pytest.raises(DistBackendError, match="fork"):
            standing.get_future().wait()
        dist.destroy_process_group()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(DistBackendError, match="cannot reduce"):
        refused.wait()


@ranks(2)
def test_a_future_does_not_wait_for_a_later_operation(rank: int) -> None:
    if rank == 1:
        await_peer("asked")
        dist.barrier()
        await_peer("first came")
        dist.barrier()
        return
    first, second = dist.barrier(async_op=True), dist.barrier(async_op=True)
    futures = second.get_future(), first.get_future()
    signal_peers("asked")
    futures[1].wait()
    signal_peers("first came")
    futures[0].wait()


@ranks(2)
def test_many_operations_keep_their_order(rank: int) -> None:
    tensors = [torch.full((index % 50, 2), float(index))[:, : index % 3] for index in range(600)]
    futures = [dist.all_reduce(tensor, async_op=True).get_future() for tensor in tensors]
    for index, (result,) in enumerate(torch.futures.wait_all(futures)):
        same(result, torch.full_like(result, 2.0 * index))


@ranks(2)
def test_operations_on_one_strided_tensor_follow_each_other(rank: int) -> None:
    if rank == 1:
        await_peer("started")
    column = torch.ones(4, 2)[:, 0]
    works = [dist.all_reduce(column, async_op=True) for _ in range(2)]
    sparse = dist.all_reduce(torch.ones(2).to_sparse(), async_op=True)
    signal_peers("started")
    dist.all_reduce(column)
    assert all(work.is_completed() for work in [*works, sparse])
    same(column, torch.full((4,), 8.0))


@ranks(2)
def test_a_future_that_a_gradient_hook_takes_may_outlive_the_pass(rank: int) -> None:
    tied, futures = torch.ones(2, requires_grad=True), []
    tied.register_post_accumulate_grad_hook(
        lambda it: futures.append(dist.all_reduce(it.grad, async_op=True).get_future())
    )
    if rank == 1:
        await_peer("passed")
    (tied * (rank + 1)).sum().backward()
    signal_peers("passed")
    same(futures[0].wait(), [torch.full((2,), 3.0)])


@ranks(2)
def test_a_future_is_completed_without_the_gil(rank: int) -> None:
    if rank == 1:
        await_peer("asked")
    future = dist.all_reduce(torch.ones(1 << 16), async_op=True).get_future()
    # From here on this thread keeps the GIL, since none of these calls gives it up.
    sys.setswitchinterval(1000)
    ctypes.PyDLL(None).creat(b"asked", 0o600)
    deadline = time.monotonic() + 30
    while not future.done():
        assert time.monotonic() < deadline
        ctypes.PyDLL(None).usleep(1000)


@pytest.mark.parametrize("call", ["blocking", "wait", "recv", "new_group"])
@ranks(2)
def test_other_threads_run_while_one_waits(rank: int, call: str) -> None:
    if rank == 0:
        threading.Timer(0.1, signal_peers, ["ran"]).start()
    else:
        await_peer("ran")
    {
        "blocking": dist.barrier,
        "wait": lambda: dist.barrier(async_op=True).wait(),
        "recv": lambda: (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank),
        "new_group": dist.new_group,
    }[call]()
