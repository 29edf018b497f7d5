"""Keeps PyTorch's books of who is who right when a group's members change."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d

_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM


class _Outdated(dict[int, int]):
    """The ranks of a group that was made when the job's ranks had other numbers."""

    def __contains__(self, rank: object) -> bool:
        raise ValueError("the job's members have changed since this group was made; make it again")


def is_ours(backend: object) -> bool:
    """Other backends have a Python class of their own, or another name."""
    return type(backend) is c10d.Backend and backend.name() in ("rankwise", "gloo")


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
    default = dist.group.WORLD
    if default is None or group not in (None, default):
        return work
    if all(is_ours(default._get_backend(it)) for it in default._device_types):
        renumber(default)
    return work


def after_shrink(
    finalize: Callable[..., dist.ProcessGroup],
    info: dict[str, Any],
    excluded: set[int],
    backend: c10d.Backend,
    *args: object,
) -> dist.ProcessGroup:
    """Wraps the end of `shrink_group`, which mixes up a group's ranks with the job's."""
    before = dist.get_process_group_ranks(info["process_group"])
    group = finalize(info, excluded, backend, *args)
    if is_ours(backend) and info["is_default_group"]:
        renumber(group)
    elif is_ours(backend):
        kept = (in_job for rank, in_job in enumerate(before) if rank not in excluded)
        distributed_c10d._world.pg_group_ranks[group] = {it: rank for rank, it in enumerate(kept)}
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
