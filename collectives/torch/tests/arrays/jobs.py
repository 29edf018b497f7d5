"""Runs a function or a script as each rank of a job, in processes of their own."""

import faulthandler
import functools
import inspect
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import rankwise
from waiting import await_peer, signal_peers

LIMIT_SECONDS = 90


def variables(rank: int, size: int, folder: Path) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "RANKWISE_STORE_FILE": str(folder / "store"),
        "RANKWISE_TIMEOUT": "60",
    }


def run(size: int, body: Callable[[rankwise.ProcessGroup], None], dying: Collection[int]) -> None:
    def main(rank: int, folder: Path) -> None:
        faulthandler.dump_traceback_later(LIMIT_SECONDS - 5, file=sys.__stderr__)
        os.environ.update(variables(rank, size, folder))
        os.chdir(folder)
        try:
            with rankwise.ProcessGroup.from_env() as world:
                file_barrier(world, "joined")
                body(world)
        except BaseException:  # noqa: BLE001 (the test reports it)
            (folder / f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")

    with tempfile.TemporaryDirectory() as name:
        folder, context = Path(name), multiprocessing.get_context("fork")
        processes = [context.Process(target=main, args=(rank, folder)) for rank in range(size)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + LIMIT_SECONDS
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
        if errors := [path.read_text() for path in sorted(folder.glob("error-*"))]:
            pytest.fail("\n".join(errors), pytrace=False)
        statuses = [process.exitcode for process in processes]
        assert statuses == [-9 if rank in dying else 0 for rank in range(size)]


def ranks(size: int, dying: Collection[int] = ()) -> Callable[[Callable[..., None]], Any]:
    """Makes a test of a function whose first parameter is the group."""

    def decorate(body: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(body)
        def test(**parameters: object) -> None:
            run(size, lambda world: body(world, **parameters), dying)

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
        return test

    return decorate


def script(size: int, text: str) -> list[subprocess.CompletedProcess[str]]:
    """Runs `text` in new interpreters, which end as a program's does."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", textwrap.dedent(text)]
        options = {
            "cwd": folder,
            "text": True,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        environments = [os.environ | variables(rank, size, Path(folder)) for rank in range(size)]
        processes = [subprocess.Popen(command, env=it, **options) for it in environments]
        try:
            outputs = [process.communicate(timeout=LIMIT_SECONDS) for process in processes]
        finally:
            for process in processes:
                process.kill()
    pairs = zip(processes, outputs, strict=True)
    return [subprocess.CompletedProcess(command, it.returncode, *output) for it, output in pairs]


def file_barrier(group: rankwise.ProcessGroup, name: str) -> None:
    """Unlike a barrier, this cannot be failed by what a faster rank does next."""
    signal_peers(f"{name}-{group.rank}")
    for rank in range(group.size):
        await_peer(f"{name}-{rank}")


def same(found: object, expected: object) -> None:
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    assert found.tolist() == expected.tolist()


def refused(text: str) -> Any:
    return pytest.raises(rankwise.ArgumentError, match=text)
