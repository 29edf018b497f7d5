"""The NumPy arrays that the native half hands out. Nothing else needs NumPy."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._errors import ArgumentError
from ._piece import Piece


def plan_shared(
    shape: int | Sequence[int], dtype: DTypeLike
) -> tuple[int, Callable[[object], NDArray[Any]]]:
    """The bytes of a shared buffer, and what makes an array of its memory."""
    try:
        model = np.broadcast_to(np.zeros((), dtype), shape)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"a shared buffer cannot be made: {error}") from error
    if model.dtype.hasobject:
        raise ArgumentError("a shared buffer cannot hold objects")
    return model.nbytes, lambda memory: np.ndarray(model.shape, model.dtype, np.asarray(memory))


@functools.cache
def _dtype(name: str) -> np.dtype[Any]:
    """From its name, such as ``float32``. Those that NumPy lacks are in ``ml_dtypes``."""
    return np.dtype(np.sctypeDict.get(name) or getattr(importlib.import_module("ml_dtypes"), name))


def apply_update(
    update: Callable[[Piece], object],
    memories: Sequence[bytearray],
    dtypes: Sequence[str],
    places: Sequence[tuple[int, int]],
) -> None:
    """Calls `update`, and leaves the new weights in the second of `memories`."""
    gradients = np.frombuffer(memories[0], _dtype(dtypes[0]))
    weights = np.frombuffer(memories[1], _dtype(dtypes[1]))
    piece = Piece(gradients, weights, slice(*places[0]), slice(*places[1]))
    if hasattr(returned := update(piece), "__array__") and returned is not piece.weights:
        raise TypeError("an update must change piece.weights, but this one returned an array")
    if piece.weights is not weights:
        weights[...] = piece.weights
