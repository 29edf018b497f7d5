"""Runs ranks on GPUs, with either carrier."""

import os
from collections.abc import Callable
from pathlib import Path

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


def on_gpus(body: Callable[[int], None]) -> Callable[[str], None]:
    """Makes a test of a function of the rank, which two ranks run after a first operation."""

    @pytest.mark.parametrize("carrier", CARRIERS)
    def test(carrier: str) -> None:
        def joined(rank: int, folder: Path) -> None:
            os.chdir(folder)
            take_gpu(rank, carrier)
            join(rank, 2, folder)
            dist.all_reduce(full(1, 0.0))
            body(rank)
            torch.cuda.synchronize()
            dist.destroy_process_group()

        fork(2, joined)

    return test
