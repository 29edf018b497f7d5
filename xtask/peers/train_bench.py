"""Times whole steps with one thread a rank, and prints a JSON line a model, in milliseconds.

usage: rankwise run -n N -- python train_bench.py [MODEL...] [--ways WAY,...] [--steps N]

The ways take turns within the one job, step by step. A figure is the median step, each the slowest
rank's. `wrappers.py` has the ways. The model `token` is tensor-parallel decoding.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import wrappers
from torch import nn
from wrappers import Groups

Step = Callable[[], None]

MODELS = ["mlp", "transformer", "token"]
WARM_UP_STEPS = 3


def report(model: str, ways: dict[str, Step], steps: int) -> None:
    seconds = torch.zeros(len(ways), WARM_UP_STEPS + steps)
    for turn in range(WARM_UP_STEPS + steps):
        for way, step in enumerate(ways.values()):
            dist.barrier()
            start = time.perf_counter()
            step()
            seconds[way, turn] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    rows = zip(ways, seconds[:, WARM_UP_STEPS:].tolist(), strict=True)
    medians = {way: round(statistics.median(row) * 1e3, 2) for way, row in rows}
    if dist.get_rank() == 0:
        print(json.dumps({"model": model, "ranks": dist.get_world_size()} | medians), flush=True)


def build(name: str) -> tuple[nn.Sequential, torch.Tensor]:
    """The model, of 25.2 or 12.6 million parameters, and a rank's batch."""
    if name == "mlp":
        return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(6))), torch.randn(32, 2048)
    layers = (nn.TransformerEncoderLayer(512, 8, 2048, 0.0, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers), torch.randn(2, 64, 512)


def trainer(name: str, way: str, groups: Groups) -> Step:
    layers, batch = build(name)
    model, optimizer = wrappers.wrap(layers, layers, way, groups)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def decoders(ways: list[str], groups: Groups) -> dict[str, Step]:
    """24 layers of 1024 by 4096 and back, of which each rank has its share."""
    width = 4096 // dist.get_world_size()
    layers = [(torch.randn(width, 1024) / 32, torch.randn(1024, width) / 64) for _ in range(24)]

    def decoder(group: dist.ProcessGroup | None) -> Step:
        def step() -> None:
            x = torch.ones(1, 1024)
            for up, down in layers:
                x = nn.functional.linear(nn.functional.linear(x, up).relu(), down)
                if group is not None:
                    dist.all_reduce(x, group=group)

        return step

    return {way: decoder(groups.get(way)) for way in ways if way == "alone" or way in groups}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {MODELS}, or all")
    parser.add_argument("--ways", type=lambda text: text.split(","), default=wrappers.EXACT)
    parser.add_argument("--steps", type=int, default=15)
    args = parser.parse_args()
    if unknown := {*args.models} - {*MODELS} | {*args.ways} - {*wrappers.WAYS}:
        parser.error(f"no model or way is named {min(unknown)}")

    groups = wrappers.join()
    for name in args.models or MODELS:
        if name == "token":
            report(name, decoders(args.ways, groups), 3 * args.steps)
        else:
            report(name, {way: trainer(name, way, groups) for way in args.ways}, args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
