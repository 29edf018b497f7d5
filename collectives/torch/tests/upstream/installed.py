"""The tests of PyTorch's installed `distributed_test.py` that can run on `WORLD_SIZE` CPU ranks."""

import inspect
import os
import re
import unittest

from torch.testing._internal.distributed import distributed_test as upstream

SIZE_MARKS = {4: "require_exact_world_size(4)", 8: "skip_if_small_worldsize"}


class Test(upstream.TestDistBackend, upstream.DistributedTest._DistTestBase):
    def setUp(self) -> None:
        super().setUp()
        self._spawn_processes()


def can_run(name: str) -> bool:
    """The others would skip themselves, but only after starting their ranks."""
    source = inspect.getsource(getattr(Test, name))
    decorators = source[: source.index("def ")]
    size = next((it for it, mark in SIZE_MARKS.items() if mark in decorators), 2)
    needs_gpus = re.search("@skip_if_(no|lt_x)_gpu", decorators)
    return size == int(os.environ["WORLD_SIZE"]) and not needs_gpus


def load_tests(loader: unittest.TestLoader, *_: object) -> unittest.TestSuite:
    return unittest.TestSuite(Test(it) for it in loader.getTestCaseNames(Test) if can_run(it))
