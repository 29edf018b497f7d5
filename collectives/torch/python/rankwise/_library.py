"""Finds or compiles the C++ backend, which is tied to one release of PyTorch."""

from pathlib import Path

SOURCES = Path(__file__).with_name("c10d")
PREBUILT = SOURCES / "prebuilt"


def flags(torch_folder: Path) -> list[str]:
    """What compiles and links `c10d/backend.cpp` for the PyTorch in this folder."""
    # conda keeps PyTorch's libraries and headers outside the package.
    home = (torch_folder / "lib/libc10.so").resolve().parent.parent
    return [
        *["-std=c++20", "-O1", "-DNDEBUG", "-fvisibility=hidden", "-s", "-Wfatal-errors"],
        *["-isystem", str(home / "include"), "-L", str(home / "lib"), "-ltorch_cpu", "-lc10"],
    ]


def load() -> None:
    import torch

    from . import _native

    release = torch.__version__.split("+")[0]
    unfit = ""
    if (prebuilt := PREBUILT / f"torch-{release}.so").exists():
        try:
            torch.ops.load_library(str(prebuilt))
            return
        except OSError as error:  # Somebody's own build of this release may have other symbols.
            unfit = f" (the wheel's does not load: {error.__cause__ or error})"
    options = [*flags(Path(torch.__file__).parent), "-iquote", str(SOURCES)]
    notice = f"compiling the backend for PyTorch {release}{unfit}, once; this takes about 30 s"
    try:
        _native.compile_and_load('#include "backend.cpp"\n', options, notice)
    except RuntimeError as error:
        raise torch.distributed.DistBackendError(
            f"rankwise has no ready backend for PyTorch {torch.__version__}{unfit}, and cannot "
            f"compile one. That needs a compiler for C++20, such as g++ 12: {error}"
        ) from None
