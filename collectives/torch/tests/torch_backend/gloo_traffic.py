"""A rank that asks for Gloo, and reports which network an all-reduce took."""

import json
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1_000_000))
dist.barrier()
rows = [line.split() for line in Path("/proc/net/dev").read_text().splitlines()]
sent = {row[0][:-1]: round(int(row[9]) / 1e6) for row in rows if row[0].startswith("eth")}
backend = dist.group.WORLD._get_backend(torch.device("cpu"))
is_rankwise = type(backend) is torch._C._distributed_c10d.Backend
print(json.dumps({"is_rankwise": is_rankwise, "megabytes_sent": sent}))
dist.destroy_process_group()
