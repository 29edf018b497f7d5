"""The native half on memory and streams that come straight from NVIDIA's driver.

These need a GPU, but no PyTorch that was built for one.
"""

import ctypes
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import await_peer, fork, join, same, signal_peers
from rankwise import _native

COUNT = 1_000_003
SUM = (0, 1.0)


def load() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


DRIVER = load()
pytestmark = pytest.mark.skipif(DRIVER is None, reason="needs NVIDIA's driver, and a GPU")


def call(name: str, *arguments: object) -> None:
    wide = [ctypes.c_uint64(it) if isinstance(it, int) else it for it in arguments]
    assert getattr(DRIVER, name)(*wide) == 0, name


def make(name: str, *arguments: int) -> int:
    made = ctypes.c_uint64()
    call(name, ctypes.byref(made), *arguments)
    return made.value


@pytest.mark.parametrize("is_default_stream", [False, True])
def test_a_stream_waits_for_an_all_reduce(is_default_stream: bool) -> None:
    def body(rank: int, folder: Path) -> None:
        os.chdir(folder)
        call("cuInit", 0)
        call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))
        handle = 0 if is_default_stream else make("cuStreamCreate", 1)
        host = torch.full((COUNT,), rank + 1.0)
        address, stream = make("cuMemAlloc_v2", host.nbytes), _native.CudaStream(0, handle)
        span = (address, COUNT, _native.DTYPES["f32"], host.untyped_storage(), stream)
        join(rank, 2, folder)
        group = dist.group.WORLD.communicator.native
        call("cuMemcpyAsync", address, host.data_ptr(), host.nbytes, handle)
        _native.Launcher(group, True).all_reduce(span, SUM)

        if rank == 1:
            await_peer("waited")
        pending = _native.Launcher(group, False).all_reduce(span, SUM)
        assert pending.precede(stream)
        if rank == 0:
            assert not pending.is_completed()
            signal_peers("waited")
        call("cuMemcpyAsync", host.data_ptr(), address, host.nbytes, handle)
        call("cuStreamSynchronize", handle)
        same(host, torch.full((COUNT,), 6.0))
        assert pending.wait(None) and pending.error() is None and not group.uses_nccl()
        with pytest.raises(ValueError, match="cuda:99"):
            _native.CudaStream(99, 0)
        dist.destroy_process_group()

    fork(2, body)
