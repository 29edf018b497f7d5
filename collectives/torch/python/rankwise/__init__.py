"""Processes that exchange and reduce tensors, with failures that name their rank."""

from ._native import VERSION

__all__ = ["__version__"]
__version__: str = VERSION
