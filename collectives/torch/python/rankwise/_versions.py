"""Which PyTorch this package works with.

A backend that is written in Python relies on parts of PyTorch that change between releases, and a
difference there tends to crash. So an untested release is refused.
"""

import torch

OLDEST = (2, 11)
NEWEST = (2, 16)


def torch_version() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def check_torch() -> None:
    if not OLDEST <= torch_version() <= NEWEST:
        oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise ImportError(
            f"rankwise supports PyTorch {oldest} to {newest}, but this is {torch.__version__}"
        )
    if not torch.distributed.is_available():
        raise ImportError("rankwise needs a PyTorch that was built with torch.distributed")
