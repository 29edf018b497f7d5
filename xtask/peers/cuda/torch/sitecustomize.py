"""With this folder on its path, Python starts with a `torch.cuda` that runs on the model."""

import contextlib
import ctypes
import importlib
from collections.abc import Iterator
from typing import Any

CYCLES_A_MICROSECOND = 2000

# PyTorch asks for its CUDA hooks only once, while it is imported.
library = ctypes.CDLL("libmodel_torch.so")
torch = importlib.import_module("torch")


def check(code: int) -> None:
    if code:
        raise RuntimeError(f"CUDA error {code}")


class CUDAGraph:
    def __init__(self) -> None:
        self.executable = ctypes.c_void_p()

    def replay(self) -> None:
        check(library.replay(self.executable))


@contextlib.contextmanager
def graph(captured: CUDAGraph, **_options: object) -> Iterator[None]:
    torch.accelerator.synchronize()
    with torch.Stream():
        library.begin_capture()
        try:
            yield
        finally:
            check(library.end_capture(ctypes.byref(captured.executable)))


def resize(storage: Any, size: int) -> object:  # noqa: ANN401 (PyTorch is imported by name)
    """FSDP frees its parameters with this."""
    if not storage.is_cuda:
        return torch._C.StorageBase.resize_(storage, size)
    library.resize_bytes(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


torch.UntypedStorage.resize_ = resize
vars(torch.version).update(cuda="13.0")
vars(torch.cuda).update(
    _lazy_init=lambda: None,
    _sleep=lambda cycles: library.delay_stream(cycles // CYCLES_A_MICROSECOND),
    is_available=lambda: True,
    is_initialized=lambda: True,
    is_current_stream_capturing=lambda: bool(library.is_capturing()),
    manual_seed_all=lambda _: None,
    device_count=lambda: 4,
    get_device_capability=lambda _: (9, 0),
    current_device=torch.accelerator.current_device_index,
    current_stream=torch.accelerator.current_stream,
    set_device=torch.accelerator.set_device_index,
    synchronize=torch.accelerator.synchronize,
    Event=torch.Event,
    Stream=torch.Stream,
    stream=lambda stream: stream,
    CUDAGraph=CUDAGraph,
    graph=graph,
)
