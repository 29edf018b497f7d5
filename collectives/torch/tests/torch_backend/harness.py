"""Runs a function as each rank of a job, in processes of their own."""

import faulthandler
import functools
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist

LIMIT_SECONDS = 120
TIMEOUT = timedelta(seconds=60)

# The older names are deprecated where these exist.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def fork(size: int, body: Callable[[int, Path], Any], dying: Collection[int] = ()) -> list[Any]:
    """Calls `body(rank, scratch_folder)` in `size` processes, and returns what each returned."""

    def main(rank: int, folder: Path) -> None:
        faulthandler.dump_traceback_later(LIMIT_SECONDS - 5, file=sys.__stderr__)
        try:
            torch.save(body(rank, folder), folder / f"result-{rank}")
        except BaseException:  # noqa: BLE001 (the test reports it)
            (folder / f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
            os._exit(1)

    with tempfile.TemporaryDirectory() as name:
        folder, context = Path(name), multiprocessing.get_context("fork")
        processes = [context.Process(target=main, args=(rank, folder)) for rank in range(size)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + LIMIT_SECONDS
        while (alive := [it.sentinel for it in processes if it.is_alive()]) and (
            time.monotonic() < deadline
        ):
            wait(alive, deadline - time.monotonic())
            if any(folder.glob("error-*")):
                deadline = min(deadline, time.monotonic() + 2)
        for process in processes:
            process.kill()
            process.join()
        errors = [path.read_text() for path in sorted(folder.glob("error-*"))]
        if errors:
            pytest.fail("\n".join(errors), pytrace=False)
        statuses = [it.exitcode for it in processes]
        assert [rank for rank in range(size) if statuses[rank]] == sorted(dying), statuses
        files = [folder / f"result-{rank}" for rank in range(size)]
        return [torch.load(file, weights_only=False) if file.exists() else None for file in files]


def join(rank: int, size: int, folder: Path, backend: str = "rankwise", **options: object) -> None:
    store = dist.FileStore(str(folder / "store"), size)
    options = {"timeout": TIMEOUT} | options
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, **options)


def run(
    size: int, body: Callable[[int], Any], backend: str = "rankwise", dying: Collection[int] = ()
) -> list[Any]:
    """Calls `body(rank)` on each rank of a new default group."""

    def joined(rank: int, folder: Path) -> object:
        os.chdir(folder)
        join(rank, size, folder, backend)
        result = body(rank)
        if backend == "gloo":
            dist.barrier()
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    return fork(size, joined, dying)


def ranks(size: int, dying: Collection[int] = ()) -> Callable[[Callable[..., None]], Any]:
    """Makes a test of a function whose first parameter is the rank."""

    def decorate(body: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(body)
        def test(**parameters: object) -> None:
            run(size, lambda rank: body(rank, **parameters), dying=dying)

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
        return test

    return decorate


def same(found: object, expected: object) -> None:
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
