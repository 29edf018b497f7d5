"""Keeps PyTorch's books of who is who right when a group's members change."""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d

_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM


class _Outdated(dict[int, int]):
    """The job's ranks for those of a group, which are no longer known."""

    def _refuse(self, *args: object) -> NoReturn:
        raise ValueError(
            "members have changed since this group was made, so its ranks can't be matched to the "
            "job's. Make it again, or use its own ranks: group.rank(), group_src and group_dst"
        )

    __contains__ = keys = items = _refuse


def is_ours(backend: object) -> bool:
    """Other backends have a Python class of their own, or another name."""
    return type(backend) is c10d.Backend and backend.name() in ("rankwise", "gloo")


def _is_all_ours(group: dist.ProcessGroup) -> bool:
    backends = [group._get_backend(device) for device in group._device_types]
    return bool(backends) and all(map(is_ours, backends))


def renumber(default: dist.ProcessGroup, has_new_members: bool = True) -> None:
    """The default group's rank or size may have changed."""
    books = distributed_c10d._world.pg_group_ranks
    if has_new_members:
        books.update({group: _Outdated() for group in books})
    books[default] = {rank: rank for rank in range(default.size())}
    distributed_c10d._update_default_pg(default)


def after_reconfigure(
    reconfigure: Callable[..., object],
    uuid: int,
    handles: object,
    group: dist.ProcessGroup | None = None,
    *args: object,
    **named: object,
) -> object:
    """Wraps `dist._reconfigure`, which leaves the books as they were."""
    work = reconfigure(uuid, handles, group, *args, **named)
    group, books = group or distributed_c10d._get_default_group(), distributed_c10d._world
    if _is_all_ours(group):
        if group is dist.group.WORLD:
            renumber(group)
        elif group in books.pg_group_ranks:
            books.pg_group_ranks[group] = _Outdated()
    return work


def after_shrink(
    finalize: Callable[..., dist.ProcessGroup],
    info: dict[str, Any],
    excluded: set[int],
    backend: c10d.Backend,
    *args: object,
) -> dist.ProcessGroup:
    """Wraps the end of `shrink_group`, which mixes up a group's ranks with the job's."""
    if not is_ours(backend):
        return finalize(info, excluded, backend, *args)
    old, books = info["process_group"], distributed_c10d._world
    before = dist.get_process_group_ranks(old)
    if info["is_default_group"]:
        # PyTorch would abort them, and peers would take that for the cause of what fails next.
        for other in [it for it in books.pg_map if it is not old and _is_all_ours(it)]:
            with torch._C._DisableTorchDispatch():
                torch.ops.rankwise.leave(other.boxed())
    group = finalize(info, excluded, backend, *args)
    if info["is_default_group"]:
        renumber(group)
    else:
        kept = (in_job for rank, in_job in enumerate(before) if rank not in excluded)
        books.pg_group_ranks[group] = {it: rank for rank, it in enumerate(kept)}
    # Until a rank has made a call on a group that works, its death is blamed on the old groups'
    # failure. An error here belongs to the new group, whose next call raises it again.
    with contextlib.suppress(dist.DistBackendError):
        group.barrier().wait()
    return group


def make_shrunk_group(
    make: Callable[..., dist.ProcessGroup],
    backend: c10d.Backend,
    ranks: list[int],
    old: dict[str, Any],
    is_default: bool,
) -> dist.ProcessGroup:
    """PyTorch's would serve one device, and connect to the store, whose host may have died."""
    if not is_ours(backend):
        return make(backend, ranks, old, is_default)
    store = dist.PrefixStore(f"{old['new_group_name']}/", old["store"])
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group.bound_device_id = old["bound_device_id"]
    group._set_default_backend(_CUSTOM)
    for device, _, name in (it.partition(":") for it in old["backend_config"].split(",")):
        if name == backend.name():
            group._register_backend(torch.device(device), _CUSTOM, backend)
    group._set_group_name(old["new_group_name"])
    group._set_group_desc(
        "default:shrunken" if is_default else f"{old['original_group_name']}:shrunk"
    )
    return group
