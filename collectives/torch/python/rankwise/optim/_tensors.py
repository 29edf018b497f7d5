"""How a tensor lies in memory."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from .._elastic.spans import name_of
from .._errors import ArgumentError

NARROW = torch.float16, torch.bfloat16
_TRAINABLE = *NARROW, torch.float32, torch.float64, torch.complex64, torch.complex128


def can_train(parameter: Tensor) -> bool:
    return parameter.dtype in _TRAINABLE


def check(parameter: Tensor, name: str) -> None:
    if torch.nn.parameter.is_lazy(parameter):
        raise ArgumentError(f"{name} has no shape yet: run the model once first")
    if not parameter.is_cpu:
        raise ArgumentError(
            f"{name} is on {parameter.device}, and rankwise.optim works only on the CPU. "
            "Use DistributedDataParallel and torch.optim"
        )
    if parameter.layout != torch.strided or type(parameter.data) is not Tensor:
        kind = parameter.layout if parameter.is_sparse else type(parameter.data).__name__
        raise ArgumentError(f"{name} is a {kind}, and rankwise.optim needs whole, plain tensors")
    if parameter.requires_grad and not can_train(parameter):
        raise ArgumentError(f"{name} has {parameter.dtype}, which rankwise.optim can't update")


def check_apart(tensors: Sequence[tuple[Tensor, str]]) -> None:
    whole = [(it, name) for it, name in tensors if it.numel() and lies_as(it, it, it.dtype)]
    spans = sorted((it.data_ptr(), it.nbytes, name) for it, name in whole)
    for (start, size, name), (after, _, other) in itertools.pairwise(spans):
        if start + size > after:
            raise ArgumentError(
                f"{name} and {other} lie in the same memory. Tie weights by using one Parameter "
                "in both places, and give it to the optimiser once"
            )


def strides(parameter: Tensor) -> tuple[int, ...]:
    """Those of its gradient and its state: its own order, with no gaps."""
    if parameter.is_contiguous():
        order = list(range(parameter.dim()))
    else:
        order = sorted(range(parameter.dim()), key=lambda it: -parameter.stride()[it])
    result, stride = [0] * len(order), 1
    for dimension in reversed(order):
        result[dimension] = stride
        stride *= max(parameter.shape[dimension], 1)
    return tuple(result)


def lies_as(tensor: Tensor, parameter: Tensor, dtype: torch.dtype) -> bool:
    """Whether its memory has just its elements, as `dtype` and in the parameter's order."""
    if (tensor.layout, tensor.dtype, tensor.shape) != (torch.strided, dtype, parameter.shape):
        return False
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return False
    if parameter.is_contiguous():
        return tensor.is_contiguous()
    pairs = zip(tensor.stride(), strides(parameter), tensor.shape, strict=True)
    return all(found == wanted or size <= 1 for found, wanted, size in pairs)


def arranged(tensor: Tensor, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor itself if it `lies_as` the parameter, or else such a copy."""
    if lies_as(tensor, parameter, dtype):
        return tensor
    copy = torch.empty_strided(parameter.shape, strides(parameter), dtype=dtype, device="cpu")
    return copy.copy_(tensor.detach().to_dense())


def has_alias(tensor: Tensor) -> bool:
    """Whether another tensor or process uses its memory."""
    storage = tensor.untyped_storage()
    # One use is the tensor's, and one is `storage`.
    return torch._C._storage_Use_Count(storage._cdata) > 2 or storage.is_shared()


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """The tensors have no gaps."""
    spans = [(it.data_ptr(), it.nbytes) for it in tensors]
    return _native.checksums(spans, torch.get_num_threads())


def flat(tensor: Tensor) -> Tensor:
    """The elements of a tensor with no gaps, in the order of its memory."""
    return tensor.data.as_strided([tensor.numel()], [1])


def real_elements(tensor: Tensor) -> tuple[str, int]:
    """Their dtype and their number. A complex one counts as two."""
    return name_of(tensor.dtype.to_real()), tensor.numel() * (2 if tensor.is_complex() else 1)
