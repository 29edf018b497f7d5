"""Waiting for a condition or for another rank, without the group."""

import time
from collections.abc import Callable
from pathlib import Path


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.002)


def signal_peers(name: str) -> None:
    """Tells other ranks something without using the group."""
    Path(name).touch()


def await_peer(name: str) -> None:
    until(Path(name).exists)
