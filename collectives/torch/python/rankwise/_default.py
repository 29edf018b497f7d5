"""PyTorch's default group as the face of a group whose members come and go."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from rankwise_autoload import gloo
from torch.distributed import distributed_c10d

from . import _backend, _native
from ._native import ProcessGroup
from ._renumbering import is_ours, renumber

_has_been_member = False


class _NoStore(dist.Store):
    """Another backend would wait in a real one for ranks that don't share it."""

    def _refuse(self, *args: object, **named: object) -> NoReturn:
        raise dist.DistStoreError(
            "the ranks of an elastic job share no store, so its groups must all be rankwise's, "
            "and TORCH_DIST_INIT_BARRIER must be unset"
        )

    set = get = add = compare_set = append = wait = check = delete_key = _refuse


# C++ doesn't keep a store's Python half alive.
_NO_STORE = _NoStore()


def follow(group: ProcessGroup | None, rank: int, size: int) -> None:
    """Makes the default group use `group` from now on, and makes that first if there is none.

    Neither this nor `destroy_process_group` closes a group. Without `group` this rank is a
    newcomer: `barrier` returns at once, and other collectives raise an error.
    """
    global _has_been_member
    if not 0 <= rank < size or (group is not None and (group.rank, group.size) != (rank, size)):
        raise ValueError(f"the default group cannot be rank {rank} of {size} in {group}")
    default = _checked_default() or _make_default(dist.init_process_group, backend=_backend.NAME)
    _native.offer_group(group)
    with torch._C._DisableTorchDispatch():
        is_another = torch.ops.rankwise.follow(default.boxed(), rank, size)
    renumber(default, is_another)
    _has_been_member |= group is not None


def take() -> ProcessGroup | None:
    """The group behind the default group, which goes on using it. The caller must close it.

    It is None if there is no default group, or if that has no members yet.
    """
    if (default := _checked_default()) is None:
        return None
    with torch._C._DisableTorchDispatch():
        torch.ops.rankwise.hand_over(default.boxed(), False)
    return _native.collect_group()


def _checked_default() -> dist.ProcessGroup | None:
    default: dist.ProcessGroup | None = dist.group.WORLD
    if default is None:
        return None
    backends = [default._get_backend(device) for device in default._device_types]
    if any(is_ours(getattr(it, "wrapped_pg", None)) for it in backends):
        raise dist.DistBackendError(
            "TORCH_DISTRIBUTED_DEBUG=DETAIL checks each call over Gloo, whose members can't "
            "change. Set it to INFO: rankwise always compares the ranks' calls."
        )
    if not backends or not all(map(is_ours, backends)):
        raise dist.DistBackendError(
            f'the default group uses "{dist.get_backend()}", whose members can\'t change. Write '
            'dist.init_process_group("rankwise") instead, or leave that call out.'
        )
    return default


def _make_default(init: Callable[..., None], **arguments: object) -> dist.ProcessGroup:
    """Makes it with no members, and without meeting anyone."""
    _backend.register()
    alone = {"init_method": None, "store": dist.HashStore(), "rank": 0, "world_size": 1}
    # PyTorch's hook would label every traceback as rank 0's.
    hook, before = sys.excepthook, _backend.is_placeholder.set(True)
    try:
        init(**arguments | alone)
    finally:
        _backend.is_placeholder.reset(before)
        sys.excepthook = hook
    default = _checked_default()
    assert default is not None
    distributed_c10d._world.pg_map[default] = (dist.get_backend(), _NO_STORE)
    return default


@functools.cache
def expect_newcomer() -> None:
    """Keeps `init_process_group` from waiting for ranks that are long past it.

    PyTorch connects to its store, or hosts that, before it asks a backend for anything.
    """
    init = distributed_c10d.init_process_group

    @functools.wraps(init)
    def init_newcomer(*args: Any, **named: Any) -> None:  # noqa: ANN401 (they are passed on)
        given = inspect.signature(init).bind(*args, **named).arguments
        backend = str(given.get("backend") or gloo.NAME).lower()
        is_for_us = _backend.NAME in backend or (gloo.is_replaced and gloo.NAME in backend)
        is_done = _has_been_member or _backend.is_placeholder.get() or dist.is_initialized()
        if is_done or not is_for_us or given.get("enable_reconfigure"):
            return init(*args, **named)
        rank = _number(given.get("rank", -1), "RANK")
        size = max(_number(given.get("world_size", -1), "WORLD_SIZE"), rank + 1)
        _make_default(init, **given)
        return follow(None, rank, size)

    for module in (dist, distributed_c10d):
        vars(module)[init.__name__] = init_newcomer


def _number(given: int, variable: str) -> int:
    return given if given >= 0 else int(os.environ.get(variable, "").strip() or 0)
