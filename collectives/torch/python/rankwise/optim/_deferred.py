"""Gradients whose mean is left for the step to take, on its way through the weights.

Each rank's own gradient stays unchanged in shared memory until all have begun another pass.
So if the program wants the mean after all, its rank works that out alone, whatever the others do.
"""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import _native
from .._errors import Error
from ._tensors import has_alias, lies_as, real_elements, strides

_MOST_EAGER_PASSES = 64
_NO_MEMORY = (
    "this is a gradient whose mean rankwise.optim has put off, or a tensor made to share its "
    "memory, and it has none. Take `.grad.detach()` in place of `.grad`"
)


class Backoff:
    """Stops deferring for a program that reads its gradients, and tries again ever less often.

    A rank that reads a deferred mean reads all ranks' gradients, where an all-reduce divides that.
    """

    def __init__(self) -> None:
        self._eager_passes, self._next_eager_passes, self._has_deferred = 0, 1, False

    def should_defer(self, was_read: bool) -> bool:
        """`was_read` is about the last pass, on any rank."""
        if was_read:
            self._eager_passes = self._next_eager_passes
            self._next_eager_passes = min(2 * self._eager_passes, _MOST_EAGER_PASSES)
        elif self._has_deferred:
            self._next_eager_passes = 1
        self._has_deferred = not self._eager_passes
        self._eager_passes = max(self._eager_passes - 1, 0)
        return self._has_deferred


class Deferral:
    """What a backward pass has left unaveraged."""

    def __init__(self, ranks: int) -> None:
        self.ranks, self.pid = ranks, os.getpid()
        # This rank's gradients, whose blocks nothing else may take while a peer could read them.
        self._held: list[Tensor | None] = []
        self.was_read = False
        self._means: weakref.WeakSet[Mean] = weakref.WeakSet()

    def defer(
        self, parameter: Tensor, dtype: torch.dtype, sources: list[int], pool: object
    ) -> None:
        """`sources` are addresses in `pool`, of the gradients of the ranks that have one."""
        self._means.add(mean := Mean(self, parameter, dtype, sources, pool))
        gradient = Tensor._make_wrapper_subclass(
            DeferredGradient, mean.shape, strides=mean.strides, dtype=dtype, device=parameter.device
        )
        gradient._mean = mean
        # A few calls, such as `to_dlpack`, take a tensor's storage without asking its class.
        with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
            torch.ops.rankwise.refuse_access([gradient], _NO_MEMORY)
        self._held.append(parameter.grad)
        parameter.grad = gradient

    def take_means(self) -> None:
        """Works out the means that the program still has, so that none needs its sources again."""
        for mean in list(self._means):
            mean.value()

    def release(self) -> None:
        self._held = []


class Mean:
    def __init__(
        self,
        deferral: Deferral,
        parameter: Tensor,
        dtype: torch.dtype,
        sources: list[int],
        pool: object,
    ) -> None:
        self._pool = pool
        self.deferral, self.dtype, self.sources = deferral, dtype, sources
        self.shape, self.strides = parameter.shape, strides(parameter)
        self._parameter = id(parameter)
        self._value: Tensor | None = None

    def is_open_for(self, parameter: Tensor) -> bool:
        """Whether nobody has looked at it, and it is still of use as this parameter's gradient."""
        ours = self._parameter, self.shape, self.strides
        is_alike = ours == (id(parameter), parameter.shape, strides(parameter))
        return self._value is None and is_alike

    def value(self) -> Tensor:
        if self._value is None:
            if os.getpid() != self.deferral.pid:
                raise Error("a forked process can't read this gradient: copy it before the fork")
            with torch.inference_mode(False), torch._C._DisableTorchDispatch():
                value = torch.empty_strided(
                    self.shape, self.strides, dtype=self.dtype, device="cpu"
                )
            dtype, length = real_elements(value)
            output, ranks = (value.data_ptr(), length), self.deferral.ranks
            _native.write_mean(dtype, self.sources, ranks, output, torch.get_num_threads())
            self._value, self._pool, self.deferral.was_read = value, None, True
        return self._value


def _call(function: Callable[..., Any], *arguments: object) -> object:
    args, named = tree_map_only(DeferredGradient, lambda it: it._mean.value(), arguments)
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **named or {})


class DeferredGradient(Tensor):
    """It has no memory. Any operator or method, in Python or C++, gets the mean in its place."""

    _mean: Mean

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: object = (), kwargs: object = None
    ) -> object:
        # It wants this class from `detach`, and its own error would be of no help.
        if func is Tensor.detach and sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__:
            raise Error(_NO_MEMORY)
        return _call(func, args, kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def open_mean(parameter: Tensor) -> Mean | None:
    gradient = parameter.grad
    is_open = isinstance(gradient, DeferredGradient) and gradient._mean.is_open_for(parameter)
    return gradient._mean if is_open else None  # type: ignore[union-attr]


def plain_gradient(parameter: Tensor) -> Tensor | None:
    """The parameter's, which from now on is an ordinary tensor."""
    if isinstance(gradient := parameter.grad, DeferredGradient):
        parameter.grad = gradient = gradient._mean.value()
    return gradient


def is_untouched(gradient: Tensor, parameter: Tensor, dtype: torch.dtype) -> bool:
    """Whether it is just as autograd has made it, and no hook has kept a view of it."""
    # One that was there before has been added to.
    if gradient._version or gradient.requires_grad:
        return False
    return lies_as(gradient, parameter, dtype) and not has_alias(gradient)
