"""Tells when Adam cannot have made a NaN, which saves reading all parameters after its step.

From finite gradients, and a state that only it has changed, each update is a small multiple of the
learning rate. That needs an `eps` which outweighs an underflow, and the range of `float32`.
"""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

_WIDE = frozenset({torch.bfloat16, torch.float32, torch.float64})
_LEAST_EPS = 1e-20
_MOMENTS = ("exp_avg", "exp_avg_sq")


def _is_adam(kind: type) -> bool:
    """A subclass may do anything."""
    ours = sys.modules.get("rankwise.optim._optimizers")
    return any(kind in (it.Adam, it.AdamW) for it in (torch.optim, ours) if it is not None)


def is_bounded(optimizer: Optimizer, parameters: Sequence[Tensor]) -> bool:
    if not _is_adam(type(optimizer)) or optimizer._optimizer_step_post_hooks:
        return False
    for group in optimizer.param_groups:
        numbers = group["lr"], group["eps"], group["weight_decay"], *group["betas"]
        if not all(isinstance(it, int | float) for it in numbers):
            return False
        rate, eps, decay, first, second = numbers
        is_usual = 0 <= rate <= 1 and 0 <= decay <= 1 and _LEAST_EPS <= eps <= 1
        if not (is_usual and 0 <= first < 1 and first * first < second < 1):
            return False
    return all(it.dtype in _WIDE for it in parameters)


def state_stamp(optimizer: Optimizer) -> object:
    """It differs from the last if the program may have changed the state."""
    if (stepper := vars(optimizer).get("_stepper")) is not None:
        # `rankwise.optim` knows when the program has had it.
        return object() if stepper._was_shown else None
    moments = [entry.get(name) for entry in optimizer.state.values() for name in _MOMENTS]
    return [(id(it), it._version) for it in moments if it is not None and not it.is_inference()]
