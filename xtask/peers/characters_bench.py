"""Times a training step of the character model in eager PyTorch, and prints a JSON line.

usage: python characters_bench.py CLASSES BATCH STEPS
The model and the optimiser are those of runtime/examples/characters.
"""

import json
import statistics
import sys
import time

import torch
from torch import nn

CONTEXT = 8
EMBEDDING = 16
HIDDEN = 128


def median_step_seconds(classes: int, batch: int, steps: int, fused: bool) -> float:
    """Times what the example times: forward, backward, update, and reading the loss."""
    model = nn.Sequential(
        nn.Embedding(classes, EMBEDDING),
        nn.Flatten(),
        nn.Linear(CONTEXT * EMBEDDING, HIDDEN),
        nn.Tanh(),
        nn.Linear(HIDDEN, HIDDEN),
        nn.Tanh(),
        nn.Linear(HIDDEN, classes),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=fused)
    times = []
    for _ in range(steps):
        contexts = torch.randint(classes, (batch, CONTEXT))
        following = torch.randint(classes, (batch,))
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(contexts), following)
        loss.backward()
        optimizer.step()
        loss.item()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    classes, batch, steps = map(int, sys.argv[1:])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    best = min(median_step_seconds(classes, batch, steps, fused) for fused in (False, True))
    print(json.dumps({"median_us": best * 1e6}))


if __name__ == "__main__":
    main()
