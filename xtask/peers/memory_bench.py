"""Prints the peak memory of training the MLP of `train_bench.py` with AdamW, in MiB a rank.

usage: rankwise run -n N -- python memory_bench.py WAY

It adds up the ranks' proportional set sizes, so a page that several map counts once.
"""

import argparse
import importlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

STEPS = 4
INTERVAL_SECONDS = 0.002


def train(way: str, width: int) -> None:
    model: nn.Module = nn.Sequential(*(nn.Linear(width, width) for _ in range(6)))
    if way == "rankwise-optim":
        optimizer = importlib.import_module("rankwise.optim").AdamW(model)
    else:
        model = DistributedDataParallel(model)
        if way.startswith("zero-"):
            optimizer = ZeroRedundancyOptimizer(
                model.parameters(), torch.optim.AdamW, lr=1e-3, fused=True
            )
        else:
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.randn(32, width)).square().mean().backward()
        optimizer.step()


def mebibytes(pids: list[int]) -> float:
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    sizes = (size for it in texts for size in re.findall(r"Pss_(?:Anon|Shmem): +(\d+) kB", it))
    return sum(map(int, sizes)) / 1024


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("way", choices=["gloo", "rankwise", "zero-gloo", "rankwise-optim"])
    way = parser.parse_args().way

    importlib.import_module("rankwise")
    torch.set_num_threads(1)
    dist.init_process_group("gloo" if way.endswith("gloo") else "rankwise")
    pids = [0] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    # What PyTorch imports at first use is no part of a model's cost.
    train(way, 8)
    dist.barrier()
    before = peak = mebibytes(pids)
    dist.barrier()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train, way, 2048)
        while dist.get_rank() == 0 and wait([training], INTERVAL_SECONDS).not_done:
            peak = max(peak, mebibytes(pids))
        training.result()
    if dist.get_rank() == 0:
        print(json.dumps({"mebibytes": (peak - before) / len(pids)}), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
