"""The default group as the face of a group whose members change."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import rankwise
import torch
import torch.distributed as dist
from harness import LIMIT_SECONDS, fork, join, ranks, run, same
from rankwise._default import follow, take
from torch.distributed import DistBackendError
from waiting import await_peer, signal_peers

JOINING = r"still joining a running job.*after the loop over `job.batches\(\)`.*job.step == 0"


def check_default(rank: int, size: int) -> None:
    world = dist.group.WORLD
    assert (dist.get_rank(), dist.get_world_size()) == (world.rank(), world.size()) == (rank, size)
    assert dist.get_process_group_ranks(world) == list(range(size))
    dist.broadcast(data := torch.tensor(rank), src=size - 1)
    assert data == size - 1
    dist.all_gather_object(found := [None] * size, rank)
    assert found == list(range(size))
    ends = dist.new_group(sorted({0, size - 1}))
    if rank in (0, size - 1):
        dist.broadcast(data := torch.tensor(rank), src=size - 1, group=ends)
        assert data == size - 1 and dist.get_rank(ends) == min(rank, 1)


@ranks(3)
def test_rank_and_size_follow_the_group(rank: int) -> None:
    world, pair, whole = dist.group.WORLD, dist.new_group([0, 2]), take()
    check_default(rank, 3)
    follow(whole, rank, 3)
    assert rank == 1 or dist.get_rank(pair) == rank // 2
    check_default(rank, 3)
    if (fewer := whole.subgroup([2, 0])) is not None:
        follow(fewer, fewer.rank, 2)
        check_default(1 - rank // 2, 2)
        with pytest.raises(ValueError, match="members have changed since this group was made"):
            dist.broadcast(torch.ones(1), src=0, group=pair)
    follow(whole, rank, 3)
    check_default(rank, 3)
    assert dist.group.WORLD is world
    dist.destroy_process_group()
    del world
    gc.collect()
    whole.barrier()
    whole.close()


@ranks(3)
def test_errors_name_the_ranks_of_the_present_default_group(rank: int) -> None:
    with take() as whole:
        if (fewer := whole.subgroup([1, 2])) is None:
            return
        follow(fewer, rank - 1, 2)
        if rank == 2:
            # An abort would also fail a peer that is still forming the group.
            await_peer("formed")
            fewer.abort("enough")
        else:
            signal_peers("formed")
        with pytest.raises(DistBackendError, match=r"\[1, 2\] here are now .* 0-1") as caught:
            dist.barrier()
        assert caught.value.ranks == [1]


@ranks(2)
def test_a_group_that_was_replaced_or_dropped_stays_open(rank: int) -> None:
    whole = take()
    follow(whole.subgroup([1, 0]), 1 - rank, 2)
    gc.collect()
    whole.subgroup([0, 1]).close()  # This closes the groups that were dropped.
    check_default(1 - rank, 2)
    whole.close()


def test_the_default_group_is_made_if_there_is_none() -> None:
    def body(rank: int, folder: Path) -> None:
        assert take() is None
        follow(None, 4, 5)
        assert (dist.get_rank(), dist.get_world_size(), take()) == (4, 5, None)
        dist.barrier()
        dist.barrier(async_op=True).get_future().wait()
        for call in (
            lambda: dist.all_reduce(torch.ones(1)),
            lambda: dist.isend(torch.ones(1), 0),
            lambda: dist.broadcast_object_list([1], 4),
            lambda: rankwise.empty(1),
            dist.new_group,
        ):
            with pytest.raises(DistBackendError, match=JOINING):
                call()
        with rankwise.ProcessGroup.from_env() as alone:
            with pytest.raises(ValueError, match="cannot be rank 1 of 2"):
                follow(alone, 1, 2)
            for _ in range(2):
                follow(alone, 0, 1)
                check_default(0, 1)
                with pytest.raises(RuntimeError, match="share no store"):
                    dist.new_group(backend="gloo")
                dist.destroy_process_group()
            follow(None, 0, 1)
            dist.destroy_process_group()

    fork(1, body)


def test_another_backends_default_group_is_refused() -> None:
    def body(rank: int) -> None:
        for call in (take, lambda: follow(None, 0, 1)):
            with pytest.raises(DistBackendError, match=r'"gloo".*init_process_group\("rankwise"\)'):
                call()
        dist.all_reduce(data := torch.ones(1))
        same(data, torch.ones(1))

    run(1, body, "gloo")


def test_detailed_debugging_is_refused() -> None:
    def body(rank: int, folder: Path) -> None:
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        join(rank, 1, folder)
        with pytest.raises(DistBackendError, match="TORCH_DISTRIBUTED_DEBUG=DETAIL"):
            take()

    fork(1, body)


def test_a_newcomer_waits_for_nobody() -> None:
    program = """if True:
        from torch.distributed import barrier, get_rank, get_world_size, init_process_group
        init_process_group("rankwise")
        barrier()
        from rankwise._default import take
        print(get_rank(), get_world_size(), take())
    """
    # With no MASTER_ADDR, looking for the store would be an error.
    launch = {"RANK": "2", "WORLD_SIZE": "4", "RANKWISE_JOIN": "127.0.0.1:1"}
    command, environment = [sys.executable, "-c", program], os.environ | launch
    output = subprocess.check_output(command, env=environment, text=True, timeout=LIMIT_SECONDS)
    assert output == "2 4 None\n"
