"""What rounding has left out on this rank, kept by parameter however those are bucketed."""

import contextlib
from collections.abc import Container, Hashable, Mapping

import torch
from torch import Tensor

from .._errors import Error
from .._native import Work
from . import scaling

# The parameters of one sum in their order, each with its elements in a row.
Layout = Mapping[Hashable, int]
# A prime, so that a sample has all columns of a matrix.
_SAMPLE_STRIDE = 127


class Residual:
    """That of one sum. A reduce-scatter has a row for each rank, and an all-reduce one."""

    def __init__(self, layout: Layout, rows: int, unit: float, scale: scaling.Scale | None) -> None:
        with torch.inference_mode(False):
            self.values = torch.zeros(rows, sum(layout.values()), dtype=torch.float32, device="cpu")
        self.parts = dict(zip(layout, self.values.split([*layout.values()], 1), strict=True))
        self._layout = _outline(layout, rows)
        # What a value of one adds to the unscaled gradient.
        self.unit = unit
        # That of the pass which left the values. Those from a checkpoint suit any.
        self.scale = scale
        self.work: Work[None] | None = None

    def has(self, layout: Layout, rows: int) -> bool:
        return self._layout == _outline(layout, rows)

    def settle(self) -> None:
        """A backward pass that raised an exception may have left its sum running."""
        work, self.work = self.work, None
        if work is not None:
            # The group's next call raises it again.
            with contextlib.suppress(Error):
                work.wait()

    def convert(self, unit: float, scale: scaling.Scale) -> None:
        self.settle()
        if self.scale not in (None, scale):
            # A step that was skipped owes nothing, and another scaler's units are not certain.
            self.values.zero_()
        elif unit != self.unit:
            self.values.mul_(self.unit / unit).nan_to_num_(0.0, 0.0, 0.0)
        self.unit, self.scale = unit, scale

    def drop_if_outsized(self, gradients: Tensor, ranks: int) -> None:
        """Drops values that would add more to the mean than the largest of `gradients`.

        A spike has left them, which the program may have skipped or clipped and must not get again.
        """
        ours, theirs = self.values.view(-1), gradients.reshape(-1)
        # Only what a sample suspects is read whole.
        strides = (_SAMPLE_STRIDE, 1) if len(ours) > _SAMPLE_STRIDE**2 else (1,)
        if len(ours) and all(_peak(ours[::it]) > ranks * _peak(theirs[::it]) for it in strides):
            ours.zero_()


def _peak(values: Tensor) -> float:
    least, greatest = values.aminmax()
    return max(-float(least), float(greatest))


def _outline(layout: Layout, rows: int) -> list[tuple[int, int, int]]:
    # Tensors would be compared by their elements.
    return [(id(key), rows, length) for key, length in layout.items()]


class Residuals:
    def __init__(self) -> None:
        self._of: dict[Hashable, Residual] = {}

    def gather(self, layout: Layout, rows: int, gain: float) -> Residual:
        """The one for a sum of which the gradients get `gain` times the inputs."""
        scale = scaling.current()
        unit = gain / scale.value
        olds = {self._of[key] for key in layout if key in self._of}
        for old in olds:
            old.convert(unit, scale)
            if old.has(layout, rows):
                return old
        new = Residual(layout, rows, unit, scale)
        for old in olds:
            for key, part in old.parts.items():
                if key not in layout:
                    # A view would keep all of the old memory.
                    self.put(key, part, unit, scale)
                elif part.shape == new.parts[key].shape:
                    new.parts[key].copy_(part)
        self._of.update(dict.fromkeys(layout, new))
        return new

    def owed(self, key: Hashable, rows: int, length: int) -> Tensor:
        """This rank's share of what the unscaled gradient has yet to get."""
        if (residual := self._of.get(key)) is not None:
            residual.settle()
            is_void = residual.scale is not None and residual.scale.has_overflowed
            if not is_void and residual.parts[key].shape == (rows, length):
                return torch.mul(residual.parts[key], residual.unit)
        return torch.zeros(rows, length, dtype=torch.float32, device="cpu")

    def put(
        self, key: Hashable, values: Tensor, unit: float, scale: scaling.Scale | None = None
    ) -> None:
        """The key must not be one of a residual that is still in use."""
        if not values.any():
            # So a checkpoint costs no memory where the sums are exact.
            self._of.pop(key, None)
            return
        rows, length = values.shape
        self._of[key] = residual = Residual({key: length}, rows, unit, scale)
        residual.values.copy_(values)

    def keep_only(self, keys: Container[Hashable]) -> None:
        for old in {it for key, it in self._of.items() if key not in keys}:
            old.settle()
            for key, part in old.parts.items():
                del self._of[key]
                if key in keys:
                    self.put(key, part, old.unit, old.scale)

    def clear(self) -> None:
        self._of = {}
