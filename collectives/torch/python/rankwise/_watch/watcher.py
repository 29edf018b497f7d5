"""A process's probe, its place in the step, and the tensors that it has looked at."""

import os
import sys
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from .. import _native
from .sites import Site
from .tensors import FINITE, SPOILT, elements, grade, on_host, version

# A report's name or a label, and the tensor unless only the edge is known.
Read = tuple[str, Tensor | None]

# An evaluation may go on for long without ending a step.
_MOST_SEEN = 1 << 14


class Maker(NamedTuple):
    """Whom a finding names."""

    owner: str
    kind: str
    site: Site


class Seen:
    """What a tensor held when it was last looked at."""

    __slots__ = ("grade", "name", "reductions", "tensor", "version")

    def __init__(self, tensor: Tensor, found: int) -> None:
        self.tensor, self.version, self.grade = weakref.ref(tensor), version(tensor), found
        # Of its report, if it has one.
        self.name: str | None = None
        self.reductions = 0


def world() -> _native.ProcessGroup | None:
    """The default group, if it is ours. In a backward pass this would start DDP's sums."""
    if (backend := sys.modules.get("rankwise._backend")) is None or not backend._operators:
        return None
    if (carrier := backend.carry(dist.group.WORLD)) is None:
        return None
    group: _native.ProcessGroup | None = backend.borrow(carrier)
    return group


