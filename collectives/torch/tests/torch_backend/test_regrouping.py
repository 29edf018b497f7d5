"""PyTorch's own ways to change a group's members: `shrink_group` and `reconfigure`."""

import itertools
import os
import signal
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import TIMEOUT, fork, join, ranks, same
from torch.distributed import DistBackendError, shrink_group
from torch.distributed.distributed_c10d import SHRINK_ABORT
from waiting import await_peer, signal_peers

reconfigurable = pytest.mark.skipif(
    not hasattr(dist, "_reconfigure"), reason="PyTorch has reconfigure from 2.14"
)


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def gather(own: int, group: dist.ProcessGroup | None = None) -> list[int]:
    found = [torch.tensor(-1) for _ in range(dist.get_world_size(group))]
    dist.all_gather(found, torch.tensor(own), group)
    return [it.item() for it in found]


def check_default(own: int, members: list[int]) -> None:
    assert gather(own) == members
    assert (dist.get_rank(), dist.get_world_size()) == (members.index(own), len(members))
    assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(len(members)))
    dist.broadcast(last := torch.tensor(own), src=len(members) - 1)
    assert last == members[-1]
    assert gather(own, dist.new_group()) == members
    # A collective may fail on a slower rank if a faster one dies just after it.
    name = "-".join(map(str, members))
    signal_peers(f"{own} checked {name}")
    for member in members:
        await_peer(f"{member} checked {name}")


def failure(group: dist.ProcessGroup | None = None) -> DistBackendError:
    with pytest.raises(DistBackendError) as caught:
        dist.barrier(group)
    return caught.value


def test_the_default_group_outlives_two_ranks_and_its_store(capfd: pytest.CaptureFixture) -> None:
    def body(rank: int, folder: Path) -> None:
        os.chdir(folder)
        files = dist.FileStore("port", 4)
        if rank == 0:
            server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            files.set("port", str(server.port))
        store = dist.TCPStore("127.0.0.1", int(files.get("port")))
        dist.init_process_group("rankwise", store=store, rank=rank, world_size=4, timeout=TIMEOUT)
        dist.new_group([0, 1])
        members = [0, 1, 2, 3]
        for victim in (0, 2):
            check_default(rank, members)
            if rank == victim:
                die()
            lost = failure().ranks
            assert lost == [members.index(victim)]
            assert shrink_group(lost) is dist.group.WORLD
            members.remove(victim)
        check_default(rank, [1, 3])
        assert dist.get_backend() == "rankwise"
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([float(rank)])).backward()
        same(model.module.weight.grad, torch.tensor([[2.0]]))
        dist.destroy_process_group()

    fork(4, body, dying=[0, 2])
    assert "rankwise:" not in capfd.readouterr().err


@ranks(4, dying=[1, 2])
def test_a_shrink_that_overlooks_a_death_names_it_and_can_be_repeated(rank: int) -> None:
    check_default(rank, [0, 1, 2, 3])
    if rank in (1, 2):
        die()
    known, overlooked = (1, 2) if rank == 0 else (2, 1)
    with pytest.raises(DistBackendError) as caught:
        shrink_group([known])
    assert caught.value.ranks == [overlooked]
    shrink_group([1, 2])
    check_default(rank, [0, 3])


@ranks(4, dying=[2, 3])
def test_ranks_meet_after_a_shrink_that_succeeded_on_some_only(rank: int) -> None:
    check_default(rank, [0, 1, 2, 3])
    if rank == 3:
        die()
    # Rank 1 takes part, but goes on as if the next death had failed its call.
    if rank == 1:
        ignored = dist.group.WORLD._get_backend(torch.device("cpu")).shrink([3], 0, None)
        ignored.barrier(dist.BarrierOptions()).wait()
    else:
        shrink_group([3])
    signal_peers(f"shrunk {rank}")
    if rank == 2:
        await_peer("shrunk 0")
        await_peer("shrunk 1")
        die()
    shrink_group([2, 3] if rank == 1 else failure().ranks)
    check_default(rank, [0, 1])


@ranks(4, dying=[2, 3])
def test_a_death_just_after_a_shrink_is_not_blamed_on_the_first(rank: int) -> None:
    check_default(rank, [0, 1, 2, 3])
    if rank == 3:
        die()
    shrink_group([3])
    if rank == 2:
        die()
    error = failure()
    assert (error.ranks, error.cause) == ([2], "died")


