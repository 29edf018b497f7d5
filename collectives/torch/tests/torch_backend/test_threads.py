"""Long reductions on a rank's several cores."""

import contextlib
import faulthandler
import multiprocessing
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import LIMIT_SECONDS, fork, join, ranks, run, same


@pytest.fixture(autouse=True)
def four_lanes(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("RANKWISE_THREADS", "4")


def threads_left_by_a_sum(rank: int) -> int:
    torch.set_num_threads(1)
    ours, theirs = (torch.arange(2.0**21) / (3 + peer) for peer in (rank, 1 - rank))
    expected = ours + theirs
    torch.set_num_threads([3, 1][rank])
    before = set(Path("/proc/self/task").iterdir())
    dist.all_reduce(ours)
    names = []
    for task in set(Path("/proc/self/task").iterdir()) - before:
        with contextlib.suppress(OSError):
            names.append((task / "comm").read_text())
    torch.set_num_threads(1)
    same(ours, expected)
    return sum(not name.startswith("rankwise") for name in names)


def spawned_rank(folder: Path) -> None:
    join(0, 2, folder)
    assert threads_left_by_a_sum(0) == 2
    dist.destroy_process_group()


def test_a_long_reduction_borrows_as_many_threads_as_pytorch_has() -> None:
    def peer(_: int, folder: Path) -> None:
        child = multiprocessing.get_context("spawn").Process(target=spawned_rank, args=[folder])
        child.start()
        join(1, 2, folder)
        threads_left_by_a_sum(1)
        dist.destroy_process_group()
        child.join(LIMIT_SECONDS)
        assert child.exitcode == 0

    fork(1, peer)


def test_ranks_forked_after_a_parallel_operator_leave_openmp_alone() -> None:
    def parent(*_: object) -> list[int]:
        # Its thread would be missing in the ranks too, which set it again.
        faulthandler.cancel_dump_traceback_later()
        torch.set_num_threads(3)
        torch.ones(1 << 20).sum()
        return run(2, threads_left_by_a_sum)

    assert fork(1, parent) == [[0, 0]]


@pytest.mark.parametrize("count", [4, 1 << 21])
@ranks(2)
def test_sums_keep_denormals_on_a_rank_that_flushes_its_own(rank: int, count: int) -> None:
    torch.set_flush_denormal(rank == 0)
    bits = torch.full((count,), 1 + rank, dtype=torch.int32)
    dist.all_reduce(bits.view(torch.float32))
    same(bits, torch.full_like(bits, 3))
