"""Places in memory that all ranks of a host can reach."""

import ctypes
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._native import HostMemory, ProcessGroup
from ._tensors import strides

_LINE = 64


class Memory:
    """Each rank has one place of each size. Their pages take no memory until they are touched."""

    def __init__(self, host: ProcessGroup, sizes: Sequence[int]) -> None:
        """A collective."""
        *self.starts, self.size = 0, *itertools.accumulate(it + -it % _LINE for it in sizes)
        self.sizes, self._memory = list(sizes), HostMemory(host, self.size)
        self.address = self._memory.address
        # Of each rank's places, or none if the ranks could not share them.
        self.addresses = self._memory.addresses

    def bytes_at(self, address: int, size: int) -> memoryview:
        """They keep the memory alive."""
        array = (ctypes.c_ubyte * size).from_address(address)
        array.owner = self  # type: ignore[attr-defined]
        return memoryview(array)


def tensor_in(memory: memoryview, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """One that `lies_as` the parameter. It has a storage of its own, which holds `memory`."""
    if not memory:
        return torch.empty(parameter.shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(memory, dtype=dtype)
    return flat.as_strided(parameter.shape, strides(parameter)).data
