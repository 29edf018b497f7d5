"""One of four ranks, of which one kills itself within a step. Each survivor prints a JSON line.

usage: elastic_recovery.py VICTIM NOTE rankwise
       elastic_recovery.py VICTIM NOTE torchft LIGHTHOUSE [HEARTBEAT_MS GLOO_TIMEOUT_MS]
The victim leaves the time of its death in the file NOTE.
"""

import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

RANKS = 4
BATCH = 8
STEPS_BEFORE = 30
HOST = "127.0.0.1"
DEFAULT_TUNING = ("100", "60000")

# Called between a forward and a backward pass, with the steps so far and the number of ranks.
Strike = Callable[[int, int], None]


def with_rankwise(model: nn.Module, strike: Strike) -> Iterator[int]:
    """Gives the number of each step once it is finished."""
    import rankwise

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    dataset = torch.utils.data.TensorDataset(torch.randn(1024, 64))
    job = rankwise.Elastic(dataset, RANKS * BATCH, [model, optimizer])
    while True:
        optimizer.zero_grad()
        for (batch,) in job.batches():
            loss = model(batch).square().mean()
            strike(job.step, dist.get_world_size())
            loss.backward()
        optimizer.step()
        yield job.step


def with_torchft(model: nn.Module, strike: Strike, lighthouse: str, *tuning: str) -> Iterator[int]:
    import torchft  # type: ignore[import-not-found]
    from torchft.checkpointing.pg_transport import PGTransport  # type: ignore[import-not-found]

    heartbeat, timeout = (timedelta(milliseconds=int(it)) for it in tuning or DEFAULT_TUNING)
    store = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(timeout)
    manager = torchft.Manager(
        group,
        model.load_state_dict,
        model.state_dict,
        min_replica_size=RANKS - 1,
        rank=0,
        world_size=1,
        store_addr=HOST,
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica_{os.environ['RANK']}",
        hostname=HOST,
        heartbeat_interval=heartbeat,
        checkpoint_transport=PGTransport(group, timedelta(seconds=60), torch.device("cpu")),
    )
    optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=1e-3))
    while True:
        step = manager.current_step()
        optimizer.zero_grad()
        loss = model(torch.randn(BATCH, 64)).square().mean()
        strike(step, manager.num_participants())
        loss.backward()
        for work in [manager.allreduce(it.grad) for it in model.parameters()]:
            work.wait()
        optimizer.step()
        if manager.current_step() > step:
            yield manager.current_step()


def main() -> None:
    victim, path, library, *rest = sys.argv[1:]
    note, full_steps = Path(path), set()

    def strike(step: int, ranks: int) -> None:
        if ranks == RANKS:
            full_steps.add(step)
        if len(full_steps) > STEPS_BEFORE and os.environ["RANK"] == victim:
            note.with_suffix(".new").write_text(json.dumps([step, time.monotonic()]))
            note.with_suffix(".new").rename(note)
            os.kill(os.getpid(), signal.SIGKILL)

    model = nn.Linear(64, 64)
    is_ours, ends = library == "rankwise", []
    steps = with_rankwise(model, strike) if is_ours else with_torchft(model, strike, *rest)
    for step in steps:
        now = time.monotonic()
        if note.exists() and step > (death := json.loads(note.read_text()))[0]:
            break
        ends.append(now)
    usual = statistics.median(b - a for a, b in pairwise(ends[-STEPS_BEFORE:]))
    # Neither printing nor ending may hold up a slower survivor.
    time.sleep(1)
    print(json.dumps({"recovery_ms": (now - death[1]) * 1e3, "step_ms": usual * 1e3}), flush=True)
    if not is_ours:
        os._exit(0)


if __name__ == "__main__":
    main()
