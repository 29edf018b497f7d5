"""The ways in which the benchmarks train a model, by name.

`alone` has no communication. `gloo` and `rankwise` are DDP, and `fsdp-gloo` and `fsdp-rankwise` are
FSDP2, all with default options and PyTorch's fused AdamW. `rankwise-optim` is
`rankwise.optim.AdamW` on the bare model. After a way on rankwise may come `+bf16`, `+int8` or
`+int4`, and after `gloo` one of PyTorch's hooks: `+fp16` or `+powersgd`.
"""

import importlib
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

Groups = dict[str, dist.ProcessGroup]

EXACT = ["alone", "gloo", "rankwise", "rankwise-optim", "fsdp-gloo", "fsdp-rankwise"]
WAYS = [*EXACT, "gloo+fp16", "gloo+powersgd"]
WAYS += [f"{way}+{it}" for way in EXACT if "rankwise" in way for it in ("bf16", "int8", "int4")]
POWERSGD_RANK = 4


def join() -> Groups:
    importlib.import_module("rankwise")
    torch.set_num_threads(1)
    dist.init_process_group("rankwise")
    gloo = dist.new_group(backend="gloo")
    assert isinstance(gloo, dist.ProcessGroup) and dist.group.WORLD is not None
    return {"gloo": gloo, "rankwise": dist.group.WORLD}


def wrap(
    model: nn.Module, layers: Iterable[nn.Module], way: str, groups: Groups
) -> tuple[nn.Module, torch.optim.Optimizer]:
    """FSDP2 shards each of `layers`."""
    rankwise = importlib.import_module("rankwise")
    way, _, form = way.partition("+")
    if way == "rankwise-optim":
        return model, rankwise.optim.AdamW(model.parameters(), compress=form or None)
    if way.startswith("fsdp-"):
        mesh = DeviceMesh.from_group(groups[way.removeprefix("fsdp-")], "cpu")
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
    elif way in groups:
        model = _parallel(model, groups[way], form)
    if form and way != "gloo":
        rankwise.compress(model, form)
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def _parallel(module: nn.Module, group: dist.ProcessGroup, form: str) -> DistributedDataParallel:
    # PowerSGD starts its later sums from callbacks, in an order that only one bucket makes certain.
    cap = 1024 if form == "powersgd" else None
    model = DistributedDataParallel(module, process_group=group, bucket_cap_mb=cap)
    if form == "fp16":
        model.register_comm_hook(group, default_hooks.fp16_compress_hook)
    elif form == "powersgd":
        state = powerSGD_hook.PowerSGDState(group, POWERSGD_RANK, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model
