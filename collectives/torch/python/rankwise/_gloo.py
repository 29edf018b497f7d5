"""Making a backend when Gloo's is asked for. `rankwise_autoload` sends those calls here."""

import sys
from datetime import timedelta

import torch.distributed as dist
from rankwise_autoload import VARIABLE
from rankwise_autoload.gloo import NAME, Making, making
from torch._C import _distributed_c10d as c10d

from . import _backend, _hooks, _native

_has_joined = False


def construct(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: timedelta | float | c10d.Backend.Options = dist.default_pg_timeout,
    enable_reconfigure: bool = False,
    *,
    options: c10d.Backend.Options | None = None,
) -> c10d.Backend:
    """Takes the arguments of `ProcessGroupGloo`, which has options or a timeout in fourth place."""
    group_name, ranks, finishers = making.get() or Making("", [], [])
    world = dist.group.WORLD if ranks else None
    if isinstance(given := options or timeout, c10d.Backend.Options):
        enable_reconfigure = getattr(given, "enable_reconfigure", False)
        given = given._timeout
    if isinstance(given, float):  # PyTorch's bindings take this for seconds.
        given = timedelta(seconds=given)
    ranks = ranks or list(range(size))
    backend = _backend.join(
        store, rank, ranks, given, group_name, world, NAME, not enable_reconfigure
    )
    finishers.append(lambda group: _hooks.record_flights(group, backend))
    _announce(rank)
    return backend


def _announce(rank: int) -> None:
    """Only for a process's first group, which need not have the job's rank 0 in it."""
    global _has_joined
    is_first, _has_joined = not _has_joined, True
    if is_first and rank == 0 and sys.stderr is not None:
        sys.stderr.write(f"rankwise: version {_native.VERSION} stands in for Gloo ({VARIABLE})\n")
