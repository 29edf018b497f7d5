"""Trains a small model with DDP. One of rank 1's batches is in the wrong unit.

RANKWISE_DEBUGGER=127.0.0.1:50051 rankwise run -n 2 -- python outlier.py
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class Head(nn.Module):
    """Predicts a mean and a variance, and gives the target's negative log-likelihood."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean, self.spread = nn.Linear(width, 1), nn.Linear(width, 1)

    def forward(self, features: Tensor, target: Tensor) -> Tensor:
        spread: Tensor = self.spread(features)
        precision = torch.exp(spread)
        error: Tensor = target - self.mean(features)
        return (error * error * precision - spread).mean()


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
        self.head = Head(32)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        loss: Tensor = self.head(self.body(x), y)
        return loss


dist.init_process_group("rankwise")
rank = dist.get_rank()
torch.manual_seed(rank)
model = DistributedDataParallel(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
for step in range(1, 11):
    x = torch.randn(16, 8) * (1e5 if (rank, step) == (1, 7) else 1)
    loss = model(x, x[:, :1] - x[:, 1:2])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
dist.destroy_process_group()
