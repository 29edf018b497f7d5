"""Says how to start a job under a launcher whose variables PyTorch doesn't read.

`init_process_group` fails there while it looks for its store, before any backend is asked.
"""

import functools

import torch.distributed as dist

from . import gloo


def explain() -> None:
    init = dist.init_process_group

    @functools.wraps(init)
    def explaining(backend: str | None = None, *args: object, **named: object) -> None:
        try:
            init(backend, *args, **named)  # type: ignore[arg-type]
        except ValueError as error:
            name = str(backend or gloo.NAME).lower()
            is_for_us = "rankwise" in name or (gloo.is_replaced and gloo.NAME in name)
            if not (is_for_us and "env:// rendezvous" in str(error)):
                raise
            raise ValueError(
                f"{error}. PyTorch does not read the variables of mpirun or srun. Have them start "
                "`rankwise run -n RANKS_PER_NODE -- python SCRIPT` once on each node, as "
                "docs/clusters.md shows"
            ) from None

    for module in (dist, dist.distributed_c10d):
        vars(module)[init.__name__] = explaining
