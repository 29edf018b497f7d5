"""An unchanged PyTorch script in the page."""

import os
import re
import subprocess

import pytest
from conftest import Debugger
from playwright.sync_api import expect


@pytest.mark.torch
def test_a_model_is_stepped_by_module_and_its_overflow_is_found(debugger: Debugger) -> None:
    page = debugger.page
    launcher = [debugger.programs / "rankwise", "run", "-n", "2", "--"]
    command = [*launcher, os.environ["TORCH_PYTHON"], "collectives/torch/examples/outlier.py"]
    debugger.processes.append(subprocess.Popen(command, env=os.environ | debugger.variables))
    debugger.says("Paused after step 1")
    debugger.find("gradients/body/0/weight")
    debugger.shows("f32[32, 8]")
    debugger.press("Next node")
    expect(page.locator("#ranks button")).to_contain_text(["body/0/output"] * 2)
    debugger.photograph("modules")

    debugger.run_to_the_overflow()
    expect(page.locator("#verdict")).to_contain_text(re.compile("head/precision.*outlier.py:21"))
    expect(page.locator("#node")).to_contain_text("precision = torch.exp(spread)")