class Watcher:
    def __init__(self, probe: _native.Probe) -> None:
        self.probe = probe
        # Whether finite tensors are reported too.
        self.shows_all = probe.wants_finite
        # It counts the places where tensors are looked at, whatever they hold.
        self.place = 0
        # An all-reduce changes a tensor, and all that share its memory, without a trace.
        self.reductions = 0
        self.loss_scale: float | None = None
        # Whether a scaled pass has overflowed, and the program computes on with its gradients.
        self.has_overflow = False
        self.has_backward = self.has_update = False
        # How many backward passes there have been in all.
        self.passes = 0
        # Who has taken part in this step: models and optimisers, by `id`.
        self.actors: set[int] = set()
        # The `id` of each parameter that has been reported in this step.
        self.shown: dict[str, int] = {}
        # With `shows_all`, the report of the output of each of autograd's nodes, by its number,
        # and the reports that have read each.
        self.nodes: dict[int, str] = {}
        self.readers: dict[str, dict[str, None]] = {}
        self._seen: dict[int, Seen] = {}
        # What collectives may still be writing, by `id`, and the reports of what they have
        # brought that is not finite, by its last axis.
        self._awaited: dict[int, tuple[weakref.ref[Tensor], str, Maker]] = {}
        self._received: dict[tuple[int, ...], str] = {}

    def follow_group(self) -> None:
        if (group := world()) is not None:
            self.probe.set_group(group)

    def begin_pass(self) -> None:
        """Optimisers that step with no pass between them share a step."""
        if self.has_update:
            self.end_step()

    def end_step(self) -> None:
        self.place, self.has_backward, self.has_update = 0, False, False
        for it in self.actors, self.shown, self.nodes, self.readers, self._seen:
            it.clear()
        self._awaited.clear()
        self._received.clear()
        self.probe.end_step()
        self.shows_all = self.probe.wants_finite

    def last_seen(self, tensor: Tensor) -> Seen | None:
        """The tensor may have changed since."""
        seen = self._seen.get(id(tensor))
        return seen if seen is not None and seen.tensor() is tensor else None

    def seen(self, tensor: Tensor) -> Seen | None:
        """None unless it still holds."""
        seen = self._seen.get(id(tensor))
        if seen is None or seen.tensor() is not tensor or seen.version != version(tensor):
            return None
        is_sure = seen.version is not None and seen.reductions == self.reductions
        return seen if is_sure or seen.grade else None

    def has_changed(self, value: object) -> bool:
        """Whether it is a tensor that has been looked at, and needs another look."""
        if (last := self._seen.get(id(value))) is None or (tensor := last.tensor()) is None:
            return False
        return tensor is value and self.seen(tensor) is None

    def scan(self, tensor: Tensor, has_views: bool = True) -> Seen:
        """Looks at a tensor that is not `seen`. Only `remember` replaces what it held before."""
        base = tensor._base if has_views and type(tensor) is Tensor else None
        if base is None or type(base) is not Tensor:
            return Seen(tensor, grade(tensor))
        if (whole := self.seen(base)) is not None and whole.grade == FINITE:
            return Seen(tensor, FINITE)
        seen = Seen(tensor, grade(tensor))
        # A layer's output is often a view of all of a product, and so are its parts then.
        if seen.grade == FINITE and tensor.is_contiguous() and tensor.numel() == base.numel():
            self.remember(base, Seen(base, FINITE))
        return seen

    def remember(self, tensor: Tensor, seen: Seen) -> None:
        seen.reductions = self.reductions
        if len(self._seen) >= _MOST_SEEN:
            self._seen = {key: it for key, it in self._seen.items() if it.tensor() is not None}
        # One with a weak reference could not be swapped.
        if not isinstance(tensor, Parameter):
            self._seen[id(tensor)] = seen

    def expect(self, tensor: Tensor, name: str, maker: Maker) -> None:
        """A collective will write it. It is looked at only if a NaN needs explaining."""
        if not isinstance(tensor, Parameter) and len(self._awaited) < _MOST_SEEN:
            self._awaited[id(tensor)] = weakref.ref(tensor), name, maker

    def forget(self, tensor: Tensor) -> None:
        for it in tensor, tensor._base:
            self._seen.pop(id(it), None)

    def receive(self, tensor: Tensor, name: str, maker: Maker) -> None:
        """A collective has written it."""
        if (seen := Seen(tensor, grade(tensor))).grade == SPOILT:
            seen.name = self._received[tensor.shape[-1:]] = name
            reads = [(f"the result of {maker.kind}", tensor)]
            self.report(name, "intermediate", maker, tensor, reads)
            self.remember(tensor, seen)

    def received(self, tensor: Tensor) -> list[Read]:
        """The collective that a tensor with no history has its NaN from, if any.

        That is a guess for a copy, as `torch.cat` makes of the parts of an all-gather.
        """
        while self._awaited:
            reference, name, maker = self._awaited.popitem()[1]
            if (it := reference()) is not None:
                self.receive(it, name, maker)
        shapes = [
            it.shape[-1:] for it in (tensor, tensor._base) if it is not None and not it.is_nested
        ]
        return [(self._received[it], None) for it in shapes if it in self._received]

    def report(
        self,
        name: str,
        phase: str,
        maker: Maker,
        tensor: Tensor,
        reads: Sequence[Read] = (),
        *,
        is_mask: bool = False,
        is_scaled: bool = False,
        passes_missing: bool = False,
        is_by_product: bool = False,
    ) -> None:
        if (value := on_host(tensor)) is None:
            return
        held = [(label, None if it is None else on_host(it)) for label, it in reads]
        is_scaled |= self.has_overflow and phase in ("input", "intermediate", "forward", "loss")
        scale = self.loss_scale if is_scaled else None
        flags = is_mask, passes_missing, is_by_product
        self.probe.report(
            (name, maker.owner, maker.kind, phase, maker.site, self.place, flags, scale),
            elements(value),
            [(label, None if it is None else elements(it)) for label, it in held],
        )

    def show_parameter(self, name: str, parameter: Tensor, site: Site) -> bool:
        """Reports it if that is called for, and says whether it was."""
        if self.shows_all and self.shown.get(name) == id(parameter) and not grade(parameter):
            return True
        if not (self.shows_all or grade(parameter)):
            return False
        self.shown[name] = id(parameter)
        self.report(name, "parameter", Maker(name, "parameter", site), parameter)
        return True


class _Process:
    watcher: Watcher | None = None
    is_decided = False


# A parent's probe belongs to its job, and a child must not say goodbye for it.
_inherited: list[Watcher | None] = []


def _forget_parent() -> None:
    _inherited.append(_Process.watcher)
    _Process.watcher, _Process.is_decided = None, False


os.register_at_fork(after_in_child=_forget_parent)


def existing() -> Watcher | None:
    return _Process.watcher


def current() -> Watcher | None:
    """None if nothing is watched here. The first call makes the probe."""
    if not _Process.is_decided:
        if torch.utils.data.get_worker_info() is None:
            probe = _native.Probe(world())
            if probe.can_pause:
                # A GPU's backward pass would pause on a thread that can't take Ctrl-C.
                torch.autograd.set_multithreading_enabled(False)
            _Process.watcher = Watcher(probe) if probe.is_active else None
        _Process.is_decided = True
    return _Process.watcher
