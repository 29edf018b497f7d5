"""Tensors in memory that all ranks of a group map."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from . import _backend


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
    carrier = _backend.carry(group) if isinstance(group, dist.ProcessGroup) else None
    if carrier is None:
        raise dist.DistBackendError(f"rankwise.empty needs a rankwise group, but got {group}")
    _backend.load()
    model = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
    memory = torch.ops.rankwise.shared_bytes(carrier, model.nbytes).untyped_storage()
    # Not a view, which autograd would treat differently.
    tensor = torch.empty(0, dtype=model.dtype, device="cpu")
    return tensor.set_(memory, 0, model.shape, model.stride()).requires_grad_(requires_grad)
