"""A rank for the tests that need a whole interpreter, from its start to its exit."""

import json
import os
import signal
import sys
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
    sys.stdout.write(json.dumps(report | {"across": [it.mean().item() for it in parts]}) + "\n")
else:
    dist.init_process_group("rankwise", f"file://{folder}/store", rank=rank, world_size=2)
    dist.barrier()
    if rank == 1:
        dist.isend(torch.ones(1 << 20), 0).get_future()
        raise ValueError("bad batch")
    dist.barrier()
