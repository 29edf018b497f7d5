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
    """`RANKWISE_WATCH` has stopped the job for what it found on `rank`.

    Ranks that wait for that rank raise the same text from their collective. The variable also works
    without a group, and under another backend, where each rank stops only itself. The crate
    `rankwise-watch` documents every condition. Steps count from 1 and end with the optimiser's
    step. Modules have the names that `named_modules()` gives, without the prefixes of wrappers.

    The watch `nan`
    ---------------
    It stops the job once a NaN leaves a module or reaches the loss, or once a NaN or an infinity is
    about to enter a parameter's gradient. No rank's parameters have changed by then, unless the
    optimiser made the NaN or a gradient was changed through `.data`. The finding names the origin:
    a statement, an operator of the backward pass, a batch, a parameter, a hook or the optimiser. If
    an overflow became a NaN later, it names the overflow.

    These don't stop the job:

    - a mask's `-inf`, and a gradient's NaN that `relu`, `where` or a hook masks;
    - missing values that the model fills in or passes on, until they reach its prediction or a
      trained layer;
    - a metric without a gradient, unless a module returns it under `no_grad`;
    - overflows of gradients under a `GradScaler`, until its scale falls below 2**-10. Other loss
      scalers are not recognised, so their first overflow stops the job.

    A finding is coarser in some cases. Python 3.10 and 3.11 give a module and a nearby line rather
    than the statement. A plain function is named by the line that calls it. A compiled or scripted
    module is named as a whole, and nothing inside `torch.func`, a trace or the capture of a CUDA
    graph is watched. Each call of a module costs some tens of microseconds.

    Thresholds
    ----------
    A threshold covers inputs, modules' outputs, the loss, gradients and parameters, and costs more
    than `nan`. A parameter's gradient is judged just before the optimiser's step, after averaging
    and clipping. Gradients that are still scaled are skipped. Each rank judges its own shard of a
    `DTensor`. Watches on change keep a copy of the parameters.

    The watch `drift`
    -----------------
    Every fourth step hashes a sixteenth of each parameter, and all of a parameter with up to 4,096
    elements. No rank waits for the comparison, so a difference from a job's last 64 steps or so may
    go unseen. A parameter is compared within its DDP group, across an elastic job, or among the
    ranks that hold the same shard of a `DTensor`. Any other parameter is compared among the ranks
    on which it was equal two updates after its first gradient. With `local_steps`, nothing is
    compared.

    Under the debugger
    ------------------
    With `RANKWISE_DEBUGGER`, the module `body.0` has nodes such as `body/0/output`,
    `body/0/weight`, `gradients/body/0/weight` and `optimizer/body/0/weight`. Only floating-point
    tensors are nodes. The job copies them to the host and keeps two steps of them, up to 1 GiB a
    step.
    """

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
