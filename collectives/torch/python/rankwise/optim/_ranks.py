"""Whether an optimiser's ranks agree."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from .._errors import Error
from .._native import ProcessGroup
from ._tensors import checksums

# Clipping by a norm scales by other last bits on another kind of CPU. This is in units of epsilon.
_ROUNDING = {2: 2, 4: 1000, 8: 1000}


def is_same(one: ProcessGroup | None, other: ProcessGroup | None) -> bool:
    return one is other if one is None or other is None else _native.are_same(one, other)


def mismatch(group: ProcessGroup, ranks: Sequence[int], text: str) -> Error:
    error = Error(text)
    error.ranks = [group.world_ranks[it] for it in ranks]
    error.rank, error.cause = error.ranks[0], "mismatch"
    return error


def _differences(group: ProcessGroup, purpose: str, facts: dict[str, str]) -> list[dict[str, str]]:
    return [json.loads(it) for it in _native.gather_if_different(group, purpose, json.dumps(facts))]


def differ(group: ProcessGroup, purpose: str, facts: dict[str, str]) -> bool:
    return any(it != facts for it in _differences(group, purpose, facts))


def agree(group: ProcessGroup, purpose: str, facts: dict[str, str], absent: str = "none") -> None:
    """Raises an error on all ranks unless they have the same facts."""
    everyone = _differences(group, purpose, facts)
    for subject in {subject: None for it in everyone for subject in it}:
        values = [it.get(subject, absent) for it in everyone]
        if others := [rank for rank, value in enumerate(values) if value != values[0]]:
            first, other = group.world_ranks[0], group.world_ranks[others[0]]
            raise mismatch(
                group,
                others,
                f"the ranks differ in {subject}: rank {first} has {values[0]}, and rank {other} "
                f"has {values[others[0]]}. Their weights would drift apart, so nothing was changed",
            )


def unequal(group: ProcessGroup, ranks: Sequence[int], subject: str, outcome: str) -> Error:
    """The first of `ranks` is what the others differ from."""
    first, other, *_ = (group.world_ranks[it] for it in ranks)
    return mismatch(
        group,
        ranks[1:],
        f"rank {other} differs from rank {first} in {subject}. All ranks must make the same "
        "changes to weights and gradients, and only a backward pass outside no_sync() averages. "
        f"{outcome}",
    )


def equalise(group: ProcessGroup, purpose: str, tensors: dict[str, Tensor]) -> None:
    """Gives all ranks the first one's tensors if they differ by rounding, and raises if by more."""
    facts = dict(zip(tensors, map(str, checksums(list(tensors.values()))), strict=True))
    everyone = _differences(group, purpose, facts)
    for subject, tensor in tensors.items():
        if all(it[subject] == facts[subject] for it in everyone):
            continue
        first = tensor.detach().clone()
        group.broadcast(first)
        limits = torch.finfo(tensor.dtype)
        rounding = _ROUNDING[limits.bits // 8] * limits.eps
        is_close = torch.allclose(tensor, first, rounding, limits.tiny, equal_nan=True)
        if far := [rank for rank, it in enumerate(group.all_gather_object(is_close)) if not it]:
            raise unequal(group, [0, *far], subject, "Nothing was changed")
        tensor.detach().copy_(first)
