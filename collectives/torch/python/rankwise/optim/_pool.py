"""Shared memory that autograd computes large gradients into, so that nothing copies them."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from .._native import ProcessGroup
from ._buckets import LARGE_BYTES, Slot
from ._deferred import is_untouched
from ._memory import Memory

# In place of an offset: the rank has no such gradient, or the gradient can't be deferred.
ABSENT, ELSEWHERE = -1, -2


class Pool:
    """It has a block for each gradient, but any tensor of that size may take it."""

    def __init__(self, group: ProcessGroup, slots: Sequence[Slot]) -> None:
        """A collective."""
        sizes = [it.size for it in slots if it.size >= LARGE_BYTES]
        # A pass makes its first gradient, mostly the last parameter's, before the old are free.
        self._memory = memory = Memory(group, sizes + sizes[-1:])
        self.addresses, self._pid = memory.addresses, os.getpid()
        # A tensor can't lie in no bytes.
        everything = memory.bytes_at(memory.address, max(memory.size, 1))
        self._bytes = torch.frombuffer(everything, dtype=torch.uint8)

    def offer(self) -> None:
        if os.getpid() != self._pid:
            return
        self.withdraw()
        with torch._C._DisableTorchDispatch():
            torch.ops.rankwise.offer_blocks(self._bytes, self._memory.starts, self._memory.sizes)

    def withdraw(self) -> None:
        with torch._C._DisableTorchDispatch():
            torch.ops.rankwise.withdraw_blocks(self._bytes)

    def _offset(self, gradient: Tensor) -> int:
        offset = gradient.data_ptr() - self._memory.address
        return offset if 0 <= offset < self._memory.size else ELSEWHERE

    def locate(self, slot: Slot) -> int:
        """The offset of a gradient that the program has never had, moved here if need be."""
        parameter = slot.parameter
        if parameter is None or slot.size < LARGE_BYTES or not slot.is_as_measured():
            return ELSEWHERE
        if (gradient := parameter.grad) is None:
            return ABSENT
        if not (
            slot.is_updated and slot.is_final and is_untouched(gradient, parameter, slot.dtype)
        ):
            return ELSEWHERE
        # No block was free for it, or it is part of a larger tensor.
        if self._offset(gradient) == ELSEWHERE:
            if self._offset(block := torch.empty_like(gradient)) == ELSEWHERE:
                return ELSEWHERE
            parameter.grad = gradient = block.copy_(gradient)
        return self._offset(gradient)
