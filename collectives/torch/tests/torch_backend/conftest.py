"""Imports the slow parts of PyTorch once, so that the ranks which tests fork start at once."""

import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import pytest
import torch._dynamo

# Later ones load it through its entry point.
if torch.__version__ < (2, 14):
    import rankwise  # noqa: F401

pytest.register_assert_rewrite("harness")
