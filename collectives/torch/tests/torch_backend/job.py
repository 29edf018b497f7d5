"""A rank for the tests that need a whole interpreter, from its start to its exit."""

import atexit
import importlib
import json
import os
import signal
import sys
import weakref
from pathlib import Path

import torch
import torch.distributed as dist

scenario, folder, rank = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
if torch.__version__ < (2, 14):
    import rankwise  # noqa: F401

if scenario == "restart":
    # Two groups in each attempt, so that the store holds three sets of stale keys.
    dist.init_process_group("rankwise")
    dist.destroy_process_group()
    dist.init_process_group("rankwise")
    if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    data = torch.ones(1 << 20, 2)[:, 0]
    future = dist.all_reduce(data, group=dist.new_group(), async_op=True).get_future()
    future.then(lambda done: done.value()[0].eq(2).all() and (folder / f"done-{rank}").touch())
    dist.irecv(torch.ones(1), rank)
elif scenario == "hosts":
    dist.init_process_group("rankwise")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([float(rank)])).backward()
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    parts = [torch.zeros(1 << 18) for _ in range(2)]
    dist.all_gather(parts, torch.full_like(parts[0], rank), group=across)
    report = {"rank": rank, "gradient": model.module.weight.grad.item()}
    weight = torch.nn.Parameter(torch.full((1 << 18,), float(rank)))
    optimizer = importlib.import_module("rankwise.optim").SGD([weight], lr=1, momentum=0.5)
    for _ in range(4):
        optimizer.zero_grad()
        (weight * rank).sum().backward()
        optimizer.step()
    state = torch.stack([weight, optimizer.state[weight]["momentum_buffer"]])
    report["optimized"] = state.unique().tolist()
    sys.stdout.write(json.dumps(report | {"across": [it.mean().item() for it in parts]}) + "\n")
else:

    def last_call() -> None:
        dist.all_reduce(total := torch.ones(1))
        print("total", dist.all_reduce(total, async_op=True).get_future().wait()[0].item())
        dist.destroy_process_group()

    class Owner:
        def __del__(self) -> None:
            if scenario == "destructor":
                last_call()

    owner = Owner()
    if scenario == "early handler":
        atexit.register(last_call)
    elif scenario == "finalizer":
        weakref.finalize(owner, last_call)
    dist.init_process_group("rankwise", f"file://{folder}/store", rank=rank, world_size=2)
    dist.barrier()
    if scenario == "late handler":
        atexit.register(last_call)
    elif scenario == "unseen":
        dist.all_reduce(torch.ones(1 + rank), async_op=True)
    elif scenario in ("raise", "status"):
        if rank == 0:
            dist.recv(torch.ones(1), 1, tag=5)
        kept = dist.isend(torch.ones(1 << 20), 0).get_future(), dist.barrier(async_op=True)
        raise ValueError("bad batch") if scenario == "raise" else SystemExit(3)
