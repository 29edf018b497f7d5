"""Moves parameters to shared memory, where the rank that updates an element writes it for all."""

import os
import weakref
from collections.abc import Collection, Sequence

from torch import Tensor

from .._native import ProcessGroup
from ._memory import Memory, tensor_in
from ._tensors import has_alias, lies_as


class _WeightMemory(Memory):
    """It is private from a fork to the next step, so that the child has weights of its own."""

    def __init__(self, host: ProcessGroup, sizes: Sequence[int]) -> None:
        super().__init__(host, sizes)
        self.rank, self.is_in_step = host.rank, False
        # By the places' numbers. Each lives for as long as any tensor that lies there.
        self.loans: weakref.WeakValueDictionary[int, memoryview] = weakref.WeakValueDictionary()
        _memories.add(self)

    def begin_step(self) -> None:
        self.is_in_step = True
        self._memory.share()

    def unshare(self) -> None:
        self._memory.unshare([(self.starts[it], self.sizes[it]) for it in self.loans])


_memories: weakref.WeakSet[_WeightMemory] = weakref.WeakSet()


def _before_fork() -> None:
    for memory in _memories:
        # Another thread may be in a step, whose peers must still reach it.
        if not memory.is_in_step:
            memory.unshare()


os.register_at_fork(before=_before_fork)


class _Home:
    def __init__(self, memory: _WeightMemory, number: int) -> None:
        self.memory, self._number, start = memory, number, memory.starts[number]
        self._address, self.size = memory.address + start, memory.sizes[number]
        others = (it for rank, it in enumerate(memory.addresses) if rank != memory.rank)
        self.replicas = [it + start for it in others]

    def holds(self, parameter: Tensor) -> bool:
        is_here = parameter.data_ptr() == self._address and parameter.nbytes == self.size
        return is_here and lies_as(parameter, parameter, parameter.dtype)

    def is_lent(self) -> bool:
        return self._number in self.memory.loans

    def copy(self, parameter: Tensor) -> Tensor:
        self.memory.loans[self._number] = place = self.memory.bytes_at(self._address, self.size)
        return tensor_in(place, parameter, parameter.dtype).copy_(parameter)


class Weights:
    def __init__(self) -> None:
        self._homes: dict[Tensor, _Home] = {}

    def is_displaced(self, parameter: Tensor) -> bool:
        """Whether the program has given it other memory, and kept what it had."""
        home = self._homes.get(parameter)
        return home is not None and home.is_lent() and not home.holds(parameter)

    def make_homes(
        self, host: ProcessGroup, parameters: Collection[Tensor], displaced: Sequence[Tensor]
    ) -> bool:
        """A collective, which says whether the ranks could share the memory."""
        for parameter in *displaced, *(it for it in self._homes if it not in parameters):
            self._homes.pop(parameter, None)
        homes = self._homes
        missing = [it for it in parameters if it not in homes or homes[it].size != it.nbytes]
        if not missing:
            return True
        memory = _WeightMemory(host, [it.nbytes for it in missing])
        homes |= {it: _Home(memory, number) for number, it in enumerate(missing)}
        return bool(memory.addresses)

    def place(self, parameter: Tensor) -> tuple[Tensor, list[int]]:
        """The parameter itself, or a copy if it can't move, and the addresses of its replicas."""
        home = self._homes[parameter]
        home.memory.begin_step()
        if home.holds(parameter):
            return parameter, home.replicas
        copy = home.copy(parameter)
        # An alias would be left behind with the old values.
        if has_alias(parameter) or not lies_as(parameter, parameter, parameter.dtype):
            return copy, home.replicas
        parameter.data = copy
        return parameter, home.replicas

    def end_step(self, has_failed: bool) -> None:
        """A rank that was frozen in a failed step may yet write, so a failure cuts it off."""
        for memory in {it.memory for it in self._homes.values()}:
            memory.is_in_step = False
            if has_failed:
                memory.unshare()
