"""Tensors in memory that all ranks of a group map."""

import ctypes
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ._group import Group


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """Like `torch.empty`, but the group's collectives work on the tensor where it lies.

    This is a collective: every rank of `group` calls it with the same size and dtype. It is far
    slower than an allocation, so make a few large tensors and use views of them. The tensor starts
    as zeroes, cannot grow, and may outlive its group. If the group spans hosts it saves nothing.
    """
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, Group):
        raise dist.DistBackendError(f"rankwise.empty needs a rankwise group, but got {group}")
    model = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
    memory = group.communicator.native.shared_memory(model.nbytes)
    if model.nbytes == 0:
        return torch.empty_like(model, device="cpu", requires_grad=requires_grad)
    # The storage keeps this array alive, and the array the mapping.
    array = (ctypes.c_byte * model.nbytes).from_address(memory.address)
    array.memory = memory  # type: ignore[attr-defined]
    flat = torch.frombuffer(array, dtype=model.dtype)
    # Not a view, which autograd would treat differently.
    tensor = flat.new_empty(0).set_(flat.untyped_storage(), 0, model.shape, model.stride())
    return tensor.requires_grad_(requires_grad)
