"""Surrounds PyTorch's functions, unseen by `torch.compile`.

Its own hooks would be traced, and turn off fast paths whose results differ in their last bits.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from torch._C._dynamo import eval_frame
from torch.compiler import is_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Call(Protocol):
    """One that has begun."""

    def finish(self, result: object) -> None:
        """It has returned."""

    def close(self) -> None:
        """It is over, perhaps by an exception."""


Begin = Callable[[tuple[Any, ...], dict[str, Any]], Call | None]


def _skip(function: Callable[..., Any], callees: eval_frame._FrameAction) -> None:
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def uncompiled(function: _Function) -> _Function:
    """Between a compiled function's graphs, neither this nor what it calls is compiled."""
    _skip(function, eval_frame._FrameAction.SKIP)
    return function


def surrounded(original: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    """`begin`, and the methods of what it returns, must be `uncompiled`."""

    @functools.wraps(original)
    def watched(*args: object, **named: object) -> object:
        if is_compiling() or (call := begin(args, named)) is None:
            return original(*args, **named)
        try:
            result = original(*args, **named)
            call.finish(result)
        finally:
            call.close()
        return result

    _skip(watched, eval_frame._FrameAction.DEFAULT)
    return watched


def surround(owner: object, name: str, begin: Begin) -> None:
    setattr(owner, name, surrounded(getattr(owner, name), begin))
