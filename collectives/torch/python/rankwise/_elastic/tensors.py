"""What a batch does to a model: its parameters' gradients, and its buffers' changes."""

import threading
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from .._errors import ArgumentError
from .._native import ElasticRank
from .spans import name_of, plain, span


def find_parameters(objects: Sequence[object]) -> list[torch.Tensor]:
    """Those of the modules and optimisers, once each."""
    found: list[torch.Tensor] = []
    for it in objects:
        if isinstance(it, nn.Module):
            found += it.parameters()
    for it in objects:
        if isinstance(it, torch.optim.Optimizer):
            found += (parameter for group in it.param_groups for parameter in group["params"])
    if any(type(it.detach()) is not torch.Tensor and it.requires_grad for it in found):
        raise ArgumentError("every rank of an elastic job needs whole, plain parameters")
    return list({id(it): it for it in found}.values())


def _can_train(parameter: torch.Tensor) -> bool:
    return parameter.is_complex() or (parameter.is_floating_point() and parameter.itemsize > 1)


class _Buffer:
    """Each batch starts from the step's first value, and the step ends with the mean of theirs.

    A last element sums the weights of the batches that have changed it, which alone count.
    """

    def __init__(self, module: nn.Module, name: str, value: torch.Tensor) -> None:
        self._module, self._name = module, name
        self._first = value.detach().clone()
        # Wide, so that an element which no batch changes comes back as it was.
        self.dtype = torch.complex128 if value.is_complex() else torch.float64
        self.length = value.numel() + 1

    def _value(self) -> torch.Tensor:
        value = self._module._buffers[self._name]
        if value is None or value.shape != self._first.shape:
            raise ArgumentError(
                f"the buffer {self._name!r} of {type(self._module).__name__} has a new shape, "
                "so ranks can't average it. If it is a cache, register it with persistent=False"
            )
        return value.detach()

    def begin_step(self) -> None:
        value = self._value()
        if (value.dtype, value.device) != (self._first.dtype, self._first.device):
            self._first = torch.empty_like(value)
        self._first.copy_(value)

    def take_change(self) -> torch.Tensor | None:
        value = self._value()
        if torch.equal(value, self._first):
            return None
        changed = torch.ones(self.length, dtype=self.dtype, device="cpu")
        changed[:-1] = value.flatten()
        value.copy_(self._first)
        return changed

    def apply(self, sums: torch.Tensor) -> None:
        value = self._value()
        mean = (sums[:-1] / sums[-1]).view(value.shape)
        value.copy_(mean if value.is_floating_point() or value.is_complex() else mean.round())


class Tensors:
    """The native half numbers the parameters first, and then the buffers."""

    def __init__(self, objects: Sequence[object], parameters: Sequence[torch.Tensor]) -> None:
        roots = [it for it in objects if isinstance(it, nn.Module)]
        modules = {id(it): it for root in roots for it in root.modules()}.values()
        if any(isinstance(it, nn.parallel.DistributedDataParallel) for it in modules):
            raise ArgumentError(
                "Elastic averages the gradients itself: give it the model without DDP"
            )
        buffers = {
            id(value): (module, name, value)
            for module in modules
            for name, value in module._buffers.items()
            if value is not None and name not in module._non_persistent_buffers_set
        }
        self.parameters = parameters
        self._buffers = [_Buffer(*it) for it in buffers.values()]
        embeddings = (it for it in modules if isinstance(it, nn.Embedding | nn.EmbeddingBag))
        self._sparse = {id(it.weight) for it in embeddings if it.sparse}
        self._rank: ElasticRank | None = None
        # Each device's gradients come on a thread of its own.
        self._adding = threading.Lock()
        self._earlier: list[torch.Tensor | None] = []
        # Gradients that autograd has made in this step, whose memory takes the means.
        self._spare: dict[int, torch.Tensor] = {}
        self._hooks = [
            it.register_post_accumulate_grad_hook(partial(self._take_own, number))
            for number, it in enumerate(parameters)
            if it.requires_grad
        ]

    def layout(self) -> list[tuple[str, int, bool]]:
        parameters = [
            (name_of(it.dtype), it.numel(), not it.requires_grad)
            if _can_train(it)
            else ("float32", 0, True)
            for it in self.parameters
        ]
        return parameters + [(name_of(it.dtype), it.length, True) for it in self._buffers]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin_step(self) -> None:
        self._earlier = [it.grad for it in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        for buffer in self._buffers:
            buffer.begin_step()

    def begin_batch(self, rank: ElasticRank) -> None:
        self._rank = rank

    def _take(self, number: int, parameter: torch.Tensor) -> torch.Tensor | None:
        if self._rank is None or parameter.grad is None:
            return None
        gradient, parameter.grad = plain(parameter.grad.detach()), None
        with self._adding:
            self._rank.add(number, span(gradient))
        return gradient

    def _take_own(self, number: int, parameter: torch.Tensor) -> None:
        if (gradient := self._take(number, parameter)) is not None:
            self._spare[number] = gradient

    def end_batch(self, rank: ElasticRank) -> None:
        # Of parameters that were frozen at first, and those that the program has set itself.
        for number, parameter in enumerate(self.parameters):
            self._take(number, parameter)
        self._rank = None
        for number, buffer in enumerate(self._buffers, len(self.parameters)):
            if (change := buffer.take_change()) is not None:
                rank.add(number, span(change))

    def end_step(self, rank: ElasticRank) -> None:
        count = len(self.parameters)
        for parameter, earlier in zip(self.parameters, self._earlier, strict=True):
            parameter.grad = earlier
        for number in rank.used(count + len(self._buffers)):
            if number < count:
                self._set_gradient(rank, number)
            else:
                buffer = self._buffers[number - count]
                change = torch.empty(buffer.length, dtype=buffer.dtype, device="cpu")
                rank.mean(number, span(change))
                buffer.apply(change)
        self._earlier, self._spare = [], {}

    def _set_gradient(self, rank: ElasticRank, number: int) -> None:
        parameter = self.parameters[number]
        if (mean := self._spare.get(number)) is None:
            mean = torch.empty(parameter.shape, dtype=parameter.dtype, device="cpu")
        rank.mean(number, span(mean))
        if id(parameter) in self._sparse:
            mean = mean.to(parameter.device).to_sparse(1)
        elif not (parameter.is_cpu and parameter.is_contiguous()):
            mean = torch.empty_like(parameter).copy_(mean)
        parameter.grad = mean if parameter.grad is None else parameter.grad.add_(mean)
