"""Registering the backend, and making one when PyTorch asks."""

import threading
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from rankwise_autoload import watch
from torch._C import _distributed_c10d as c10d

from . import _hooks, _library, _native

NAME = "rankwise"
OLDEST = (2, 11)

_CPU = torch.device("cpu")
_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM
_loading = threading.Lock()
# Once the C++ half is loaded, this has the operator that is written in Python.
_operators: list[torch.library.Library] = []
# While this is set, a new backend meets nobody and has no members.
is_placeholder = ContextVar("is_placeholder", default=False)


def devices() -> list[str]:
    return ["cpu", "cuda"] if torch.version.cuda else ["cpu"]


def register() -> None:
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=devices())
    watch()
    if _native.is_newcomer():
        from ._default import expect_newcomer

        expect_newcomer()


def load() -> None:
    """Loads the C++ half, compiling it if need be."""
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST:
        raise dist.DistBackendError(
            f"rankwise needs PyTorch {OLDEST[0]}.{OLDEST[1]} or later, not {torch.__version__}"
        )
    with _loading, torch._C._DisableTorchDispatch():
        if _operators:
            return
        _library.load()
        torch.ops.rankwise.bind_api(_native.C_INTERFACE)
        _operators.append(operators := torch.library.Library(NAME, "IMPL"))
        raise_it = _native.raise_interruption
        operators.impl("raise_interruption", raise_it, "CompositeExplicitAutograd")
        _hooks.install()


def create(request: c10d._DistributedBackendOptions, options: object = None) -> c10d.Backend:
    """PyTorch calls this on the members of each new group. `options` are for other backends."""
    # A script may set the variables itself, after its imports.
    watch()
    ranks = request.global_ranks_in_group
    backend = join(
        request.store,
        request.group_rank,
        ranks or list(range(request.group_size)),
        request.timeout,
        request.group_id,
        world=dist.group.WORLD if ranks else None,
        has_members=not getattr(request, "enable_reconfigure", False),
    )
    _hooks.record_flights(getattr(request, "process_group", None), backend)
    return backend


def join(
    store: dist.Store,
    rank: int,
    job_ranks: list[int],
    timeout: timedelta,
    group_name: str,
    world: dist.ProcessGroup | None,
    name: str = NAME,
    has_members: bool = True,
) -> c10d.Backend:
    """If `world` is ours, the new group shares its connections. Without one it is a whole job."""
    load()
    carrier = dist.ProcessGroup(store, rank, len(job_ranks))
    milliseconds = max(timeout // timedelta(milliseconds=1), 1)
    with torch._C._DisableTorchDispatch():
        torch.ops.rankwise.form_backend(
            carrier.boxed(),
            carry(world),
            name,
            group_name,
            job_ranks,
            milliseconds,
            world is None,
            has_members and not is_placeholder.get(),
        )
    return carrier._get_backend(_CPU)


def carry(group: dist.ProcessGroup | None) -> Any:  # noqa: ANN401 (a ScriptObject has no stub)
    """The backend of `group` that may be ours, as an argument for an operator."""
    for device in [] if group is None else group._device_types:
        assert group is not None
        backend = group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)
        # Other backends have a Python class of their own.
        if type(backend) is c10d.Backend:
            carrier = dist.ProcessGroup(group.get_group_store(), group.rank(), group.size())
            carrier.bound_device_id = group.bound_device_id
            carrier._register_backend(_CPU, _CUSTOM, backend)
            return carrier.boxed()
    return None


def borrow(carrier: object) -> _native.ProcessGroup | None:
    """The group behind what `carry` gave, unless that has no members at present."""
    with torch._C._DisableTorchDispatch():
        torch.ops.rankwise.hand_over(carrier, True)
    return _native.collect_group()
