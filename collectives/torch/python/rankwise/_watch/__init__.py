"""Hooks that show an unchanged PyTorch script to `RANKWISE_WATCH` and `RANKWISE_DEBUGGER`.

They only name tensors and say what each was made from. `rankwise_watch::Probe` judges them.
"""

import functools
import sys
from collections.abc import Sequence

from torch import Tensor

from .. import _native


@functools.cache
def install() -> None:
    """It makes no probe yet, since a launcher or a data loader's worker imports PyTorch too."""
    from . import scaling

    # `RANKWISE_CHECK_FINITE` needs only this.
    scaling.install()
    if _native.is_watched():
        from . import backward, collectives, forward, optimizers

        for part in forward, backward, optimizers, collectives:
            part.install()
    if _native.watches_drift():
        from . import drift

        drift.install()


def begin_step(step: int) -> None:
    """An elastic job numbers its steps itself, since a newcomer has missed some."""
    if f"{__name__}.forward" in sys.modules:
        from .watcher import current

        if (watcher := current()) is not None:
            watcher.begin_pass()
            watcher.probe.set_step(step)


def end_batches(job: object, step: int, parameters: Sequence[Tensor]) -> None:
    """An elastic job has the gradients of a step, whether or not this rank had a batch."""
    if (drift := sys.modules.get(f"{__name__}.drift")) is not None:
        drift.end_batches(job, step, parameters)
