"""Launchers whose variables PyTorch doesn't read."""

import os
import subprocess
import sys

import pytest
from harness import LIMIT_SECONDS

PROGRAM = """
import torch.distributed as dist
for backend in "rankwise", "gloo":
    try:
        dist.init_process_group(backend=backend)
    except ValueError as error:
        print(error)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.destroy_process_group()
"""


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_RANK", "SLURM_PROCID"])
def test_only_our_backend_says_what_to_do(variable: str) -> None:
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM],
        env=os.environ | {variable: "0", "GLOO_SOCKET_IFNAME": "lo"},
        text=True,
        timeout=LIMIT_SECONDS,
    )
    ours, gloos = printed.splitlines()
    assert ours.startswith(gloos) and "RANK expected" in gloos and "rankwise" not in gloos
    assert "Have them start `rankwise run -n " in ours
