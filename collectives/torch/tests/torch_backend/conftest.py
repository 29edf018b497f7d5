"""Loads the slow parts once, so that the ranks which tests fork start at once."""

import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import pytest
import torch._dynamo  # noqa: F401
from rankwise import _backend

_backend.load()
pytest.register_assert_rewrite("harness", "ledgers", "watching")