@ranks(4, dying=[2])
def test_a_subgroup_outlives_a_rank(rank: int) -> None:
    group = dist.new_group([1, 2, 3])
    check_default(rank, [0, 1, 2, 3])
    if rank == 2:
        die()
    if rank != 0:
        lost = failure(group).ranks
        assert lost == [2]
        group = shrink_group([dist.get_group_rank(group, it) for it in lost], group)
        assert gather(rank, group) == dist.get_process_group_ranks(group) == [1, 3]
        dist.broadcast(data := torch.tensor(rank), src=3, group=group)
        assert (data, dist.get_rank(group), dist.get_rank()) == (3, rank // 2, rank)


@ranks(3)
def test_a_healthy_rank_can_be_excluded(rank: int) -> None:
    group = dist.new_group()
    if rank != 0:
        assert gather(rank, shrink_group([0], group)) == [1, 2]
    check_default(rank, [0, 1, 2])
    if rank == 1:
        await_peer("shrunk 0")
        return await_peer("shrunk 2")
    stuck = dist.all_reduce(torch.ones(1), async_op=True)
    shrink_group([1], shrink_flags=SHRINK_ABORT)
    with pytest.raises(DistBackendError, match="SHRINK_ABORT"):
        stuck.wait()
    check_default(rank, [0, 2])
    signal_peers(f"shrunk {rank}")


def join_later(rank: int, size: int, folder: Path) -> list[str]:
    """Everyone's handles. Each process has its own launcher's name for the job."""
    os.chdir(folder)
    os.environ["RANKWISE_JOB"] = f"launch {rank}"
    join(rank, size, folder, enable_reconfigure=True)
    store = dist.FileStore("handles", size)
    store.set(str(rank), dist._get_reconfigure_handle())
    return [store.get(str(it)).decode() for it in range(size)]


@reconfigurable
def test_members_come_and_go() -> None:
    rounds = [
        [[0, 1, 2]],
        [[0, 1, 2]],  # The same again.
        [[3, 2, 0]],  # One comes as another goes, and the order changes.
        [[0, 1], [2, 3]],
        [[2, 3, 0, 1]],  # Two groups merge.
        [[0], [1], [2], [3]],
    ]

    def body(rank: int, folder: Path) -> None:
        handles = join_later(rank, 4, folder)
        assert dist._supports_reconfigure()
        with pytest.raises(DistBackendError, match="no members until a call of reconfigure"):
            dist.barrier()
        for uuid, members in enumerate(itertools.chain(*rounds)):
            if rank in members:
                dist._reconfigure(uuid, [handles[it] for it in members]).wait()
                check_default(rank, members)
        dist._reconfigure(100, set(handles)).get_future().wait()
        check_default(rank, [0, 1, 2, 3])
        dist.destroy_process_group()

    fork(4, body)


@reconfigurable
def test_reconfiguring_gets_over_a_death_and_an_abort() -> None:
    def body(rank: int, folder: Path) -> None:
        handles = join_later(rank, 3, folder)
        dist._reconfigure(1, handles).wait()
        check_default(rank, [0, 1, 2])
        if rank == 0:
            die()
        dist.all_reduce(torch.ones(1), async_op=True)  # Nobody waits for it.
        assert failure().ranks == [0]
        with pytest.raises(DistBackendError, match="rank 0"):
            dist._reconfigure(2, handles, timeout=timedelta(seconds=0.3))
        dist._reconfigure(3, handles[1:], timeout=timedelta(seconds=59)).wait()
        assert dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout == TIMEOUT
        check_default(rank, [1, 2])
        signal_peers(str(folder / f"checked-{rank}"))
        await_peer(str(folder / f"checked-{3 - rank}"))
        dist.group.WORLD.abort()
        dist._reconfigure(4, handles[:0:-1]).wait()
        check_default(rank, [2, 1])
        dist.destroy_process_group()

    fork(3, body, dying=[0])


@reconfigurable
@ranks(2)
def test_a_reconfigured_subgroup_goes_by_its_own_ranks(rank: int) -> None:
    group = dist.new_group()
    dist.all_gather_object(handles := [None, None], dist._get_reconfigure_handle(group))
    dist._reconfigure(1, handles[::-1], group).wait()
    with pytest.raises(ValueError, match="can't be matched to the job's"):
        dist.broadcast(torch.ones(1), src=0, group=group)
    dist.broadcast(data := torch.tensor(rank), group_src=0, group=group)
    assert (data, group.rank()) == (1, 1 - rank)
    check_default(rank, [0, 1])


@reconfigurable
@ranks(2)
def test_a_rank_that_reconfigures_releases_those_that_wait_for_it(rank: int) -> None:
    dist.all_gather_object(handles := [None, None], dist._get_reconfigure_handle())
    for uuid, given, reason in [
        (1, [handles[1 - rank]], "own handle is not among"),
        (1, handles * 2, "is listed twice"),
        (1, [*handles, "gloo"], "handle 2 is not one of rankwise's"),
    ]:
        with pytest.raises(DistBackendError, match=reason):
            dist._reconfigure(uuid, given)
    check_default(rank, [0, 1])
    if rank == 1:
        assert failure().cause == "left"
    dist._reconfigure(1, handles[::-1]).wait()
    with pytest.raises(DistBackendError, match="the uuid 1 was already used"):
        dist._reconfigure(1, handles)
    check_default(rank, [1, 0])
