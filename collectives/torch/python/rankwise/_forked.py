"""`multiprocessing` ends a forked child with `os._exit`, which skips the closing of its groups."""

import functools
import os
import sys

from . import _native


@functools.cache
def watch(_pid: int) -> None:
    """Called whenever a group forms, and acts once in a process."""
    module = sys.modules.get("multiprocessing")
    if module and module.parent_process() and module.get_start_method(allow_none=True) != "spawn":
        from multiprocessing.util import Finalize

        Finalize(None, _close_at_exit, exitpriority=0)


def _close_at_exit() -> None:
    """The child's work is done, but only the last call has its status."""
    leave = os._exit

    def close_and_leave(status: int) -> None:
        try:
            _native.close_groups(status)
        finally:
            leave(status)

    os._exit = close_and_leave  # type: ignore[assignment]
