"""How tensors get to the native half."""

import functools

import torch

Span = tuple[int, int, str]


@functools.cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if its elements lie in order in host memory, or else such a copy."""
    return tensor.to_dense().cpu().resolve_conj().resolve_neg().contiguous()


def span(tensor: torch.Tensor) -> Span:
    """Of a `plain` tensor, which must outlive the call that gets this."""
    return tensor.data_ptr(), tensor.numel(), name_of(tensor.dtype)
