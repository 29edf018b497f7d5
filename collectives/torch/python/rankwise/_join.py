"""Registering the backend, and making a group when PyTorch asks for one."""

import inspect
import os
import socket
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from . import _native
from ._communicator import Communicator
from ._group import Group, GroupWithBackend, GroupWithoutBackend
from ._methods import NAME
from ._versions import torch_version


def register() -> None:
    """Makes "rankwise" known to PyTorch. Importing this package does that already."""
    dist.Backend.register_backend(NAME, create_group, extended_api=True, devices=["cpu"])


def create_group(request: _DistributedBackendOptions, options: object = None) -> Group:
    """PyTorch calls this on the members of each new group."""
    name = _check_devices(_requested_backends())
    if options is not None:
        raise dist.DistBackendError("rankwise takes no pg_options: set RANKWISE_* variables")
    rank, size, ranks = request.group_rank, request.group_size, request.global_ranks_in_group
    timeout, world = _timeout(request.timeout), dist.group.WORLD
    if ranks and isinstance(world, Group):
        native = world.communicator.subgroup(ranks, timeout)
    else:
        is_renumbered = bool(ranks) and ranks != list(range(size))
        note = f" (ranks 0-{size - 1} here are the job's ranks {ranks})" if is_renumbered else ""
        native = _native.Group(request.store, _route(request.store), rank, size, timeout, note)
    kind = GroupWithBackend if torch_version() >= (2, 14) else GroupWithoutBackend
    return kind(request.store, Communicator(native, rank, size, name))


def _requested_backends() -> dict[str, str]:
    """Each device's backend. PyTorch doesn't pass that on, but its calling function has it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_new_process_group_helper":
            return dict(frame.f_locals["backend_config"].get_device_backend_map())
        frame = frame.f_back
    return {"cpu": NAME}


def _check_devices(backends: dict[str, str]) -> str:
    """PyTorch would drop the other devices in silence. Returns the name that we are known by."""
    if backends.keys() != {"cpu"}:
        asked = ",".join(f"{device}:{backend}" for device, backend in backends.items())
        raise dist.DistBackendError(
            f'rankwise serves the CPU alone, and cannot be part of "{asked}". Give the other '
            'device the default group, and add new_group(backend="rankwise") for CPU tensors'
        )
    return backends["cpu"]


def _timeout(requested: timedelta) -> timedelta | None:
    """`None` leaves it to the variable, which counts unless the caller has chosen a timeout."""
    is_default = requested == dist.constants.default_pg_timeout
    return None if is_default and os.environ.get("RANKWISE_TIMEOUT", "").strip() else requested


def _route(store: dist.Store) -> tuple[str, str] | None:
    """This host's address on the way to the store, and the store's, if it is reached by TCP."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return None
    try:
        candidates = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    for family, kind, _, _, address in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # This only looks up the route.
                return probe.getsockname()[0].split("%")[0], str(address[0]).split("%")[0]
        except OSError:
            continue
    return None
