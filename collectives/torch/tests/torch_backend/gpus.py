"""Runs ranks on GPUs, with either carrier."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from harness import fork, join

# Unlike `is_available`, this leaves CUDA fit for use after a fork.
GPUS = torch.cuda.device_count()

needs_gpu = pytest.mark.skipif(not GPUS, reason="needs a PyTorch with CUDA, and a GPU")
CARRIERS = [pytest.param(it, marks=needs_gpu) for it in ("staged", "nccl")]


def take_gpu(rank: int, carrier: str) -> torch.device:
    """Where GPUs run out, ranks pose as different hosts, so that NCCL takes them."""
    if carrier == "nccl":
        os.environ["NCCL_HOSTID"] = f"host-{rank // GPUS}"
    device = torch.device("cuda", rank % GPUS if carrier == "nccl" else 0)
    torch.cuda.set_device(device)
    return device


def has_nccl() -> bool:
    return "NCCL_HOSTID" in os.environ


def full(count: int, value: float) -> torch.Tensor:
    return torch.full((count,), float(value), device="cuda")


def run_on_gpus(
    size: int, carrier: str, body: Callable[[int], Any], dying: Collection[int] = ()
) -> list[Any]:
    """Calls `body(rank)` on each rank of a new default group, after a first operation."""

    def joined(rank: int, folder: Path) -> object:
        os.chdir(folder)
        take_gpu(rank, carrier)
        join(rank, size, folder)
        # CUDA loads a kernel at its first use, and may then wait for one of NCCL's.
        torch.cuda._sleep(1)
        dist.all_reduce(full(1, 0.0))
        result = body(rank)
        torch.cuda.synchronize()
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    return fork(size, joined, dying)


def on_2_and_4_gpus(body: Callable[[int, int], None]) -> Callable[[str, int], None]:
    """Makes a test of a function of the rank and the number of ranks."""

    @pytest.mark.parametrize("size", [2, 4])
    @pytest.mark.parametrize("carrier", CARRIERS)
    def test(carrier: str, size: int) -> None:
        run_on_gpus(size, carrier, lambda rank: body(rank, size))

    return test


def on_gpus(body: Callable[[int], None]) -> Callable[[str], None]:
    """Makes a test of a function of the rank, which two ranks run."""

    @pytest.mark.parametrize("carrier", CARRIERS)
    def test(carrier: str) -> None:
        run_on_gpus(2, carrier, body)

    return test
