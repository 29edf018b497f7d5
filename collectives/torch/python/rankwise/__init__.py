"""Processes that exchange and reduce tensors, with failures that name their rank."""

from ._errors import (
    ArgumentError,
    Error,
    ExcludedError,
    GroupFailedError,
    NoMajorityError,
    RendezvousError,
    UnfitError,
)
from ._native import VERSION, ProcessGroup, Received, ScaledSum, Work
from ._piece import Piece

__all__ = [
    "ArgumentError",
    "Error",
    "ExcludedError",
    "GroupFailedError",
    "NoMajorityError",
    "Piece",
    "ProcessGroup",
    "Received",
    "RendezvousError",
    "ScaledSum",
    "UnfitError",
    "Work",
    "__version__",
]
__version__: str = VERSION
