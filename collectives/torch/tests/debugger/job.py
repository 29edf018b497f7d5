"""A script that knows nothing of the debugger. It prints each step's loss, bit for bit.

It takes another branch in every third step, and evaluates after step 4. In step 8 rank 1 makes a
NaN. Given a folder, rank 1 ends by calling the model alone, and then hangs.
"""

import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Root(nn.Module):
    def forward(self, x, shift):
        shifted = x.abs() + shift
        return shifted.sqrt()  # @root


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
        self.side, self.root, self.head = nn.Linear(8, 8), Root(), nn.Linear(8, 1)
        self.decode = nn.Sigmoid()

    def forward(self, x, step, shift=1.0):
        x = self.body(x)
        if step % 3 == 0:
            x = x + self.side(x)
        y = self.head(self.root(x, shift))  # @head
        return y if self.training else self.decode(y)


def answer(question):
    """Shows that another thread can have the GIL."""
    while not question.exists():
        time.sleep(0.05)
    question.unlink()


dist.init_process_group("rankwise")
rank, steps = dist.get_rank(), int(sys.argv[1])
torch.manual_seed(rank)
model = DistributedDataParallel(Net(), find_unused_parameters=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, steps + 1):
    loss = model(torch.randn(5, 4), step, -9.0 if (rank, step) == (1, 8) else 1.0).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    os.write(1, f"rank {rank} step {step} loss {loss.item().hex()}\n".encode())
    if step == 4:
        with torch.no_grad():
            model.module.eval()(torch.randn(3, 4), step)
        model.train()
if sys.argv[2:]:
    threading.Thread(target=answer, args=[Path(sys.argv[2], str(rank))], daemon=True).start()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    if rank == 1:
        model.module(torch.randn(3, 4), 1)
    dist.all_reduce(torch.ones(1))  # @pause
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1000))
    if rank == 1:
        time.sleep(1000)
    dist.all_reduce(torch.ones(1))  # @hang
dist.destroy_process_group()
