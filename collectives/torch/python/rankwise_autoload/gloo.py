"""Puts a class in the place of `ProcessGroupGloo` whose instances are rankwise's backends.

Every version of PyTorch makes Gloo's groups by calling that class, and so do programs like vLLM.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch.distributed as dist

from . import VARIABLE

NAME = "gloo"


class Making(NamedTuple):
    """What PyTorch knows of the group that it is making, but doesn't tell Gloo's constructor."""

    name: str
    # Who its ranks are in the job, or nobody if it is a job of its own.
    ranks: list[int]
    # These are called with the finished group.
    finishers: list[Callable[[dist.ProcessGroup], None]]


making: ContextVar[Making | None] = ContextVar("making", default=None)
is_replaced = False


def replace(refusal: str | None) -> None:
    """With a `refusal`, making a group raises that."""
    global is_replaced
    if not (dist.is_available() and dist.is_gloo_available()):
        return
    from torch._C import _distributed_c10d as c10d

    real = c10d.ProcessGroupGloo

    class StandIn(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: object, **named: object) -> c10d.Backend:
            if refusal:
                raise dist.DistBackendError(refusal)
            if cls is not stand_in:
                raise _cannot(f"{cls.__name__} is a subclass of ProcessGroupGloo")
            try:
                from rankwise import _backend, _gloo

                _backend.load()
            except Exception as error:
                raise _cannot(f"{type(error).__name__}: {error}") from error
            return _gloo.construct(*args, **named)  # type: ignore[arg-type]

        def __instancecheck__(cls, it: object) -> bool:
            if cls is not stand_in:
                return bool(super().__instancecheck__(it))
            return isinstance(it, real) or (type(it) is c10d.Backend and it.name() == NAME)

    # It inherits `_Options` and `create_device`, and is pickled under the real one's name.
    stand_in = StandIn(real.__name__, (real,), {"__module__": real.__module__})
    for module in (c10d, dist.distributed_c10d, dist):
        vars(module)[real.__name__] = stand_in
    helper = dist.distributed_c10d._new_process_group_helper
    vars(dist.distributed_c10d)[helper.__name__] = _noting_the_group(helper)
    is_replaced = True


def _cannot(reason: str) -> Exception:
    return dist.DistBackendError(
        f"{VARIABLE} is set, but rankwise can't take Gloo's place. Unset it to use Gloo. {reason}"
    )


def _noting_the_group(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def noting(*args: object, **named: object) -> object:
        given = inspect.signature(make).bind(*args, **named).arguments
        it = Making(given.get("group_name") or "", list(given["global_ranks_in_group"]), [])
        before = making.set(it)
        try:
            made = make(*args, **named)
        finally:
            making.reset(before)
        for finish in it.finishers:
            finish(made[0])
        return made

    return noting
