"""Where PyTorch's Python has no place for a backend from outside, these make one."""

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _buckets, _native, _renumbering

_CPU = torch.device("cpu")
_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM
_recorders: dict[dist.ProcessGroup, Any] = {}


def install() -> None:
    _wrap(dist.DistBackendError, "__init__", _add_fields)
    _wrap(dist, "_register_comm_hook", _mark_ddp_hook)
    _wrap(dist, "_register_comm_hook", _buckets.retire)
    _wrap(dist.Reducer, "_update_process_group", _buckets.retire)
    _wrap(torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper", _buckets.construct)
    _wrap(dist.Reducer, "_rebuild_buckets", _buckets.rebuild)
    # It is called in every forward pass, where `torch.compile` would try to trace it.
    dist.Reducer._rebuild_buckets = torch._disable_dynamo(dist.Reducer._rebuild_buckets)  # type: ignore[method-assign]
    _wrap(distributed_c10d, "_get_split_source", _keep_out_of_new_group)
    _wrap(distributed_c10d, "_create_shrunk_process_group", _renumbering.make_shrunk_group)
    _wrap(distributed_c10d, "_create_shrunk_process_group", _record_shrunk_group)
    _wrap(distributed_c10d, "_finalize_shrunk_group", _renumbering.after_shrink)
    for module in (dist, distributed_c10d):
        _wrap(module, "_reconfigure", _renumbering.after_reconfigure)
    if not hasattr(c10d.Backend, "options"):
        c10d.Backend.options = property(_Options)  # type: ignore[assignment, method-assign]
    # PyTorch calls this on whatever goes by the name of Gloo.
    c10d.Backend._set_default_timeout = c10d.Backend.set_timeout  # type: ignore[method-assign]
    register_optimizer_step_post_hook(_count_step)


def _count_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    # In a compiled step the call would break the graph. Such a job is judged by its calls.
    if not torch.compiler.is_compiling():
        _native.note_optimizer_step(id(optimizer))


class _Options:
    """Before 2.14 only PyTorch's own backends show their options. Writing to these does nothing."""

    def __init__(self, backend: c10d.Backend) -> None:
        carrier = dist.ProcessGroup(dist.HashStore(), backend.rank(), backend.size())
        carrier._register_backend(_CPU, _CUSTOM, backend)
        with torch._C._DisableTorchDispatch():
            milliseconds = torch.ops.rankwise.timeout_of(carrier.boxed())
        if milliseconds is None:
            raise AttributeError(f"{type(backend).__name__!r} object has no attribute 'options'")
        self.backend, self._timeout = backend.name(), timedelta(milliseconds=milliseconds)

    def __deepcopy__(self, _: object) -> None:
        """`split_group` passes a copy to C++, which takes None for the parent's."""


def _wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    if (original := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))


def _add_fields(
    init: Callable[..., None], error: Exception, *args: object, **named: object
) -> None:
    """C++ can give an exception only its text."""
    init(error, *args, **named)
    if args and isinstance(text := args[0], str):
        vars(error).update(_native.error_fields(text.encode(errors="replace").decode()))


def _mark_ddp_hook(
    register: Callable[..., None], reducer: object, state: object, comm_hook: Callable[..., object]
) -> None:
    """Tells the backend which futures DDP will wait for."""

    @functools.wraps(comm_hook)
    def marked(state: object, bucket: object) -> object:
        with torch._C._DisableTorchDispatch():
            torch.ops.rankwise.set_in_ddp_hook(True)
        try:
            return comm_hook(state, bucket)
        finally:
            with torch._C._DisableTorchDispatch():
                torch.ops.rankwise.set_in_ddp_hook(False)

    register(reducer, state, marked)


def _keep_out_of_new_group(find: Callable[..., object], *args: object, **named: object) -> object:
    """With `device_id`, `new_group` takes any backend that can be split for NCCL's."""
    source = find(*args, **named)
    return None if type(source) is c10d.Backend else source


def _record_shrunk_group(
    make: Callable[..., dist.ProcessGroup], backend: c10d.Backend, *args: object
) -> dist.ProcessGroup:
    group = make(backend, *args)
    if _renumbering.is_ours(backend):
        record_flights(group, backend)
    return group


def record_flights(group: dist.ProcessGroup | None, backend: c10d.Backend) -> None:
    """Attaches the flight recorder, in the versions that have it for any backend but don't."""
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    is_automatic = hasattr(distributed_c10d, "_maybe_attach_flight_recorder")
    if not size or is_automatic or not hasattr(c10d, "FlightRecorderHook"):
        return
    for destroyed in _recorders.keys() - distributed_c10d._world.pg_map.keys():
        _recorders.pop(destroyed).remove()
    # The hook needs the group's name, which is kept in a backend.
    assert group is not None
    if _CPU not in group._device_types:
        group._register_backend(_CPU, _CUSTOM, backend)
    if group not in _recorders:
        _recorders[group] = c10d.FlightRecorderHook.attach(group)
