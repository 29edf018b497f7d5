"""Times rankwise beside PyTorch's own NCCL backend, and prints a JSON line for each measure.

usage: rankwise run -n N -- python nccl_bench.py [--device cpu --peer gloo] [--small]

Both backends live in one job and take turns, so that a change of the GPU's clock affects both. A
time is rank 0's median round. It fails if the losses differ or a ratio is over its limit.

Ranks that share a card pose as different hosts, since NCCL would refuse them. They then talk over
sockets and take turns on the card, so their ratios are printed but not held to the limits.
"""

import argparse
import importlib
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

ROUNDS = 9
CALLS = 100
STEPS = 5
CALL_LIMIT = 1.5
STEP_LIMIT = 1.02
# GPU cycles: about 0.2 s.
BACKLOG = 400_000_000
# The share of that time for which calls may keep the host.
BACKLOG_LIMIT = 0.1
LOSS_TOLERANCE = 1e-3


def drain(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def race(tasks: list[Callable[[], object]], repeats: int, device: torch.device) -> list[float]:
    """Each task's seconds. The first round only warms up, and the order changes every round."""
    seconds: list[list[float]] = [[] for _ in tasks]
    for turn in range(1 + ROUNDS):
        for index in sorted(range(len(tasks)), reverse=turn % 2 == 1):
            tasks[index]()
            drain(device)
            start = time.perf_counter()
            for _ in range(repeats):
                tasks[index]()
            drain(device)
            seconds[index].append((time.perf_counter() - start) / repeats)
    return [statistics.median(rounds[1:]) for rounds in seconds]


def share_of_backlog(call: Callable[[], object], device: torch.device) -> float:
    """How much of the wait for a busy stream the host spends inside calls that queue behind it."""
    drain(device)
    start = time.perf_counter()
    vars(torch.cuda)["_sleep"](BACKLOG)
    for _ in range(8):
        call()
    returned = time.perf_counter()
    drain(device)
    return (returned - start) / (time.perf_counter() - start)


class Trainer:
    """A transformer that learns to shift its input by one place. Equal on every backend."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, small: bool) -> None:
        depth, width, rows, length = (1, 32, 2, 8) if small else (8, 512, 16, 128)
        torch.manual_seed(1)
        layer = partial(nn.TransformerEncoderLayer, width, 8, 4 * width, 0.0, batch_first=True)
        layers = nn.Sequential(*(layer() for _ in range(depth))).to(device)
        self.model = nn.parallel.DistributedDataParallel(layers, process_group=group)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        torch.manual_seed(2 + dist.get_rank())
        tokens = torch.randn(rows, length + 1, width)
        self.inputs, self.targets = tokens[:, 1:].to(device), tokens[:, :-1].to(device)
        self.loss = torch.tensor(math.nan)

    def step(self) -> None:
        self.optimizer.zero_grad()
        loss = (self.model(self.inputs) - self.targets).square().mean()
        torch.autograd.backward(loss)
        self.optimizer.step()
        self.loss = loss.detach()


def take_device(kind: str) -> tuple[torch.device, bool]:
    """This rank's device, and whether it is a card that no other rank uses."""
    if kind == "cpu":
        return torch.device("cpu"), False
    rank, cards = int(os.environ["RANK"]), torch.cuda.device_count()
    if cards == 0:
        sys.exit("nccl_bench.py: this PyTorch sees no GPU")
    is_alone = int(os.environ["WORLD_SIZE"]) <= cards
    if not is_alone:
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    torch.cuda.set_device(rank % cards)
    return torch.device("cuda", rank % cards), is_alone


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--peer", default="nccl")
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the script")
    args = parser.parse_args()
    for name in "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME":
        os.environ[name] = "lo"
    device, is_judged = take_device(args.device)
    importlib.import_module("rankwise")
    limit = timedelta(minutes=2)
    dist.init_process_group("rankwise", timeout=limit)
    theirs = dist.new_group(backend=args.peer, timeout=limit)
    assert isinstance(theirs, dist.ProcessGroup)
    groups = [None, theirs]
    missed = []

    def report(measure: str, figures: list[float], holds: bool | None, **more: float) -> None:
        row = {"measure": measure, "ranks": dist.get_world_size(), "peer": args.peer}
        numbers = {"ours": figures[0], "theirs": figures[1]} | more
        if dist.get_rank() == 0:
            shown = {name: float(f"{number:.6g}") for name, number in numbers.items()}
            print(json.dumps(row | shown | {"holds": holds}), flush=True)
            missed.extend([measure] if holds is False else [])

    def compare(measure: str, times: list[float], most: float) -> None:
        ratio = times[0] / times[1]
        report(measure, times, ratio <= most if is_judged else None, ratio=ratio, limit=most)

    data = torch.zeros(2, device=device)
    calls: list[Callable[[], object]] = [partial(dist.all_reduce, data, group=it) for it in groups]
    compare("all_reduce of 8 B, us", [it * 1e6 for it in race(calls, CALLS, device)], CALL_LIMIT)
    if device.type == "cuda":
        shares = [share_of_backlog(call, device) for call in calls]
        report("host's share of a backlog", shares, shares[0] <= BACKLOG_LIMIT, limit=BACKLOG_LIMIT)

    trainers = [Trainer(group, device, args.small) for group in groups]
    seconds = race([trainer.step for trainer in trainers], STEPS, device)
    compare("DDP step, ms", [it * 1e3 for it in seconds], STEP_LIMIT)
    losses = [trainer.loss.item() for trainer in trainers]
    report("last loss", losses, math.isclose(losses[0], losses[1], rel_tol=LOSS_TOLERANCE))

    dist.destroy_process_group()
    if missed:
        sys.exit(f"nccl_bench.py: missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
