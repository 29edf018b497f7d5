"""Lines of the program's own code, and which of them made each of autograd's nodes."""

import bisect
import functools
import os
import sys
import sysconfig
from types import FrameType
from typing import NamedTuple

import torch
from torch._C._autograd import _get_sequence_nr

Site = tuple[str, int]

_OURS = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, _OURS + os.sep, "<frozen ")
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_MOST_MARKS = 1 << 17


@functools.cache
def is_program(file: str) -> bool:
    """Other packages count as the program, since its model may be one of theirs."""
    is_standard = file.startswith(_STANDARD) and "-packages" + os.sep not in file
    return not (is_standard or file.startswith(_LIBRARIES))


def program_frame(frame: FrameType | None = None) -> FrameType | None:
    """The innermost, from `frame` or from here."""
    frame = frame or sys._getframe(1)
    while frame is not None and not is_program(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def site_of(frame: FrameType | None) -> Site:
    return ("<unknown>", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno or 0)


def here() -> Site:
    return site_of(program_frame())


class Mark(NamedTuple):
    # The call of a module, and the module.
    label: str
    owner: str
    site: Site


class Marks:
    """Autograd numbers a thread's nodes in the order in which they are made."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._marks: list[tuple[str, str, Site]] = []

    def add(self, label: str, owner: str, site: Site) -> None:
        """It holds for the nodes that are made from now on."""
        start, starts = _get_sequence_nr(), self._starts
        if starts and starts[-1] == start:
            self._marks[-1] = label, owner, site
            return
        if len(starts) == _MOST_MARKS:
            del starts[: _MOST_MARKS // 2], self._marks[: _MOST_MARKS // 2]
        starts.append(start)
        self._marks.append((label, owner, site))

    def find(self, number: int) -> tuple[Mark, int] | None:
        """A node's mark, and how many nodes with that came before it."""
        if (index := bisect.bisect_right(self._starts, number) - 1) < 0:
            return None
        return Mark(*self._marks[index]), number - self._starts[index]
