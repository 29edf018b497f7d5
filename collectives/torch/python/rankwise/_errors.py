"""What a `ProcessGroup` raises."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple


class CallSite(NamedTuple):
    """The ranks that made one call from one line."""

    ranks: list[int]
    call: str
    file: str
    line: int


class Error(RuntimeError):
    """An error of a process group. Only a `GroupFailedError` ends the group."""

    ranks: Sequence[int] = ()
    """The ranks that the error is about."""
    rank: int | None = None
    """The first of `ranks`."""
    cause: str | None = None
    """What ended the group, such as ``"died"`` or ``"mismatch"``."""
    host: str | None = None
    """The host of the rank at fault."""
    operation: str | None = None
    """The call in which this rank learned of the failure."""
    calls: Sequence[CallSite] = ()
    """Each side of a mismatch. At a deadline, the late ranks' last calls and the others' waits."""
    stacks: Mapping[int, str] = MappingProxyType({})
    """At a deadline, the stacks of the first four ranks at fault, if they answered."""


class ArgumentError(Error, ValueError):
    """The call was refused before anything was sent."""


class GroupFailedError(Error):
    """The group has failed, and refuses all further work. `ranks` are the world ranks at fault."""

    rank: int
    cause: str
    host: str


class UnfitError(Error):
    """The message from `rank` does not fit the array, and stays for another receive."""

    len: int
    """How many elements the message has."""


class NoMajorityError(Error):
    """Too few ranks came to `shrink`. Nothing is decided, and it may be called again."""

    present: list[int]
    """The world ranks that came."""


class ExcludedError(Error):
    """The group has shrunk without this rank."""

    survivors: list[int]
    """The world ranks that went on."""


class OutsideError(Error):
    """A collective was called on a rank of an elastic job that is no member at present."""


class RootLostError(Error):
    """The root of an elastic job's broadcast has died, or ranks have changed since the step."""


class WatchError(Error):
    """`RANKWISE_WATCH` has stopped the job for what it found on `rank`."""

    rank: int
    step: int
    """The optimiser's step, from 1."""
    node: str
    """The module, parameter or variable."""
    kind: str
    """The module's or the optimiser's class, or the operator."""
    phase: str | None
    """The part of the step, such as ``"forward"``, ``"backward"`` or ``"update"``."""
    location: str
    """The source line, as ``file:line``."""
    folder: str | None
    """The dump, on the host of `rank`."""


class RendezvousError(Error):
    """The ranks did not find each other. `ranks` are those that are known not to have come."""


# Tracebacks should show the name that a program catches.
for _class in CallSite, Error, *Error.__subclasses__():
    _class.__module__ = "rankwise"
