"""Runs the faults of `planted.py`, and collects what each rank was told, and when.

As a program, it prints that for rankwise and for Gloo with PyTorch's own tools.
usage: python planted_jobs.py [FAULT...]
"""

import dataclasses
import json
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")

import planted
import torch
import torch.distributed as dist
from rankwise import _backend

# For each fault: the watch that it needs, the number of ranks and the most steps.
FAULTS = {
    "logging": ("", 2, 10),
    "gather": ("", 2, 10),
    "loader": ("", 2, 10),
    "regex": ("", 2, 10),
    "straggler": ("", 2, 100),
    "input": ("nan", 2, 10),
    "forward": ("nan", 2, 10),
    "loss": ("nan", 2, 10),
    "backward": ("nan", 2, 10),
    "optimiser": ("nan", 2, 10),
    "parameter": ("nan", 2, 10),
    "bit": ("drift", 3, 100),
    "clipping": ("drift", 2, 100),
}
HEALTHY = {"healthy": ("nan,drift", 2, 12), "healthy-sharded": ("nan", 2, 4)}
HANGS = ("loader", "regex")
HANG_TIMEOUT = timedelta(seconds=2)
LIMIT_SECONDS = 120

_backend.load()
_backend.register()
for build in planted.gpt2, planted.llama, planted.resnet:
    build()


@dataclasses.dataclass
class Outcome:
    step: int
    # Since the step began.
    seconds: float
    error: str | None
    printed: str = ""


def print_flight_record() -> None:
    calls = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
    for call in calls[-1:]:
        lines = [it["line"] for it in call["frames"] if it["filename"] == planted.__file__]
        print("last in the flight recorder:", call["profiling_name"], lines, file=sys.stderr)


def rank_main(fault: str, is_ours: bool, rank: int, folder: Path) -> None:
    watch, size, steps = (FAULTS | HEALTHY)[fault]
    # The loader's workers are ended with it.
    os.setpgid(0, 0)
    os.chdir(folder)
    sys.stderr = open(f"printed-{rank}", "w", buffering=1)  # noqa: SIM115 (for the whole process)
    os.dup2(sys.stderr.fileno(), 2)
    if is_ours:
        os.environ["RANKWISE_WATCH"] = watch
    else:
        os.environ["TORCH_FR_BUFFER_SIZE"] = "2000"
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        # At that level this call of DDP's crashes PyTorch 2.14 on Gloo.
        dist.Logger.set_construction_data_and_log = lambda *_: None
        torch.autograd.set_detect_anomaly(True)
    store, backend = dist.FileStore("store", size), "rankwise" if is_ours else "gloo"
    # The checks of DETAIL keep the first timeout.
    timeout = HANG_TIMEOUT if fault in HANGS and not is_ours else timedelta(seconds=60)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    step, began, error = 0, time.monotonic(), None
    try:
        for step in planted.train(fault, steps):
            began = time.monotonic()
            if fault in HANGS and step == planted.STEP and rank != planted.RANK:
                dist.set_timeout(HANG_TIMEOUT)
        dist.destroy_process_group()
    except Exception as raised:  # noqa: BLE001 (it is the result)
        error = str(raised)
        traceback.print_exc()
        if not is_ours:
            print_flight_record()
    Path(f"outcome-{rank}").write_text(json.dumps([step, time.monotonic() - began, error]))


def run(fault: str, folder: Path, is_ours: bool = True) -> dict[int, Outcome]:
    """What each rank was told, but for one that hangs or is killed."""
    context, size = multiprocessing.get_context("fork"), (FAULTS | HEALTHY)[fault][1]
    arguments = [(fault, is_ours, rank, folder) for rank in range(size)]
    ranks = [context.Process(target=rank_main, args=it) for it in arguments]
    for rank in ranks:
        rank.start()
    ending = [it for rank, it in enumerate(ranks) if fault not in HANGS or rank != planted.RANK]
    deadline = time.monotonic() + LIMIT_SECONDS
    while (
        alive := [it.sentinel for it in ending if it.is_alive()]
    ) and time.monotonic() < deadline:
        wait(alive, 1)
    for rank in ranks:
        if rank.is_alive():
            os.killpg(rank.pid, signal.SIGKILL)
        rank.join()
    return {
        rank: Outcome(*json.loads(file.read_text()), (folder / f"printed-{rank}").read_text())
        for rank in range(size)
        if (file := folder / f"outcome-{rank}").exists()
    }


def main() -> None:
    for fault in sys.argv[1:] or FAULTS:
        for is_ours in (True, False):
            print(f"\n## {fault}, {'rankwise' if is_ours else 'PyTorch'}", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                outcomes = run(fault, Path(folder), is_ours)
            for rank, it in outcomes.items():
                print(f"### rank {rank}: step {it.step}, {it.seconds:.2f} s\n{it.printed}")


if __name__ == "__main__":
    main()
