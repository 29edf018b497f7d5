"""The server and the browser are on host h0, and rank 1 is on h1. REMOTE_SHELL stands for ssh."""

import os
import re
import shlex
import socket
import subprocess
from urllib.parse import urlsplit

import numpy as np
import pytest
from conftest import PATIENCE, Debugger
from playwright.sync_api import expect

pytestmark = [
    pytest.mark.hosts,
    pytest.mark.skipif("REMOTE_SHELL" not in os.environ, reason="run xtask interop page-hosts"),
]


def launch(debugger: Debugger, host: str, *command: str, **variables: str) -> subprocess.Popen[str]:
    words = ["exec", "env", "-C", os.getcwd(), *map("=".join, variables.items())]
    words += [str(debugger.programs / "examples" / command[0]), *command[1:]]
    shell = [os.environ["REMOTE_SHELL"], host, shlex.join(words)]
    debugger.processes.append(subprocess.Popen(shell, text=True, stderr=subprocess.PIPE))
    return debugger.processes[-1]


def test_ranks_on_another_host_attach_with_the_token(unstarted: Debugger) -> None:
    debugger, page = unstarted, unstarted.page
    debugger.serve("--address=0.0.0.0")
    address = debugger.variables["RANKWISE_DEBUGGER"]
    assert address.startswith("h0:")
    port = urlsplit(debugger.link).port
    assert debugger.server.stdout.readline() == f"tunnel: ssh -L {port}:127.0.0.1:{port} h0\n"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("h0", port))
    page.goto(debugger.link)
    expect(page.locator("#welcome")).to_contain_text(re.compile(f"{address}.*DEBUGGER_TOKEN"))

    for token, said, shown in [
        ({}, "would cross the network in the clear", "it lacks the token"),
        ({"RANKWISE_DEBUGGER_TOKEN": "f" * 32}, "does not have the token", "it has another token"),
    ]:
        job = launch(debugger, "h1", "deep", "--steps=1", RANKWISE_DEBUGGER=address, **token)
        assert said in job.communicate(timeout=PATIENCE)[1] and job.returncode == 0
        expect(page.locator("#notices")).to_contain_text(re.compile(f"192.0.2.2 [^.]*{shown}"))
    debugger.says("Waiting for a job")

    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "h0", "MASTER_PORT": "29500"} | debugger.variables
    ranks = [launch(debugger, f"h{it}", "overflow", RANK=str(it), **world) for it in range(2)]
    debugger.says("Paused before step 1")
    chip = page.locator("#ranks button").nth(1)
    expect(chip).to_have_attribute("title", re.compile("overflow on h1"))
    debugger.run_to_the_overflow()
    expect(page.locator("#verdict")).to_contain_text("Rank 1, step 7: head/scale (exp)")
    assert np.isinf(debugger.download()).any()
    page.get_by_label("Compare with").select_option(label="Against rank 0")
    expect(page.locator("#difference")).to_have_text("16 of 16 elements differ.")
    page.get_by_label("Delete NaN or infinity").click()
    expect(page.locator(".watchpoint")).to_have_count(0)
    debugger.press("Run")
    assert [rank.wait(PATIENCE) for rank in ranks] == [0, 0]
    debugger.says("The job finished, after step 10")
