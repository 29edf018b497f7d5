"""Registering the backend, and making a group when PyTorch asks for one."""

import inspect
import os
import socket
import struct
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from . import _cuda, _native
from ._communicator import Communicator
from ._group import Backend, Group, GroupWithBackend, GroupWithoutBackend
from ._methods import NAME
from ._versions import torch_version

# PyTorch holds only the C++ half of a backend that it has put in a group of its own.
_guests: list[Backend] = []
# How long one address of the store may take to answer.
_CONNECT_SECONDS = 4
# PyTorch's server complains of a client that leaves without it.
_STORE_GREETING = struct.pack("=BI", 0, 0x3C85F7CE)


def register() -> None:
    """Makes "rankwise" known to PyTorch. Importing this package does that already."""
    devices = ["cpu", "cuda"] if _cuda.is_built() else ["cpu"]
    dist.Backend.register_backend(NAME, create_group, extended_api=True, devices=devices)


def create_group(request: _DistributedBackendOptions, options: object = None) -> Group | Backend:
    """PyTorch calls this on the members of each new group."""
    backends = _requested_backends()
    is_shared = _check_devices(backends)
    if options is not None and not is_shared:
        raise dist.DistBackendError("rankwise takes no pg_options: set RANKWISE_* variables")
    rank, size, ranks = request.group_rank, request.group_size, request.global_ranks_in_group
    timeout, world = _timeout(request.timeout), dist.group.WORLD
    if ranks and isinstance(world, Group):
        native = world.communicator.subgroup(ranks, timeout)
    else:
        is_renumbered = bool(ranks) and ranks != list(range(size))
        note = f" (ranks 0-{size - 1} here are the job's ranks {ranks})" if is_renumbered else ""
        native = _native.Group(request.store, _route(request.store), rank, size, timeout, note)
    if is_shared:
        _guests.append(Backend(Communicator(native, rank, size, NAME)))
        return _guests[-1]
    kind = GroupWithBackend if torch_version() >= (2, 14) else GroupWithoutBackend
    name = next(iter(backends.values()))
    return kind(request.store, Communicator(native, rank, size, name), list(backends))


def _requested_backends() -> dict[str, str]:
    """Each device's backend. PyTorch doesn't pass that on, but its calling function has it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_new_process_group_helper":
            return dict(frame.f_locals["backend_config"].get_device_backend_map())
        frame = frame.f_back
    return {"cpu": NAME}


def _check_devices(backends: dict[str, str]) -> bool:
    """Says whether the group has another backend too, which a group of ours would drop silently."""
    asked = ",".join(f"{device}:{backend}" for device, backend in backends.items())
    is_shared = len(set(backends.values())) > 1
    ours = {device for device, backend in backends.items() if backend == NAME or not is_shared}
    if not ours <= {"cpu", "cuda"}:
        raise dist.DistBackendError(f'rankwise serves "cpu" and "cuda", and so not "{asked}"')
    if is_shared and torch_version() < (2, 14):
        raise dist.DistBackendError(
            f'before PyTorch 2.14, rankwise cannot be part of "{asked}". Give the other backend '
            'the default group, and add new_group(backend="rankwise")'
        )
    return is_shared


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
    if len({address[0] for *_, address in candidates}) > 1:
        return _working_route(store.host, store.port)
    family, kind, _, _, address = candidates[0]
    try:
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # This only looks up the route.
            return _ends(probe)
    except OSError:
        return None


def _working_route(host: str, port: int) -> tuple[str, str] | None:
    """A name has several addresses, and only a connection shows which of them gets through."""
    try:
        with socket.create_connection((host, port), _CONNECT_SECONDS) as probe:
            probe.sendall(_STORE_GREETING)
            local, remote = _ends(probe)
    except OSError:
        return None
    # This host reaches all its own addresses, which does not show which of them others reach.
    return ("127.0.0.1", "127.0.0.1") if local == remote else (local, remote)


def _ends(probe: socket.socket) -> tuple[str, str]:
    return probe.getsockname()[0].split("%")[0], probe.getpeername()[0].split("%")[0]
