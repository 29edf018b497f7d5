"""Turns tests that were written for GPUs and NCCL into tests for CPUs and Gloo.

It is crude, but a test that it breaks fails on Gloo too, and so doesn't count.
"""

import linecache
import re
import sys
import unittest
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
from torch.testing._internal import common_distributed, common_fsdp
from torch.testing._internal.distributed._shard import sharded_tensor

DEVICES = 4
EDITS = {
    r'"(cpu:gloo,cuda:)?nccl"|(?<=Backend\.)NCCL': lambda it: '"gloo"' if '"' in it[0] else "GLOO",
    r"cuda:(\d+|\{[^}]*\})": "cpu",
    r'torch\.device\("cuda", ([^()]|\(\))*\)': 'torch.device("cpu")',
    r"torch\.cuda\.current_device\(\)": 'torch.device("cpu")',
    r'"cuda"': '"cpu"',
    r"\.cuda\([\w.]*(\(\))?\)|\.to\((self\.)?rank\)": ".cpu()",
    r"device=(self\.)?rank\b": 'device="cpu"',
    r"device_ids=\[(self\.)?rank\]": "device_ids=None",
    r"torch\.cuda\.device_count\(\)": str(DEVICES),
    r"torch\.cuda\.(set_device|synchronize|_sleep)\b": "(lambda *_: None)",
    r"not (HAS_GPU|TEST_CUDA|torch\.cuda\.is_available\(\))": "False",
    r"(?<=skipIf\()not has_triton\(\)": "False",
    "enable_compiler_collectives=True": "enable_compiler_collectives=False",
    r"@requires_(cuda|nccl\(\))(?=\n)": "",
}


def import_for_cpus(path: Path) -> ModuleType:
    adapt_harness()
    if "import test_c10d_common" in path.read_text():
        import_edited(path.with_name("test_c10d_common.py"))
    return import_edited(path)


def import_edited(path: Path) -> ModuleType:
    source = path.read_text()
    for pattern, replacement in EDITS.items():
        source = re.sub(pattern, replacement, source)
    # Dynamo and tracebacks read the source.
    linecache.cache[str(path)] = (len(source), None, source.splitlines(True), str(path))
    module = sys.modules[path.stem] = ModuleType(path.stem)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))  # noqa: S102
    return module


def adapt_harness() -> None:
    def need_devices(count: int, **_: object) -> Callable[..., object]:
        return unittest.skipIf(count > DEVICES, f"it needs {count} devices")

    torch.accelerator.device_count = lambda: DEVICES
    torch.accelerator.set_device_index = lambda _: None
    common_distributed.skip_if_lt_x_gpu = need_devices
    common_fsdp.DEVICE_COUNT = DEVICES
    common_fsdp.test_compiled_fsdp = common_fsdp.compiled_fsdp_test  # Its name in 2.6.

    with_comms = sharded_tensor.with_comms
    sharded_tensor.with_comms = lambda test=None, **_: (
        with_comms(test, init_rpc=False, backend="gloo") if test else sharded_tensor.with_comms
    )

    single = common_distributed.DynamoDistributedSingleProcTestCase
    set_up = single.setUpClass.__func__

    def set_up_on_cpu(cls: type) -> None:
        with mock.patch("torch.accelerator.current_accelerator", lambda: torch.device("cpu")):
            set_up(cls)
        cls.device = "cpu"

    single.setUpClass = classmethod(set_up_on_cpu)
