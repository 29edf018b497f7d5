"""The end of a process that has not destroyed its groups."""

import multiprocessing.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import LIMIT_SECONDS, fork, join
from waiting import await_peer, signal_peers

JOB = Path(__file__).with_name("job.py")


def two_ranks(scenario: str, folder: Path) -> tuple[list[int], list[str]]:
    """Their exit statuses, and what they printed."""
    jobs = [
        subprocess.Popen(
            [sys.executable, JOB, scenario, folder],
            env=os.environ | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [job.communicate(timeout=LIMIT_SECONDS)[0] for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    return [job.returncode for job in jobs], outputs


@pytest.mark.parametrize("scenario", ["early handler", "late handler", "finalizer", "destructor"])
def test_a_last_call_may_come_from_anywhere(scenario: str, tmp_path: Path) -> None:
    assert two_ranks(scenario, tmp_path) == ([0, 0], ["total 4.0\n"] * 2)


def test_peers_learn_of_an_uncaught_exception(tmp_path: Path) -> None:
    statuses, outputs = two_ranks("raise", tmp_path)
    assert statuses == [1, 1], outputs
    assert "DistBackendError: rank 1 aborted the group: ValueError: bad batch" in outputs[0]
    assert outputs[1].endswith("ValueError: bad batch\n")


def test_a_rank_that_exits_with_an_error_does_not_wait_for_its_peers(tmp_path: Path) -> None:
    statuses, outputs = two_ranks("status", tmp_path)
    assert statuses == [1, 3], outputs
    assert "rank 1 aborted the group: it exited with status 3" in outputs[0]


def test_a_failure_that_nobody_saw_fails_the_process(tmp_path: Path) -> None:
    statuses, outputs = two_ranks("unseen", tmp_path)
    assert statuses == [1, 1], outputs
    assert all("nobody waited for has failed: operation 2: rank 0 called" in it for it in outputs)


def test_torchrun_restarts_a_job_that_then_exits_with_work_under_way(tmp_path: Path) -> None:
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *launch.split(), "--max-restarts", "1", JOB, "restart", tmp_path]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=LIMIT_SECONDS, check=False
    )
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.glob("done-*")) == ["done-0", "done-1"]
    assert "rankwise:" not in done.stderr


@pytest.mark.parametrize("fails", [False, True])
def test_a_forked_child_closes_its_groups(fails: bool) -> None:
    def body(rank: int, folder: Path) -> None:
        os.environ["RANKWISE_TRANSPORT"] = "tcp"
        os.chdir(folder)
        join(rank, 2, folder)
        signal_peers(f"joined {rank}")
        await_peer("joined 1")
        data = torch.full((4,), rank + 1.0)
        if rank == 0 and fails:
            # The harness would take `sys.exit` for a failure of the test.
            multiprocessing.util.Finalize(None, lambda: os._exit(3), exitpriority=-1)
        elif rank == 0:
            dist.broadcast(data, 0, async_op=True)
        elif fails:
            with pytest.raises(dist.DistBackendError, match="it exited with status 3"):
                dist.recv(data, 0)
        else:
            dist.broadcast(data, 0)
            assert data.tolist() == [1.0] * 4

    fork(2, body, dying=[0] if fails else [])
