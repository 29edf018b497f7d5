"""Times a DDP step under each watch, and prints a JSON line a model.

usage: python watch_bench.py [--steps N] MODEL...

A variable holds for a whole process, so each watch has a job of two ranks. The jobs take turns step
by step, while the others sleep. `plain` is the median step in milliseconds with no watch. Every
other figure is a job's time over that job's: the mean of the middle half of the turns' ratios.
`again` has no watch either, and shows the noise.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

RANKS = 2
WARM_UP_STEPS = 8
# A watch may work only in some steps, so a turn has several.
TURN_STEPS = 4
WATCHES = {"plain": "", "again": "", "nan": "nan", "drift": "drift", "threshold": "max>1e9"}

Job = list[subprocess.Popen[str]]


def serve(model: str, store: str, rank: int) -> None:
    """Makes as many steps as each line of the input says, and answers with their seconds."""
    importlib.import_module("rankwise")
    import torch.distributed as dist
    from train_bench import trainer

    dist.init_process_group("rankwise", f"file://{store}", rank=rank, world_size=RANKS)
    assert dist.group.WORLD is not None
    step = trainer(model, "rankwise", {"rankwise": dist.group.WORLD})
    for line in sys.stdin:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(int(line)):
            step()
        print(time.perf_counter() - start, flush=True)
    dist.destroy_process_group()


def start(model: str, store: str, watch: str) -> Job:
    variables = os.environ | {"RANKWISE_WATCH": watch, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, model, "--store", store, "--rank"]
    pipe = subprocess.PIPE
    return [
        subprocess.Popen([*command, str(rank)], stdin=pipe, stdout=pipe, env=variables, text=True)
        for rank in range(RANKS)
    ]


def turn(job: Job, steps: int) -> float:
    for rank in job:
        print(steps, file=rank.stdin, flush=True)
    return max(float(rank.stdout.readline()) for rank in job if rank.stdout) / steps


def middle(values: list[float]) -> float:
    quarter = len(values) // 4
    return statistics.mean(sorted(values)[quarter : len(values) - quarter])


def measure(model: str, steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        jobs = {name: start(model, f"{folder}/{name}", it) for name, it in WATCHES.items()}
        for job in jobs.values():
            turn(job, WARM_UP_STEPS)
        times: dict[str, list[float]] = {name: [] for name in jobs}
        for number in range(steps // TURN_STEPS):
            for name in list(jobs)[:: -1 if number % 2 else 1]:
                times[name].append(turn(jobs[name], TURN_STEPS))
        for job in jobs.values():
            for rank in job:
                assert rank.stdin is not None
                rank.stdin.close()
            assert not any(rank.wait() for rank in job)
    plain = times.pop("plain")
    ratios = {
        name: middle([ours / base for ours, base in zip(it, plain, strict=True)])
        for name, it in times.items()
    }
    return {"plain": statistics.median(plain) * 1e3} | ratios


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.store:
        return serve(args.models[0], args.store, args.rank)
    for model in args.models:
        print(json.dumps({"model": model} | measure(model, args.steps)), flush=True)


if __name__ == "__main__":
    main()
