"""Times one collective on NumPy arrays of f32 and prints a JSON line a size.

usage: LAUNCHER python arrays_bench.py rankwise|mpi4py OP BYTES...
Method: docs/performance.md.
"""

import importlib
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

BATCHES = 7
BATCH_SECONDS = 0.03

Call = Callable[[], object]


def prepare(library: Any, world: Any, op: str, size: int) -> Call:  # noqa: ANN401 (either library's)
    """Returns one call of `op`, whose largest buffer has `size` bytes."""
    count, rank = size // 4, world.rank
    if op not in ("allreduce", "broadcast", "pingpong"):
        count -= count % world.size
    full, other, part = (np.ones(it, "f4") for it in (count, count, count // world.size))
    roots, text = itertools.cycle(range(world.size)), {"text": "x" * (size // world.size)}
    is_ours = library.__name__ == "rankwise"
    send, recv = (world.send, world.recv) if is_ours else (world.Send, world.Recv)
    in_place = None if is_ours else library.IN_PLACE

    def pingpong() -> None:
        if rank == 0:
            send(full, 1)
        if rank < 2:
            recv(full, 1 - rank)
        if rank == 1:
            send(full, 0)

    calls: dict[str, tuple[Call, Call]] = {
        "allreduce": (lambda: world.all_reduce(full), lambda: world.Allreduce(in_place, full)),
        "broadcast": (
            lambda: world.broadcast(full, next(roots)),
            lambda: world.Bcast(full, next(roots)),
        ),
        "allgather": (lambda: world.all_gather(part, full), lambda: world.Allgather(part, full)),
        "reduce_scatter": (
            lambda: world.reduce_scatter(full, part),
            lambda: world.Reduce_scatter_block(full, part),
        ),
        "alltoall": (lambda: world.all_to_all(other, full), lambda: world.Alltoall(other, full)),
        "pingpong": (pingpong, pingpong),
        "allgather_object": (lambda: world.all_gather_object(text), lambda: world.allgather(text)),
    }
    return calls[op][not is_ours]


def main() -> None:
    name, op, *sizes = sys.argv[1:]
    library = importlib.import_module(name if name == "rankwise" else "mpi4py.MPI")
    world = library.ProcessGroup.from_env() if name == "rankwise" else library.COMM_WORLD
    gather = world.all_gather_object if name == "rankwise" else world.allgather

    def batch(call: Call, calls: int) -> float:
        """Seconds a call on the slowest rank."""
        world.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return float(max(gather((time.perf_counter() - start) / calls)))

    for size in map(int, sizes):
        call = prepare(library, world, op, size)
        batch(call, 4)
        calls = 2 + int(BATCH_SECONDS / batch(call, 4))
        median = statistics.median(batch(call, calls) for _ in range(BATCHES))
        if world.rank == 0:
            row = {"peer": name, "op": op, "ranks": world.size, "bytes": size}
            print(json.dumps(row | {"median_us": round(median * 1e6, 3)}), flush=True)


if __name__ == "__main__":
    main()
