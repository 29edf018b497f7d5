"""The memory of gradients stays with the process between steps, within a bound."""

import ctypes
import os

import pytest
import torch
import torch.distributed as dist
from harness import run
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

MIB = 1 << 20
libc = ctypes.CDLL(None)
libc.sbrk.restype = ctypes.c_size_t


def kept_after_freeing(mebibytes: int) -> bool:
    """Whether the heap stays as high as that many blocks have made it."""
    libc.malloc.restype, blocks = ctypes.c_void_p, (ctypes.c_void_p * 4096)()
    libc.malloc_trim(0)
    start, count = libc.sbrk(0), 0
    while libc.sbrk(0) < start + mebibytes * MIB and count < len(blocks):
        blocks[count], count = libc.malloc(MIB), count + 1
    for index in reversed(range(count)):
        libc.free(ctypes.c_void_p(blocks[index]))
    return libc.sbrk(0) >= start + mebibytes * MIB


@pytest.mark.parametrize("way", ["ddp", "fsdp", "tuned"])
def test_twice_the_gradients_are_kept_until_the_group_ends(way: str) -> None:
    def body(rank: int) -> list[bool]:
        if way == "tuned":
            os.environ["GLIBC_TUNABLES"] = "glibc.malloc.arena_max=8"
        # 16 MiB of gradients, for which 96 MiB are kept.
        module = nn.Linear(2048, 2048, bias=False)
        model = fully_shard(module) if way == "fsdp" else DistributedDataParallel(module)
        dist.all_reduce(torch.zeros(16 * MIB))
        found = [kept_after_freeing(80)]
        for _ in range(2):
            model(torch.ones(1, 2048)).sum().backward()
        found += [kept_after_freeing(80), kept_after_freeing(110)]
        dist.destroy_process_group()
        return [*found, kept_after_freeing(80)]

    assert run(2, body) == [[False, way != "tuned", False, False]] * 2
