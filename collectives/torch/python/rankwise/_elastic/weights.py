"""What outer steps read and replace: the parameters that train, and at the end the buffers."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from .._errors import ArgumentError
from .spans import Span, plain, span


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _spans(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[list[Span], object]:
    converted = [plain(_real(it)).to(dtype) for it in tensors]
    return [span(it) for it in converted], converted


def _paired(tensors: Sequence[Tensor], values: Span) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor, and its part of `values`."""
    address, length, name = values
    dtype, targets = getattr(torch, name), [_real(it) for it in tensors]
    flat = torch.empty(length, dtype=dtype, device="cpu")
    ctypes.memmove(flat.data_ptr(), address, flat.nbytes)
    for target, part in zip(targets, flat.split([it.numel() for it in targets]), strict=False):
        yield target, part.view(target.shape)


class Weights:
    def __init__(self, objects: Sequence[object], parameters: Sequence[Tensor]) -> None:
        self._roots = [it for it in objects if isinstance(it, nn.Module)]
        self._trained = [it for it in parameters if it.requires_grad]
        self._frozen = {number for number, it in enumerate(parameters) if not it.requires_grad}

    def check_frozen(self, used: Iterable[int]) -> None:
        """`used` numbers the parameters that a step has given a gradient."""
        if not self._frozen.isdisjoint(used):
            raise ArgumentError(
                "a parameter that was frozen when the job began trains now, but outer steps leave "
                "it out. With local_steps, freeze it after Elastic has been made, not before"
            )

    def _buffers(self) -> list[Tensor]:
        found = (
            value
            for root in self._roots
            for module in root.modules()
            for name, value in module._buffers.items()
            if value is not None and name not in module._non_persistent_buffers_set
        )
        return list({id(it): it for it in found if it.layout == torch.strided}.values())

    def weights(self) -> tuple[list[Span], object]:
        if any(_real(it).dtype == torch.float64 for it in self._trained):
            raise ArgumentError(
                "a parameter has double precision, which outer steps would round away. With "
                "local_steps, convert it first, as model.float() does"
            )
        return _spans(self._trained, torch.float32)

    def set_weights(self, values: Span) -> None:
        for target, value in _paired(self._trained, values):
            target.copy_(value)

    def statistics(self) -> tuple[list[Span], object]:
        return _spans(self._buffers(), torch.float64)

    def set_statistics(self, values: Span) -> None:
        for target, value in _paired(self._buffers(), values):
            own = plain(target)
            mean = value if own.is_floating_point() else value.round()
            # A long integer has not survived as a float.
            target.copy_(torch.where(own.double() == value, own, mean.to(own.dtype)))
