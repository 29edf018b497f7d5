"""What a rank is told when a peer fails, and when its user interrupts it."""

import os
import pickle
import signal
import threading
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import fork, join, ranks, run, same
from torch.distributed import DistBackendError
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from waiting import await_peer, signal_peers, until


def die_once_all_are_here(rank: int, victim: int) -> None:
    signal_peers(f"here {rank}")
    if rank == victim:
        for peer in range(dist.get_world_size()):
            await_peer(f"here {peer}")
        os.kill(os.getpid(), signal.SIGKILL)


def poll(work: dist.Work) -> None:
    until(work.is_completed)
    assert not work.is_success()
    # Before 2.14 PyTorch can't convert any backend's exception.
    raise work.exception() if torch.__version__ >= (2, 14) else work.result()


WAITS: dict[str, Callable[[], object]] = {
    "blocking": lambda: dist.all_reduce(torch.ones(4)),
    "wait": lambda: dist.all_reduce(torch.ones(4), async_op=True).wait(),
    "queued": lambda: (dist.barrier(async_op=True).is_completed(), dist.barrier()),
    "recv": lambda: dist.recv(torch.ones(4), 1),
    "new_group": dist.new_group,
}
LOOKS: dict[str, Callable[[], object]] = {
    "future": lambda: dist.all_reduce(torch.ones(4), async_op=True).get_future().wait(),
    "poll": lambda: poll(dist.barrier(async_op=True)),
}


@pytest.mark.parametrize("way", [*WAITS, *LOOKS])
@ranks(3, dying=[1])
def test_a_death_is_named(rank: int, way: str) -> None:
    die_once_all_are_here(rank, 1)
    with pytest.raises(DistBackendError, match=r"rank 1 died.*\[rank 1 is pid \d+") as caught:
        (WAITS | LOOKS)[way]()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.rank, error.ranks, error.cause) == (1, [1], "died")
    assert error.host in str(error) and error.operation in str(error)


@ranks(1)
def test_only_a_failure_has_a_rank(rank: int) -> None:
    with pytest.raises(DistBackendError) as caught:
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)
    assert caught.value.rank is caught.value.cause is caught.value.operation is None
    assert not hasattr(DistBackendError("another backend's"), "rank")


@ranks(4, dying=[3])
def test_a_subgroup_names_the_rank_in_the_job_and_the_rest_go_on(rank: int) -> None:
    pair = dist.new_group([1, 3])
    die_once_all_are_here(rank, 3)
    if rank == 1:
        with pytest.raises(DistBackendError, match="rank 3 died"):
            dist.barrier(pair)
    data = torch.ones(1)
    dist.all_reduce(data, group=dist.new_group([0, 1, 2]))
    same(data, torch.tensor([3.0]))


def test_a_subgroup_of_another_backends_job_explains_its_numbers() -> None:
    def body(rank: int) -> None:
        pair = dist.new_group([1, 2], backend="rankwise")
        if rank:
            note = r"0-1 here are the job's ranks \[1, 2\]"
            with pytest.raises(DistBackendError, match=note) as caught:
                dist.all_reduce(torch.ones(rank), group=pair)
            assert sorted(caught.value.ranks) == [1, 2]

    run(3, body, "gloo")


@pytest.mark.parametrize("variant", ["plain", "hook", "static_graph", "find_unused_parameters"])
@ranks(2, dying=[1])
def test_a_death_is_named_in_ddps_backward(rank: int, variant: str) -> None:
    options = {} if variant in ("plain", "hook") else {variant: True}
    model = DistributedDataParallel(torch.nn.Linear(4, 4), **options)
    if variant == "hook":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    loss = model(torch.ones(4)).sum()
    die_once_all_are_here(rank, 1)
    with pytest.raises(DistBackendError, match="rank 1 died") as caught:
        loss.backward()
    assert (caught.value.rank, caught.value.cause) == (1, "died")


@ranks(3)
def test_different_calls_are_shown_side_by_side(rank: int) -> None:
    message = r"ranks 0-1 called all_reduce\(sum, f32 x 4\); rank 2 called all_reduce\(sum, i32 x 4"
    with pytest.raises(DistBackendError, match=message):
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 2 else torch.float32))


@ranks(2)
def test_a_call_refused_on_one_rank_is_not_made_up_for_by_the_next(rank: int) -> None:
    if rank == 1:
        with pytest.raises(DistBackendError, match="cannot be an output"):
            dist.all_reduce(torch.ones(1).expand(4))
    with pytest.raises(DistBackendError, match="operation 1: .*rank 1 called .*refused"):
        dist.all_reduce(torch.ones(4))


@pytest.mark.parametrize("way", ["monitored_barrier", "set_timeout"])
@ranks(4)
def test_a_deadline_names_all_late_ranks(rank: int, way: str) -> None:
    # Earlier, PyTorch's function is for Gloo alone.
    owner = dist if torch.__version__ >= (2, 14) else dist.group.WORLD
    owner.monitored_barrier(timeout=timedelta(seconds=60))
    if rank in (1, 3):
        await_peer("failed")
    with pytest.raises(DistBackendError, match="ranks 1,3 are alive but haven't made the call"):
        if rank == 2:
            signal_peers("waiting")
            dist.barrier()
        elif rank != 0:
            # The others did enter the first, which so succeeds if the verdict is still on its way.
            dist.barrier()
            dist.barrier()
        await_peer("waiting")
        if way == "set_timeout":
            dist.group.WORLD.set_timeout(timedelta(seconds=1))
            dist.barrier()
        owner.monitored_barrier(timeout=timedelta(seconds=1))
    signal_peers("failed")


