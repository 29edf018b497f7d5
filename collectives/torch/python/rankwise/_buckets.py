"""Tells the backend which tensors are DDP's buckets. `c10d/bucket.hpp` says what it does then."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from . import _backend

_numbers = itertools.count(1)
# The reducers whose buckets are lazy, with the numbers by which the backend knows them.
_models: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def construct(
    make: Callable[..., None], ddp: DistributedDataParallel, *a: object, **k: object
) -> None:
    """Surrounds the making of a reducer, with its first buckets."""
    if not _suits(ddp):
        return make(ddp, *a, **k)
    _adopting(number := next(_numbers), lambda: make(ddp, *a, **k))
    _models[ddp.reducer] = number
    # A subclass of Tensor would be asked to run the operator. Its gradients are never lazy.
    ordinary = [it for it in ddp.parameters() if type(it) is torch.nn.Parameter]
    with torch._C._DisableTorchDispatch():
        torch.ops.rankwise.watch_parameters(ordinary)


def rebuild(make: Callable[[object], bool], reducer: object) -> object:
    """Surrounds the call in which a reducer may make new buckets."""
    number = _models.get(reducer)
    return _adopting(number, lambda: make(reducer)) if number else make(reducer)


def retire(change: Callable[..., None], reducer: object, *args: object, **named: object) -> None:
    """Comes before a change after which code that we don't know gets the buckets."""
    if number := _models.pop(reducer, None):
        with torch._C._DisableTorchDispatch():
            torch.ops.rankwise.retire_buckets(number)
    change(reducer, *args, **named)


def _suits(ddp: DistributedDataParallel) -> bool:
    group = ddp.process_group
    # A subclass of the group is given tensors that have not passed the dispatcher.
    if type(group) is not dist.ProcessGroup or ddp.device_type != "cpu":
        return False
    if ddp.gradient_as_bucket_view or (carrier := _backend.carry(group)) is None:
        return False
    with torch._C._DisableTorchDispatch():
        return bool(torch.ops.rankwise.suits_lazy_buckets(carrier))


def _adopting(number: int, make: Callable[[], Any]) -> object:
    with torch._C._DisableTorchDispatch():
        torch.ops.rankwise.adopt_buckets(number)
    try:
        return make()
    finally:
        with torch._C._DisableTorchDispatch():
            torch.ops.rankwise.adopt_buckets(0)
