"""Processes that exchange and reduce tensors, with failures that name their rank."""

import importlib
import sys
from typing import TYPE_CHECKING

from ._errors import (
    ArgumentError,
    CallSite,
    Error,
    ExcludedError,
    GroupFailedError,
    NoMajorityError,
    OutsideError,
    RendezvousError,
    RootLostError,
    UnfitError,
    WatchError,
)
from ._native import VERSION, ProcessGroup, Received, ScaledSum, Work
from ._piece import Piece

if TYPE_CHECKING:
    from . import optim as optim
    from ._compression.compressor import Compressor as Compressor
    from ._compression.models import compress as compress
    from ._elastic.job import Elastic as Elastic
    from ._shared import empty as empty

__all__ = [
    "ArgumentError",
    "CallSite",
    "Error",
    "ExcludedError",
    "GroupFailedError",
    "NoMajorityError",
    "OutsideError",
    "Piece",
    "ProcessGroup",
    "Received",
    "RendezvousError",
    "RootLostError",
    "ScaledSum",
    "UnfitError",
    "WatchError",
    "Work",
    "__version__",
]
__version__: str = VERSION


def __getattr__(name: str) -> object:
    """What needs PyTorch is imported when it is asked for."""
    if name == "Elastic":
        from ._elastic.job import Elastic

        return Elastic
    if name == "Compressor":
        from ._compression.compressor import Compressor

        return Compressor
    if name == "compress":
        from ._compression.models import compress

        return compress
    if name == "empty":
        from ._shared import empty

        return empty
    if name == "optim":
        return importlib.import_module(".optim", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# If PyTorch comes later, `rankwise_autoload` does this.
if (_torch := sys.modules.get("torch")) is not None and _torch.distributed.is_available():
    from ._backend import register as _register

    _register()
