"""Times whole steps of DDP training with its default options, and prints a JSON line a model.

usage: torchrun --nproc-per-node N ddp_bench.py BACKEND MODEL...
"""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

BATCH = 8
WARM_UP_STEPS = 3
STEPS = 11


def mlp() -> tuple[nn.Module, torch.Tensor]:
    """25.2 million parameters."""
    layers = [layer for _ in range(6) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(BATCH, 2048)


def transformer() -> tuple[nn.Module, torch.Tensor]:
    """7.3 million parameters, on 32 tokens."""
    blocks = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(8192, 256), *blocks, nn.Linear(256, 8192))
    return model, torch.randint(8192, (BATCH, 32))


def step_seconds(module: nn.Module, data: torch.Tensor) -> float:
    """The median step on the slowest rank."""
    model = nn.parallel.DistributedDataParallel(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    steps = []
    for _ in range(WARM_UP_STEPS + STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(data).square().mean().backward()
        optimizer.step()
        steps.append(time.perf_counter() - start)
    seconds = torch.tensor([statistics.median(steps[WARM_UP_STEPS:])])
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def main() -> None:
    backend, *names = sys.argv[1:]
    dist.init_process_group(backend)
    torch.manual_seed(dist.get_rank())
    for name in names:
        seconds = step_seconds(*{"mlp": mlp, "transformer": transformer}[name]())
        if dist.get_rank() == 0:
            print(json.dumps({"model": name, "median_ms": round(seconds * 1e3, 3)}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
