"""Follows `GradScaler`, since a residual is in the units of the gradients that left it."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

from torch.amp import GradScaler

from .._wrapping import surround, uncompiled


@dataclass(eq=False)
class Scale:
    """One scaler's, until its next overflow."""

    value: float
    has_overflowed: bool = False


_UNSCALED = Scale(1.0)
_scales: weakref.WeakKeyDictionary[GradScaler, Scale] = weakref.WeakKeyDictionary()
_current = _UNSCALED
_followed: set[type] = set()


def current() -> Scale:
    """That of the last loss to be scaled, until its scaler is updated."""
    return _current


@functools.cache
def install() -> None:
    """A subclass may have methods of its own, as FSDP's has."""
    kinds: list[type] = [GradScaler]
    for kind in kinds:
        kinds += kind.__subclasses__()
        _follow(kind)
    surround(GradScaler, "__init__", _follow_new)


@uncompiled
def _follow_new(args: tuple[Any, ...], named: dict[str, Any]) -> None:
    for kind in type(args[0]).__mro__:
        if issubclass(kind, GradScaler):
            _follow(kind)


def _follow(kind: type) -> None:
    if kind in _followed:
        return
    _followed.add(kind)
    for name, begin in ("scale", _begin_scale), ("update", _Update.begin):
        if name in vars(kind):
            surround(kind, name, begin)


def _scale_of(scaler: GradScaler) -> Scale:
    # Overflows without end take a scale down to zero.
    value = scaler.get_scale() or 1.0
    scale = _scales.setdefault(scaler, Scale(value))
    if value < scale.value:
        scale.has_overflowed = True
        scale = _scales[scaler] = Scale(value)
    scale.value = value
    return scale


@uncompiled
def _begin_scale(args: tuple[Any, ...], named: dict[str, Any]) -> None:
    global _current
    _current = _scale_of(args[0]) if args[0].is_enabled() else _UNSCALED


@dataclass
class _Update:
    scaler: GradScaler

    @staticmethod
    @uncompiled
    def begin(args: tuple[Any, ...], named: dict[str, Any]) -> "_Update | None":
        return _Update(args[0]) if args[0].is_enabled() else None

    @uncompiled
    def finish(self, result: object) -> None:
        _scale_of(self.scaler)

    @uncompiled
    def close(self) -> None:
        global _current
        _current = _UNSCALED
