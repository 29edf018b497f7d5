"""Trains the small language model with `rankwise.Elastic`, and reports where the time went.

usage: python elastic_diloco.py SEED STEPS OPTIONS

OPTIONS are further arguments of `Elastic`, in JSON.
"""

import json
import sys
import time

import language_model as lm
import rankwise
import torch
import torch.distributed as dist
from torch.utils.data import Dataset


class Windows(Dataset[torch.Tensor]):
    def __init__(self) -> None:
        self._windows = lm.passages()[0].unfold(1, lm.CONTEXT + 1, 1)

    def __len__(self) -> int:
        return self._windows.shape[0] * self._windows.shape[1]

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._windows[divmod(index, self._windows.shape[1])]


def main() -> None:
    seed, steps, options = int(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3])
    torch.set_num_threads(1)
    dist.init_process_group("rankwise")
    model = lm.Model(seed)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch_size, computing = lm.BATCH * dist.get_world_size(), 0.0
    with rankwise.Elastic(Windows(), batch_size, [model, optimizer], seed=seed, **options) as job:
        start = time.perf_counter()
        while job.step < steps:
            rate = lm.learning_rate(job.step, steps)
            optimizer.zero_grad()
            for rows in job.batches():
                since = time.perf_counter()
                model(rows).backward()
                computing += time.perf_counter() - since
            since = time.perf_counter()
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            computing += time.perf_counter() - since
    elapsed = time.perf_counter() - start
    report = {"share": computing / elapsed, "step_ms": elapsed / steps * 1e3}
    print(json.dumps(report | {"loss": lm.held_out_loss(model)}))


if __name__ == "__main__":
    main()
