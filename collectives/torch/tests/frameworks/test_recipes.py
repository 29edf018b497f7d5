"""Runs the commands of docs/pytorch.md as they stand there, and again without the variable."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
PAGE = HERE.parents[3] / "docs/pytorch.md"
SWITCH = "RANKWISE_REPLACE_GLOO=1 "
LIMIT_SECONDS = 240
# The words that lead to each program's command on the page.
PROGRAMS = {
    "with_trainer.py": "For Trainer or accelerate",
    "with_accelerate.py": "For Trainer or accelerate",
    "with_lightning.py": "For Lightning",
}


def recipe(program: str) -> str:
    (command,) = re.findall(rf"{PROGRAMS[program]}.*\n\n```sh no_run\n(.*)\n```", PAGE.read_text())
    return command


def start(command: str, program: str, folder: Path, **variables: str) -> subprocess.Popen:
    folder.mkdir()
    shutil.copy(HERE / program, folder / "train.py")
    shutil.copy(HERE / "tiny.py", folder)
    # `torchrun` is in the environment that this one is on top of.
    path = [str(Path(sys.executable).parent), f"{sys.base_prefix}/bin", os.environ["PATH"]]
    variables |= {
        "PATH": os.pathsep.join(path),
        "PYTHON_EXEC": sys.executable,
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "RANKWISE_TRACE": "trace",
    }
    with (folder / "log").open("w") as log:
        return subprocess.Popen(
            ["bash", "-c", command],
            cwd=folder,
            env=os.environ | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def finish(job: subprocess.Popen, folder: Path) -> tuple[int, str]:
    try:
        job.wait(LIMIT_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(job.pid, signal.SIGKILL)
    return job.wait(), (folder / "log").read_text()


def train(command: str, program: str, folder: Path) -> tuple[dict[str, torch.Tensor], str]:
    """The weights that two ranks agree on, and what they printed."""
    status, log = finish(start(command, program, folder), folder)
    assert status == 0, log
    first, second = (torch.load(folder / f"result-{rank}.pt") for rank in range(2))
    # Ranks that each trained alone would have taken twice as many.
    assert first["steps"] == 6
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not any(it.equal(first["start"][name]) for name, it in first["weights"].items())
    return first["weights"], log


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_weights_are_gloos(program: str, tmp_path: Path) -> None:
    command = recipe(program)
    assert SWITCH in command and "rankwise" not in (HERE / program).read_text()
    expected, log = train(command.replace(SWITCH, ""), program, tmp_path / "gloo")
    assert "rankwise:" not in log and not (tmp_path / "gloo/trace").exists()

    found, log = train(command, program, tmp_path / "ours")
    # The order of a sum of two can't matter.
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    (line,) = re.findall("rankwise: (?!compiling).*", log)
    assert "stands in for Gloo" in line
    trace = "".join(it.read_text() for it in (tmp_path / "ours/trace").iterdir())
    gradients = sum(it.numel() for name, it in found.items() if name != "lm_head.weight")
    assert len(re.findall(rf"all_reduce.*\b{gradients}\b", trace)) == 2 * 6, trace


def test_trainer_is_told_which_rank_was_killed(tmp_path: Path) -> None:
    """Without torchrun, which would end the survivor before it could speak."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={port} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2"
    command = f"{SWITCH} ACCELERATE_USE_CPU=1 {job} DYING=1 python train.py"
    ranks = {
        tmp_path / it: start(command, "with_trainer.py", tmp_path / it, RANK=it, LOCAL_RANK=it)
        for it in "01"
    }
    (status, log), (killed, _) = (finish(rank, folder) for folder, rank in ranks.items())
    assert (status, killed) == (1, -signal.SIGKILL), log
    assert re.search(r"Error: .*rank 1 .*died", log), log
