"""`rankwise.compress`."""

import sys

import torch
from torch.nn.parallel import DistributedDataParallel

from .._errors import ArgumentError
from . import ddp
from .compressor import Compressor


def compress(model: torch.nn.Module, compression: str, *, feedback: bool = True) -> Compressor:
    """Sends a model's gradients between hosts as `"bf16"`, `"int8"` or `"int4"`.

    All ranks call it, after DDP has wrapped the model or after the last `fully_shard`. The groups
    must be rankwise's, and not `reproducible`. Calling it again changes the format and keeps the
    residuals, also on a new DDP wrapper after `dist.shrink_group`. docs/slow-links.md is the guide.

    With `feedback`, each rank keeps what rounding drops, in 4 bytes of host memory for each
    parameter that trains, and adds this residual to its next gradient. Under FSDP2 with shards on
    several hosts, every rank keeps residuals for the whole model, and a model whose residuals would
    take over half of a host's memory is refused.

    - Under DDP, each bucket's all-reduce is compressed. This takes the place of a communication
      hook, and DDP allows only one. `join` works unless `divide_by_initial_world_size` is false. A
      parameter that no rank used loses one step's rounding.
    - Under FSDP2, the reduce-scatter of gradients is compressed, and the backward pass waits for
      it. Under HSDP, so is the all-reduce among replicas. A later `set_custom_reduce_scatter` ends
      the compression.
    - `float32`, `bfloat16` and `float16` gradients are compressed. Others, and sparse gradients,
      are summed exactly. CUDA tensors are copied to host memory and summed without NCCL.
    - Residuals follow a `GradScaler`'s scale, and a step that it skips drops them. A residual that
      is far larger than the new gradients is dropped too, so a spike that you skipped or clipped
      doesn't come back.
    """
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    wrappers = [it for it in modules if isinstance(it, DistributedDataParallel)]
    sharding = sys.modules.get("torch.distributed.fsdp")
    is_sharded = sharding is not None and any(isinstance(it, sharding.FSDPModule) for it in modules)
    if len(wrappers) + is_sharded > 1:
        raise ArgumentError("the model has several parallel parts: call rankwise.compress on each")
    if wrappers:
        return ddp.install(wrappers[0], compression, feedback)
    if not is_sharded:
        raise ArgumentError(
            f"this {type(model).__name__} is under neither DDP nor fully_shard. "
            "Call rankwise.compress after those, or give `compress=` to rankwise.optim or Elastic"
        )
    from . import fsdp

    return fsdp.install(model, compression, feedback)
