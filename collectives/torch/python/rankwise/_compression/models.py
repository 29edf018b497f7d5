"""`rankwise.compress`."""

import sys

import torch
from torch.nn.parallel import DistributedDataParallel

from .._errors import ArgumentError
from . import ddp
from .compressor import Compressor


def compress(model: torch.nn.Module, compression: str, *, feedback: bool = True) -> Compressor:
    """Has a model's gradients cross between hosts as `"bf16"`, `"int8"` or `"int4"`.

    All ranks call it, on a model that DDP has wrapped or `fully_shard` has sharded. With `feedback`
    each rank keeps what rounding leaves out, in 4 bytes a parameter, and adds it to the next step.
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
