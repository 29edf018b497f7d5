"""A whole interpreter whose peer dies after its stream has been let past an operation."""

import os
import sys
import time
from pathlib import Path

import pytest
import rankwise  # noqa: F401
import torch
import torch.distributed as dist
from gpus import take_gpu
from harness import join
from waiting import await_peer, signal_peers, until

ending, rank = sys.argv[1], int(os.fork() == 0)
take_gpu(rank, sys.argv[2])
join(rank, 2, Path.cwd())
alone = dist.new_group([0])
dist.all_reduce(data := torch.ones(4, device="cuda"))
if rank == 1:
    await_peer("waited")
    # By then the other rank's Python has gone.
    time.sleep(4 if ending == "early exit" else 0)
    os._exit(1)
for _ in range(3):
    dist.all_reduce(data, async_op=True).wait()
signal_peers("waited")
if ending != "early exit":
    torch.cuda.synchronize()
    until(lambda: "bad data" in Path("stderr").read_text())
calls = {
    "call": [lambda: dist.all_reduce(data, async_op=True).wait(), lambda: dist.all_reduce(data)],
    "cpu call": [lambda: dist.all_reduce(torch.ones(1), group=alone)],
    "destroy": [dist.destroy_process_group],
}
for call in calls.get(ending, []):
    with pytest.raises(dist.DistBackendError, match="rank 1 died"):
        call()
