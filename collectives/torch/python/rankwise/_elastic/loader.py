"""A DataLoader that prefetches the batches which a rank expects, and gives those that it gets."""

import itertools
import os
import random
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._errors import ArgumentError

Batch = tuple[int, list[int]]


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(seed >> 32)


def _seeded(seed: int, indices: list[int]) -> list[int]:
    seed_all(~seed % 2**64)
    return indices


class _ForWorker:
    """A worker unpickles it just before it fetches the samples, which is when to seed them."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def __reduce__(self) -> tuple[object, Batch]:
        return _seeded, self._batch


def _start_worker(users: Callable[[int], None] | None, number: int) -> None:
    """A scheduler's SIGTERM is for the rank, which needs its workers to finish its step."""
    parent = os.getppid()

    def heed_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=heed_parent, daemon=True).start()
    if users is not None:
        users(number)


class _Requests:
    """The DataLoader's batch sampler."""

    def __init__(self, has_workers: bool) -> None:
        self._has_workers = has_workers
        self.expected: Iterator[Batch] = iter(())
        self.under_way: deque[Batch] = deque()

    def __iter__(self) -> Iterator[object]:
        for batch in self.expected:
            self.under_way.append(batch)
            yield _ForWorker(batch) if self._has_workers else _seeded(*batch)


class Loader:
    def __init__(self, dataset: Dataset[Any], arguments: dict[str, Any]) -> None:
        if isinstance(dataset, DataLoader):
            raise ArgumentError(
                "an elastic job makes its own DataLoader: give it the data set, and arguments "
                "such as num_workers"
            )
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise ArgumentError(
                "an elastic job needs a data set with a length, that takes an index"
            )
        for name in "sampler", "batch_sampler", "generator":
            if arguments.pop(name, None) is not None:
                raise ArgumentError(f"an elastic job takes no {name}: its seed decides the samples")
        self._has_workers = arguments.get("num_workers", 0) > 0
        self._requests = _Requests(self._has_workers)
        own = {
            "batch_sampler": self._requests,
            # The global generator's numbers are the batches' alone.
            "generator": torch.Generator(),
            "in_order": True,
            "persistent_workers": self._has_workers,
            "worker_init_fn": partial(_start_worker, arguments.get("worker_init_fn")),
        }
        self._loader: DataLoader[Any] | None = DataLoader(dataset, **arguments | own)
        self._fetched: Iterator[Any] | None = None

    def fetch(self, batch: Batch, upcoming: Callable[[], Iterator[Batch]]) -> object:
        assert self._loader is not None
        under_way = self._requests.under_way
        if self._fetched is None or not under_way or under_way[0] != batch:
            under_way.clear()
            rest = upcoming() if self._has_workers else ()
            self._requests.expected = itertools.chain([batch], rest)
            self._fetched = iter(self._loader)
        samples = next(self._fetched)
        under_way.popleft()
        return samples

    def close(self) -> None:
        """Ends the workers."""
        self._loader = self._fetched = None