def test_a_new_group_can_follow_a_failed_one() -> None:
    def body(rank: int, folder: Path) -> None:
        join(rank, 2, folder)
        if rank == 0:
            dist.distributed_c10d._abort_process_group()
        else:
            with pytest.raises(DistBackendError, match="rank 0 aborted the group"):
                dist.barrier()
            dist.destroy_process_group()
        (again := folder / "again").mkdir(exist_ok=True)
        join(rank, 2, again)
        dist.barrier()
        dist.destroy_process_group()

    fork(2, body)


@pytest.mark.parametrize("told_by", ["destroy", "wait", "call"])
@ranks(2, dying=[1])
def test_an_error_that_the_group_survives_hides_no_later_failure(rank: int, told_by: str) -> None:
    with pytest.raises(DistBackendError, match="another shape"):
        dist.all_reduce(torch.ones(4 + rank).to_sparse())
    if rank == 0:
        work = dist.all_reduce(torch.ones(4), async_op=True)
    die_once_all_are_here(rank, 1)
    until(work.is_completed)
    ways = {"destroy": dist.destroy_process_group, "wait": work.wait, "call": dist.barrier}
    with pytest.raises(DistBackendError, match="rank 1 died"):
        ways[told_by]()
    # It is raised once: the harness destroys the group, with no error.


@ranks(2, dying=[1])
def test_a_failure_of_another_group_hides_no_later_loss(rank: int) -> None:
    with pytest.raises(DistBackendError, match="rank 1 called"):
        dist.all_reduce(torch.ones(1 + rank), group=dist.new_group())
    if rank == 0:
        work = dist.all_reduce(torch.ones(4), async_op=True)
    die_once_all_are_here(rank, 1)
    until(work.is_completed)
    with pytest.raises(DistBackendError, match="rank 1 died"):
        dist.destroy_process_group()


@pytest.mark.parametrize("handle", ["kept", "dropped"])
@ranks(2, dying=[1])
def test_a_send_that_nobody_waited_for_is_missed_at_the_end(rank: int, handle: str) -> None:
    if rank == 0:
        works = [dist.isend(torch.ones(1 << 22), 1)]
        if handle == "dropped":
            works.clear()
    die_once_all_are_here(rank, 1)
    with pytest.raises(DistBackendError, match="rank 1 died"):
        dist.destroy_process_group()


@pytest.mark.parametrize("handle", ["kept", "dropped", "polled"])
@ranks(2)
def test_a_refusal_that_nobody_waited_for_is_raised_at_the_end(rank: int, handle: str) -> None:
    work = dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND, async_op=True)
    if handle == "polled":
        until(work.is_completed)
    elif handle == "dropped":
        del work
    dist.barrier()
    with pytest.raises(DistBackendError, match="and cannot reduce f32"):
        dist.destroy_process_group()


@ranks(2)
def test_a_rank_that_ends_with_an_error_does_not_wait_for_its_work(rank: int) -> None:
    if rank == 1:
        with pytest.raises(DistBackendError, match="rank 0 aborted the group: KeyError: 'batch'"):
            dist.recv(torch.ones(1), 0)
        return
    with pytest.raises(KeyError):
        try:
            dist.barrier(async_op=True)
            raise KeyError("batch")
        finally:
            dist.destroy_process_group()


def press_ctrl_c_soon() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()


@pytest.mark.parametrize("way", [*WAITS, "backward", "hook", "destroy"])
@ranks(2)
def test_ctrl_c_ends_a_wait(rank: int, way: str) -> None:
    loss = (model := DistributedDataParallel(torch.nn.Linear(4, 4)))(torch.ones(4)).sum()
    waits = WAITS | {
        "backward": loss.backward,
        "hook": lambda: (
            model.register_comm_hook(None, default_hooks.fp16_compress_hook),
            loss.backward(),
        ),
        "destroy": lambda: (dist.barrier(async_op=True), dist.destroy_process_group()),
    }
    dist.barrier()
    if rank == 0:
        press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            waits[way]()
        signal_peers("interrupted")
    else:
        await_peer("interrupted")
        with pytest.raises(DistBackendError, match="rank 0 was interrupted"):
            # A subgroup that was being formed is the one that fails.
            dist.new_group() if way == "new_group" else dist.recv(torch.ones(1), 0)


def test_ctrl_c_ends_the_wait_for_other_ranks_to_start() -> None:
    def body(rank: int, folder: Path) -> None:
        import rankwise  # noqa: F401

        press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            (folder / str(rank)).mkdir()
            join(rank, 2, folder / str(rank), timeout=timedelta(hours=1))

    fork(2, body)


@ranks(2)
def test_a_signal_handler_that_returns_disturbs_nothing(rank: int) -> None:
    def handler(*_: object) -> None:
        with pytest.raises(DistBackendError, match="signal handler cannot use the group"):
            dist.barrier()
        signal_peers("handled")

    if rank == 0:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
    else:
        await_peer("handled")
    data = torch.ones(1)
    dist.all_reduce(data)
    same(data, torch.tensor([2.0]))


@ranks(2)
def test_a_signal_handler_may_destroy_the_group(rank: int) -> None:
    if rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: dist.destroy_process_group())
        signal.setitimer(signal.ITIMER_REAL, 0.5)
    else:
        await_peer("destroyed")
    with pytest.raises(DistBackendError, match="a signal handler destroyed it"):
        dist.barrier() if rank == 0 else dist.recv(torch.ones(1), 0)
    signal_peers("destroyed")


@ranks(2)
def test_the_built_in_fp16_hook(rank: int) -> None:
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    model(torch.tensor([rank + 1.0])).backward()
    same(model.module.weight.grad, torch.tensor([[1.5]]))
