"""Tells the watch and `RANKWISE_CHECK_FINITE` when a `GradScaler` is ready for overflows."""

from typing import Any

from torch.amp import GradScaler

from .. import _native
from .._wrapping import surround, uncompiled
from .backward import check_loss
from .watcher import existing

_followed: set[type] = set()


def install() -> None:
    surround(GradScaler, "__init__", _follow)


@uncompiled
def _follow(args: tuple[Any, ...], named: dict[str, Any]) -> None:
    """A subclass may have methods of its own, as FSDP's has."""
    for kind in type(args[0]).__mro__:
        if issubclass(kind, GradScaler) and kind not in _followed:
            _followed.add(kind)
            for name, begin in ("scale", _scale), ("update", _update):
                if name in vars(kind):
                    surround(kind, name, begin)


@uncompiled
def _scale(args: tuple[Any, ...], named: dict[str, Any]) -> None:
    if not (scaler := args[0]).is_enabled():
        return
    _native.set_loss_scale(scale := scaler.get_scale())
    if (watcher := existing()) is not None:
        watcher.loss_scale = scale
        # No scale cures what the forward pass has made.
        check_loss(watcher, (*args[1:], *named.values()))


@uncompiled
def _update(args: tuple[Any, ...], named: dict[str, Any]) -> None:
    if not args[0].is_enabled():
        return
    _native.set_loss_scale(None)
    if (watcher := existing()) is not None:
        watcher.loss_scale, watcher.has_overflow = None, False
        # The scaler has skipped the optimiser's step.
        if watcher.has_backward:
            watcher.end_step()
