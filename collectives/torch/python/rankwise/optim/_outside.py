"""Finds out if ranks differ in a part of the model that nothing has broadcast or averages."""

import itertools
import weakref
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from .._modules import all_modules
from .._native import ProcessGroup
from . import _ranks
from ._gradients import watched_parameters
from ._tensors import checksums

_LEFT_OUT = (
    "which the optimiser was not given. Pass it the whole model as `model=`, to have that "
    "broadcast and averaged as under DDP. If ranks differ on purpose, list there only the modules "
    "that they share, or pass `model=[]`"
)
_TOO_EARLY = (
    "which was never broadcast, since the optimiser was made before the process group. Call "
    'dist.init_process_group("rankwise") before making the optimiser'
)

# Their buffers may have followed each rank's own data since, as batch norm's do.
_trained: weakref.WeakSet[Module] = weakref.WeakSet()


def find_holders(parameters: Collection[Tensor]) -> list[Module]:
    """The modules that have any of them, at any depth."""
    ours = set(map(id, parameters))
    return [it for it in all_modules() if not ours.isdisjoint(map(id, Module.parameters(it)))]


def _checksum(tensor: Tensor) -> int | None:
    """None for what is split over ranks, as a `DTensor` is, or can't be read here."""
    if torch.nn.parameter.is_lazy(tensor) or type(tensor.data) is not Tensor:
        return None
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return None
    dense = tensor.data.contiguous()
    return checksums([dense])[0]


class Outside:
    """What lies in an optimiser's modules, but not in the optimiser."""

    def __init__(self, modules: Sequence[Module], is_early: bool) -> None:
        """`is_early` says that there was no group to broadcast in."""
        self._modules, self._is_early = weakref.WeakSet(modules), is_early
        buffers = {it for module in modules if module not in _trained for it in module.buffers()}
        # As they were before any forward pass.
        self._buffers = {it: _checksum(it) for it in buffers}
        self._group: ProcessGroup | None = None
        self._steps, self._is_new = 0, True

    def check(self, group: ProcessGroup | None, own: Collection[Tensor]) -> None:
        """A collective before each step. It compares in steps 1, 2, 4, 8 and so on of a group.

        Another optimiser parts the ranks only after a step, or after several with a warm-up.
        """
        if not _ranks.is_same(group, self._group):
            self._group, self._steps = group, 0
        if group is not None and (self._steps + 1).bit_count() == 1:
            self._compare(group, own)
        self._steps += 1
        if self._is_new:
            _trained.update(it for module in self._modules for it in module.modules())
            self._is_new, self._buffers = False, {}

    def _named(self, own: Collection[Tensor]) -> Iterator[tuple[Tensor, str]]:
        # Another optimiser of ours answers for its own, and may do so in another group.
        is_first, watched = self._steps == 0, watched_parameters()
        if self._is_early and is_first:
            yield from ((it, f"parameter {number}") for number, it in enumerate(own))
        for module in self._modules:
            for name, it in itertools.chain(module.named_parameters(), module.named_buffers()):
                if not isinstance(it, torch.nn.Parameter):
                    is_due = it in self._buffers
                elif it in own or it in watched:
                    is_due = is_first and self._is_early
                else:
                    is_due = is_first or it.requires_grad
                if is_due:
                    yield it, f"{name} of {type(module).__name__}"

    def _compare(self, group: ProcessGroup, own: Collection[Tensor]) -> None:
        named = list(self._named(own))
        sums = {it: _checksum(it) for it in {it for it, _ in named}}
        now: dict[str, list[int | None]] = {}
        before: dict[str, list[int | None]] = {}
        for tensor, name in named:
            now.setdefault(name, []).append(sums[tensor])
            before.setdefault(name, []).append(self._buffers.get(tensor, sums[tensor]))
        nows, befores = zip(*group.all_gather_object([now, before]), strict=True)
        # The longest name is the one in the outermost module.
        for name in sorted(nows[0], key=lambda it: (-it.count("."), " of " not in it, it)):
            # A buffer that has been made equal since, as by a checkpoint, is in order too.
            if (odd := _odd(nows, name)) and _odd(befores, name):
                first, other = group.world_ranks[0], group.world_ranks[odd[0]]
                cause = _TOO_EARLY if self._is_early and self._steps == 0 else _LEFT_OUT
                text = f"rank {other} differs from rank {first} in {name}, {cause}"
                raise _ranks.mismatch(group, odd, text)


def _odd(everyone: Sequence[dict[str, list[int | None]]], name: str) -> list[int]:
    """Modules may share a name, and a rank may have some of its own, or garbage."""
    first, *_ = values = [set(it.get(name, ())) for it in everyone]
    return [rank for rank, it in enumerate(values) if not (it <= first or first <= it)]
