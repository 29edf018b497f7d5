"""Models, loops and checks for the tests of `RANKWISE_WATCH`.

A comment such as `# @log` marks the line that a finding must name.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import rankwise
import rankwise.optim
import torch
from harness import fork
from rankwise import _watch
from torch import nn
from torch.utils.checkpoint import checkpoint

NAN, INF = float("nan"), float("inf")
HAS_LINES = sys.version_info >= (3, 12)
# PyTorch 2.16 has no TorchScript.
HAS_SCRIPT = hasattr(torch.jit, "script")
needs_lines = pytest.mark.skipif(not HAS_LINES, reason="Python shows lines from 3.12 on")


def watch(text="nan"):
    """Does in a forked rank what `import torch` does."""
    os.environ["RANKWISE_WATCH"] = text
    _watch.install()


def alone(body, text="nan"):
    """Calls `body` in a watched process that has no group."""

    def main(rank, folder):
        os.chdir(folder)
        watch(text)
        return body()

    return fork(1, main)[0]


def line(mark):
    names = "watching.py", "test_watch.py", "test_watch_ranks.py"
    (site,) = (
        f"{file}:{number}"
        for file in map(Path(__file__).with_name, names)
        for number, it in enumerate(file.read_text().splitlines(), 1)
        if it.endswith(f"# @{mark}")
    )
    return site


@contextlib.contextmanager
def finds(words="", at=None, **fields):
    with pytest.raises(rankwise.WatchError) as caught:
        yield caught
    error = caught.value
    assert {name: getattr(error, name) for name in fields} == fields, error
    assert words in str(error), error
    assert at is None or error.location == line(at), error


@contextlib.contextmanager
def all_find(rank, culprit, words, **fields):
    """A rank that has found nothing itself gets the same words from its collective."""
    if rank == culprit:
        with finds(words, rank=culprit, **fields) as caught:
            yield caught
    else:
        with pytest.raises(RuntimeError) as caught:
            yield caught
        assert f"rank {culprit}, step {fields['step']}: " in str(caught.value), caught.value
        assert words in str(caught.value), caught.value


def dumped(error):
    folder = Path(error.folder)
    report = json.loads((folder / "report.json").read_text())
    assert (report["version"], report["node"], report["phase"]) == (1, error.node, error.phase)
    return {it["name"]: torch.from_numpy(np.load(folder / it["file"])) for it in report["tensors"]}


class Block(nn.Module):
    """It is sound until it is given a `fault`."""

    def __init__(self):
        super().__init__()
        self.fc, self.act, self.out = nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8)
        self.fault = None

    def forward(self, x):
        h = self.act(self.fc(x))
        if self.fault == "log":
            h = torch.log(  # @log
                h - 1,
            )
        elif self.fault == "exp":
            h = (h + 100).exp()  # @exp
        elif self.fault == "sqrt":
            h = (h * 0).sqrt()  # @sqrt
        elif self.fault == "in place":
            h = h.clone()
            h[0] = NAN  # @in-place
        h = h * 0.5
        return x + self.out(h)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Linear(4, 8), nn.ModuleList([Block(), Block()])
        self.head, self.reentrant = nn.Linear(8, 2), None

    def forward(self, x):
        x = self.embed(x)  # @embed
        for block in self.blocks:
            is_plain = self.reentrant is None
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)  # @head


def batch(step, rank=0):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(100 * step + rank))


def train(model, optimizer=None, steps=4, plant=None, rank=0):
    """`plant(batch)` comes before step 3."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        x = batch(step, rank)
        if step == 3 and plant is not None:
            plant(x)
        optimizer.zero_grad()
        loss = model(x).square().mean()  # @model
        loss.backward()
        optimizer.step()  # @step


def fault(net, name, is_here=True):
    return lambda _: setattr(net.blocks[1], "fault", name if is_here else None)


def weights(model):
    return [it.detach().clone() for it in model.parameters()]
