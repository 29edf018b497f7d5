"""These tests need NumPy, ml_dtypes and pytest, and no PyTorch."""

import os

os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")

import pytest

pytest.register_assert_rewrite("jobs")
