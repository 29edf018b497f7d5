"""One of two ranks that use the PyTorch backend as the manual of 0.1.0 describes it."""

import json
import sys

import rankwise
import torch
import torch.distributed as dist

dist.init_process_group("rankwise")
rank, bucket = dist.get_rank(), 4096

gradients = rankwise.empty(25_000_000, dtype=torch.float32)  # a collective; also takes group=
gradients[:bucket] += rank + 1
dist.all_reduce(gradients[:bucket])

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
model(torch.tensor([float(rank)])).backward()

mean = torch.tensor([float(rank)])
dist.all_reduce(mean, dist.ReduceOp.AVG, async_op=True).get_future().wait()
objects = [None, None]
dist.all_gather_object(objects, f"rank {rank}")
dist.group.WORLD.monitored_barrier(dist.default_pg_timeout)

# "After a failure, destroy the group and make another."
group, error = dist.new_group(), None
try:
    dist.all_reduce(torch.zeros(4, dtype=[torch.float32, torch.int32][rank]), group=group)
except dist.DistBackendError as failure:
    error = str(failure).partition("; rank 1 called")[0]
dist.destroy_process_group(group)
dist.barrier(dist.new_group())
dist.destroy_process_group()

report = {
    "shared": gradients[bucket - 1 : bucket + 1].tolist(),
    "gradient": model.module.weight.grad.item(),
    "mean": mean.item(),
    "objects": objects,
    "error": error,
}
sys.stdout.write(json.dumps(report) + "\n")
