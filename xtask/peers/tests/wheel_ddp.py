"""A rank of a DDP job, for the installed wheel."""

import json
from pathlib import Path

import rankwise  # noqa: F401
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("rankwise")
own = torch.tensor([dist.get_rank() + 1.0])
total = own.clone()
dist.all_reduce(total)

model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
for _ in range(3):
    model.zero_grad()
    model(own).sum().backward()

# An exception has to cross from the library's C++ runtime to PyTorch's.
try:
    dist.all_reduce(torch.zeros(dist.get_rank() + 1))
except dist.DistBackendError as error:
    assert "all_reduce" in str(error), error
else:
    raise AssertionError("two lengths were summed")

mapped = Path("/proc/self/maps").read_text().splitlines()
prebuilt = {Path(line).name for line in mapped if "/rankwise/c10d/prebuilt/" in line}
gradient = model.module.weight.grad.item()
print(json.dumps({"sum": total.item(), "gradient": gradient, "prebuilt": sorted(prebuilt)}))
dist.destroy_process_group()
