"""A rank of a job with a large state, which ends once a newcomer has entered. It prints JSON lines.

usage: elastic_join.py BYTES
"""

import json
import os
import sys
import time

import rankwise
import torch
import torch.distributed as dist
from torch import nn

# Stands in for an accelerator's work, since all hosts share this machine's cores.
BATCH_SECONDS = 0.1
WARM_UP_STEPS = 20


def main() -> None:
    is_newcomer = "RANKWISE_JOIN" in os.environ
    # As in LoRA, a small part is trained. The newcomer has none of the rest.
    model = nn.Linear(256, 256)
    blocks = [torch.empty(int(sys.argv[1]) // 4 // 100).uniform_() for _ in range(100)]
    frozen = nn.ParameterList(blocks).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    dataset = torch.utils.data.TensorDataset(torch.ones(1024, 256))
    if not is_newcomer:
        dist.init_process_group("rankwise")

    began = time.monotonic()
    job = rankwise.Elastic(dataset, 24, [frozen, model, optimizer])
    loaded, founders = time.monotonic(), 0 if is_newcomer else dist.get_world_size()
    ends, entered = [], None
    while entered is None:
        optimizer.zero_grad()
        for (batch,) in job.batches():
            if dist.get_world_size() > founders:
                entered = time.monotonic()
            time.sleep(BATCH_SECONDS)
            model(batch).square().mean().backward()
        optimizer.step()
        ends.append(time.monotonic())
        if job.step == WARM_UP_STEPS and not is_newcomer:
            print(json.dumps({"port": job.address.rpartition(":")[2]}), flush=True)
    total = sum(it.sum().item() for it in [*frozen, *model.parameters()])
    times = {"began": began, "loaded": loaded, "entered": entered, "ends": ends}
    print(json.dumps(times | {"total": total}), flush=True)


if __name__ == "__main__":
    main()
