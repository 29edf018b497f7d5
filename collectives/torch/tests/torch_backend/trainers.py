"""Models and loops for the tests of `rankwise.optim`."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from rankwise import optim
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Network(nn.Module):
    """It has tied, frozen, unused and empty parameters, and one that only some calls use.

    Two weights are large enough to be deferred.
    """

    def __init__(self, seed, width=1400):
        super().__init__()
        torch.manual_seed(seed)
        self.convolution = nn.Conv2d(2, 3, 2)
        self.first, self.again = nn.Linear(12, 12), nn.Linear(12, 12)
        self.again.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.wide, self.rare, self.unused = (
            nn.Linear(12, width),
            nn.Linear(12, 1400),
            nn.Linear(1, 1),
        )
        self.gain, self.empty = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.zeros(0))

    def forward(self, inputs, takes_rare=False):
        x = self.convolution(inputs.to(self.gain.dtype)).flatten(1)
        x = self.again(self.first(x).tanh())
        x = x + self.rare(x).mean() if takes_rare else x
        return (self.wide(x) * self.gain).square().mean() + self.empty.sum()


class Trainer:
    """Ours, or with `is_ours=False` what it must equal. Ranks begin with different weights."""

    def __init__(self, is_ours, kind="AdamW", model=None, groups=None, **settings):
        self.model = self.wrapped = model or Network(dist.get_rank()).double()
        if not is_ours:
            self.wrapped = DistributedDataParallel(self.model, find_unused_parameters=True)
        parameters = groups(self.model) if groups else self.model.parameters()
        self.make = getattr(optim if is_ours else torch.optim, kind)
        self.optimizer = self.make(parameters, **{"lr": 0.01} | settings)
        self.no_sync = (self.optimizer if is_ours else self.wrapped).no_sync
        self.passes = 0

    def loss(self):
        self.passes += 1
        generator = torch.Generator().manual_seed(100 * self.passes + dist.get_rank())
        takes_rare = self.passes % 4 == 2 and dist.get_rank() == 1
        return self.wrapped(torch.randn(4, 2, 3, 3, generator=generator), takes_rare)

    def train(self, steps=4, before_step=lambda trainer: None, set_to_none=True):
        for _ in range(steps):
            self.optimizer.zero_grad(set_to_none)
            self.loss().backward()
            before_step(self)
            self.optimizer.step()
        return self

    def result(self):
        gradients = [it.grad for it in self.model.parameters()]
        return self.model.state_dict(), self.optimizer.state_dict()["state"], gradients


def close(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def as_under_ddp(script, tolerance=1e-9):
    """`script(is_ours)` returns a `Trainer`, or what to compare."""
    results = [script(is_ours) for is_ours in (True, False)]
    close(*(it.result() if isinstance(it, Trainer) else it for it in results), tolerance)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def is_in_shared_memory(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(it, 16) for it in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "memfd" in line


def simple(kind=optim.SGD, **settings):
    """A parameter whose gradient is large enough to be deferred, and its optimiser."""
    weight = nn.Parameter(torch.zeros(1 << 16))
    return weight, kind([weight], 1.0, **settings)


def backward(*weights):
    """On two ranks the mean is 1.5."""
    sum((it * (dist.get_rank() + 1)).sum() for it in weights).backward()
