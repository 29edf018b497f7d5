"""Long reductions on a rank's several cores."""

import os

import pytest
import torch
import torch.distributed as dist
from harness import run, same


def test_a_long_reduction_borrows_as_many_threads_as_pytorch_has(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    monkeypatch.setenv("RANKWISE_THREADS", "4")

    def body(rank: int) -> int:
        ours, theirs = (torch.arange(2.0**21) / (3 + peer) for peer in (rank, 1 - rank))
        expected = ours + theirs
        torch.set_num_threads([3, 1][rank])
        before = len(os.listdir("/proc/self/task"))
        dist.all_reduce(ours)
        # OpenMP's threads stay, where ones started for the call would be gone.
        started = len(os.listdir("/proc/self/task")) - before
        same(ours, expected)
        return started

    assert run(2, body) == [2, 0]
