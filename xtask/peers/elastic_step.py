"""Times steps under rankwise.Elastic and under DDP, which take turns, and prints a JSON line.

usage: rankwise run -n N -- python elastic_step.py mlp|transformer
"""

import copy
import json
import statistics
import sys
import time

import rankwise
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WARM_UP_STEPS = 3
STEPS = 25


def workload(name: str) -> tuple[nn.Module, torch.Tensor]:
    """A model, and one rank's batch."""
    if name == "mlp":
        return nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(6)]), torch.randn(32, 2048)
    layers = [nn.TransformerEncoderLayer(512, 8, 2048, 0.0, batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers), torch.randn(2, 64, 512)


def main() -> None:
    model, batch = workload(sys.argv[1])
    twin = copy.deepcopy(model)
    ours, theirs = (torch.optim.AdamW(it.parameters(), fused=True) for it in (model, twin))
    dist.init_process_group("rankwise")
    dataset = TensorDataset(batch)
    job = rankwise.Elastic(dataset, len(batch) * dist.get_world_size(), [model, ours])
    group = dist.new_group()
    assert isinstance(group, dist.ProcessGroup)
    ddp = nn.parallel.DistributedDataParallel(twin, process_group=group)
    order = [range(len(batch))] * (WARM_UP_STEPS + STEPS)
    loader = iter(DataLoader(dataset, batch_sampler=map(list, order)))

    def elastic_step() -> None:
        ours.zero_grad()
        for (data,) in job.batches():
            model(data).square().mean().backward()
        ours.step()

    def ddp_step() -> None:
        theirs.zero_grad()
        ddp(*next(loader)).square().mean().backward()
        theirs.step()

    seconds = torch.zeros(WARM_UP_STEPS + STEPS, 2)
    for turn in seconds:
        for way, step in enumerate([elastic_step, ddp_step]):
            dist.barrier(group)
            start = time.perf_counter()
            step()
            turn[way] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX, group)
    elastic, plain = (statistics.median(it) * 1e3 for it in seconds[WARM_UP_STEPS:].T.tolist())
    if dist.get_rank() == 0:
        print(json.dumps({"elastic_ms": elastic, "ddp_ms": plain}), flush=True)


if __name__ == "__main__":
    main()
