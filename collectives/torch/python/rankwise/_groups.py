"""The group behind one of PyTorch's, for the parts of this package that call it directly."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist

from . import _backend, _native
from ._elastic.collectives import is_routed
from ._errors import ArgumentError, GroupFailedError
from ._native import ProcessGroup


def find_group(
    given: dist.ProcessGroup | None, user: str, may_be_early: bool = False
) -> ProcessGroup | None:
    """None for a rank that works alone. So does one of an elastic job, which averages by itself.

    `user` is what errors say needs it. `may_be_early` says that such a job could still begin.
    """
    group = dist.group.WORLD if given is None else given
    if is_routed():
        return None
    if group is None:
        if not may_be_early and (ranks := _native.launched_ranks()) > 1:
            raise ArgumentError(
                f"this is one of {ranks} ranks, but there is no default group to average the "
                'gradients in. Call dist.init_process_group("rankwise") before making the optimiser'
            )
        return None
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(f"process_group must be a group with this rank in it, not {group!r}")
    if group.size() == 1:
        return None
    if (carrier := _backend.carry(group)) is None:
        name = dist.get_backend(group)
        raise ArgumentError(f'{user} needs the backend "rankwise", not "{name}"')
    found = _backend.borrow(carrier)
    if found is None and not may_be_early:
        raise ArgumentError(f"the group of {user} has no members at present")
    return found


class BackendFailedError(GroupFailedError, dist.DistBackendError):
    """A program's handler for the failures of `torch.distributed` catches it."""


@contextlib.contextmanager
def as_backend_errors(given: dist.ProcessGroup | None) -> Iterator[None]:
    """Their `ranks` are the job's at present, as `shrink_group` wants them, not the launcher's."""
    try:
        yield
    except GroupFailedError as cause:
        world = dist.group.WORLD
        if isinstance(cause, BackendFailedError) or world is None:
            raise
        error = BackendFailedError(*cause.args)
        vars(error).update(vars(cause))
        widest = world if given is None or _backend.carry(world) is not None else given
        if (group := find_group(widest, "rankwise", may_be_early=True)) is not None:
            in_job = dict(zip(group.world_ranks, dist.get_process_group_ranks(widest), strict=True))
            error.ranks = [in_job[it] for it in cause.ranks if it in in_job]
            error.rank = error.ranks[0] if error.ranks else cause.rank
        raise error.with_traceback(cause.__traceback__) from None
