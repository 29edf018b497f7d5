"""A script that knows nothing of it has its slow rank named."""

import os
import re
import time
from pathlib import Path

import torch
import torch.distributed as dist
from harness import ranks
from torch.nn.parallel import DistributedDataParallel

WARNING = r"rank 1 (is|was) slow: it kept the others waiting for \d+% of the last (\d+) steps"


@ranks(2)
def test_a_slow_loader_is_named_once_and_at_the_end(rank):
    log = Path(f"stderr-{rank}")
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizers = [torch.optim.SGD([it], lr=0.1) for it in model.parameters()]
    steps, seconds, is_done = 0, 0.0, torch.zeros(1)
    while not is_done:
        # However long a busy machine takes over the rest of a step, this is most of it.
        time.sleep(rank * (0.01 + 3 * seconds))
        start = time.monotonic()
        model(torch.ones(2, 4)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        steps += 1
        is_done.fill_(" slow: " in log.read_text())
        dist.all_reduce(is_done)
        seconds = time.monotonic() - start
    pid = torch.tensor([os.getpid()])
    dist.broadcast(pid, 1)
    del model
    dist.destroy_process_group()
    warnings = re.findall(rf"{WARNING} \[rank 1 is pid {int(pid)} on ", log.read_text())
    assert [verb for verb, _ in warnings] == (["is", "was"] if rank == 0 else [])
    assert all(int(count) <= steps for _, count in warnings)
