"""Gradients that are averaged by all-reduces."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._compression.replicas import Replicas
from .._compression.residuals import Layout
from .._native import ProcessGroup, Work
from ._deferred import plain_gradient
from ._tensors import arranged, flat, strides

# A smaller gradient is copied in with others, and never deferred.
LARGE_BYTES = 64 << 10
_BUCKET_BYTES = 25 << 20


class Slot:
    """A parameter, and what has become of its gradient."""

    def __init__(self, parameter: Tensor, compressor: Replicas | None) -> None:
        self.compressor = compressor
        # None once its optimiser is gone, or has it no more.
        self.parameter: Tensor | None = parameter
        # When the gradient came, if it has since the last average.
        self.arrival = 0
        # Whether it has come in this pass, and no other hook has seen it.
        self.is_final = False
        # Whether its optimiser updates it. If not, another will want to read the gradient.
        self.is_updated = True
        self.measure()

    def _measures(self) -> tuple[torch.dtype, int]:
        assert self.parameter is not None
        dtype = getattr(self.parameter, "grad_dtype", None) or self.parameter.dtype
        return dtype, self.parameter.numel() * dtype.itemsize

    def measure(self) -> None:
        self.dtype, self.size = self._measures()

    def is_as_measured(self) -> bool:
        is_here = self.parameter is not None and self.parameter.is_cpu
        return is_here and self._measures() == (self.dtype, self.size)

    def dense_gradient(self) -> Tensor:
        """The gradient itself if it lies as the parameter does, or else a copy, or zeros."""
        parameter = self.parameter
        assert parameter is not None
        if (gradient := plain_gradient(parameter)) is None:
            gradient = torch.zeros((), dtype=self.dtype, device="cpu").expand(parameter.shape)
        return arranged(gradient, parameter, self.dtype)

    def deliver(self, elements: Tensor) -> None:
        """Gives the gradient these values. The program may have kept the tensor, so that stays."""
        parameter = self.parameter
        assert parameter is not None
        values = elements.as_strided(parameter.shape, strides(parameter))
        if (gradient := plain_gradient(parameter)) is None or gradient.is_sparse:
            parameter.grad = values.clone()
        elif gradient.data_ptr() != values.data_ptr():
            gradient.data.copy_(values)


def _start_mean(group: ProcessGroup, elements: Tensor, slots: Sequence[Slot]) -> Work[None]:
    """`elements` are the gradients of `slots`, which have one compressor, end to end."""
    if (compressor := slots[0].compressor) is None:
        return group.start_all_reduce(elements, "avg")
    # One that has lost its parameter or changed its size only keeps a place.
    layout: Layout = {
        it.parameter if it.is_as_measured() else it: it.size // it.dtype.itemsize for it in slots
    }
    return compressor.start_mean(group, elements, layout)


class Bucket:
    """Copies of gradients of one dtype and one compressor, side by side."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        dtype, self.compressor = slots[0].dtype, slots[0].compressor
        lengths = [it.size // dtype.itemsize for it in slots]
        with torch.inference_mode(False):
            self._elements = torch.zeros(sum(lengths), dtype=dtype, device="cpu")
        self.parts = dict(zip(slots, self._elements.split(lengths), strict=True))
        self._work: Work[None] | None = None
        # Whether it lacks some of this rank's gradients as they are now.
        self.is_outdated = False

    def start(self, group: ProcessGroup) -> None:
        self.is_outdated = not all(it.is_as_measured() for it in self.parts)
        if not self.is_outdated:
            for slot, part in self.parts.items():
                part.copy_(flat(slot.dense_gradient()))
        self._work = _start_mean(group, self._elements, list(self.parts))

    def wait(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            work.wait()


def in_buckets(slots: Sequence[Slot]) -> Iterator[Bucket]:
    """They are in the order of their last slots."""
    filling: dict[object, tuple[list[Slot], int]] = {}
    for slot in slots:
        members, size = filling.pop(kind := (slot.dtype, slot.compressor), ([], 0))
        members.append(slot)
        if size + slot.size >= _BUCKET_BYTES:
            yield Bucket(members)
        else:
            filling[kind] = members, size + slot.size
    yield from (Bucket(members) for members, _ in filling.values())


def average(group: ProcessGroup, slots: Sequence[Slot]) -> None:
    for bucket in in_buckets([it for it in slots if it.size < LARGE_BYTES]):
        bucket.start(group)
        bucket.wait()
        for slot, part in bucket.parts.items():
            slot.deliver(part)
    for slot in slots:
        if slot.size >= LARGE_BYTES:
            elements = flat(slot.dense_gradient())
            if slot.compressor is None:
                group.all_reduce(elements, "avg")
            else:
                _start_mean(group, elements, [slot]).wait()
            slot.deliver(elements)


class Overlap:
    """Averages buckets during the backward pass, expecting the gradients of the passes before.

    The buckets are copies, so nothing is lost if this pass turns out otherwise.
    """

    def __init__(
        self, group: ProcessGroup, slots: Sequence[Slot], before_start: Callable[[], object]
    ) -> None:
        self._before_start = before_start
        self._group, self.buckets = group, list(in_buckets(slots))
        self._places = {slot: at for at, it in enumerate(self.buckets) for slot in it.parts}
        self._reset()

    def _reset(self) -> None:
        self._awaited, self._started = [set(it.parts) for it in self.buckets], 0

    def begin(self) -> None:
        """A pass that raised an exception may have started some."""
        for bucket in self.buckets[: self._started]:
            bucket.is_outdated = True

    def note(self, slot: Slot) -> None:
        if (place := self._places.get(slot)) is None:
            return
        if place < self._started:
            self.buckets[place].is_outdated = True
        elif slot.is_final:
            self._awaited[place].discard(slot)
            while self._started < len(self.buckets) and not self._awaited[self._started]:
                self._start_next()

    def _start_next(self) -> None:
        self._before_start()
        self.buckets[self._started].start(self._group)
        self._started += 1

    def finish(self) -> None:
        while self._started < len(self.buckets):
            self._start_next()
        self._reset()
        for bucket in self.buckets:
            bucket.wait()
