"""An ordinary PyTorch job, which knows nothing of the launcher that starts it."""

import json
import os

import torch
import torch.distributed as dist


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    total = torch.tensor([rank + 1.0])
    dist.all_reduce(total)

    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1, bias=False))
    model(torch.full((1, 8), float(rank))).sum().backward()
    mean_rank = (dist.get_world_size() - 1) / 2
    torch.testing.assert_close(model.module.weight.grad, torch.full((1, 8), mean_rank))

    report = {"rank": rank, "local_rank": int(os.environ["LOCAL_RANK"]), "sum": total.item()}
    print(json.dumps(report), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
