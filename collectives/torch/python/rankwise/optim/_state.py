"""An optimiser's state, of which the ranks of a host keep one copy in common.

Any rank can read all of it between steps, with no help from the others. The program only ever gets
private copies, so that a change which each rank makes is made once. The next step takes them back.
A copy that the program keeps over a step is brought up to date after it, and taken back again.
"""

import os
import sys
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._errors import ArgumentError, Error
from . import _ranks
from ._memory import Memory, tensor_in
from ._tensors import NARROW, arranged, checksums, has_alias, lies_as

# `torch.optim.Optimizer.state`
Entries = dict[Tensor, dict[str, Any]]
# The names of each parameter's tensors of state.
Needs = Mapping[Tensor, Sequence[str]]


def dtype_of(parameter: Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype in NARROW else parameter.dtype


def is_kept(owner: Mapping[Any, Any], key: object) -> bool:
    """Whether anything but `owner` refers to this value of it, or to memory in that."""
    # One reference is the owner's, and one is the argument.
    if sys.getrefcount(owner[key]) > 2:
        return True
    value = owner[key]
    return isinstance(value, Tensor) and value.layout == torch.strided and has_alias(value)


def find_kept(entries: Entries) -> set[Tensor]:
    """The parameters whose entry, or a tensor of it, the program has kept."""

    def has_kept_tensor(entry: object) -> bool:
        return isinstance(entry, dict) and any(
            isinstance(entry[it], Tensor) and is_kept(entry, it) for it in entry
        )

    return {it for it in entries if is_kept(entries, it) or has_kept_tensor(entries[it])}


class State:
    def __init__(self) -> None:
        # The tensors in common memory, and those of them that are still untouched.
        self._homes: Entries = {}
        self._untouched: set[int] = set()
        # The copies that the program has kept over this step, with their homes.
        self._kept: list[tuple[Tensor, Tensor]] = []
        self._is_shown, self._pid = True, os.getpid()

    def show(self, entries: Entries) -> None:
        """Replaces what `entries` has in common memory by copies."""
        if self._is_shown:
            return
        if os.getpid() != self._pid:
            raise Error(
                "a forked process can't read the optimiser's state: take it before the fork"
            )
        for parameter, homes in self._homes.items():
            for name, home in homes.items():
                if (entry := entries.get(parameter)) and entry.get(name) is home:
                    with torch.inference_mode(False):
                        entry[name] = entry[name].clone()
        self._is_shown = True

    def make_homes(self, host: _native.ProcessGroup, entries: Entries, needs: Needs) -> bool:
        """A collective, which says whether the ranks could share the memory."""
        for parameter in [it for it in self._homes if it not in needs]:
            if parameter in entries:
                self.show(entries)
            self._untouched -= set(map(id, self._homes.pop(parameter).values()))
        missing = []
        for parameter, names in needs.items():
            homes, dtype = self._homes.get(parameter, {}), dtype_of(parameter)
            for name in names:
                if name not in homes or not lies_as(homes[name], parameter, dtype):
                    missing.append((parameter, name))
        if not missing:
            return True
        if any(name in self._homes.get(parameter, {}) for parameter, name in missing):
            self.show(entries)
        memory = Memory(host, [it.numel() * dtype_of(it).itemsize for it, _ in missing])
        if not memory.addresses:
            return False
        for (parameter, name), start, size in zip(
            missing, memory.starts, memory.sizes, strict=True
        ):
            # All use the first rank's place.
            place = memory.bytes_at(memory.addresses[0] + start, size)
            home = tensor_in(place, parameter, dtype_of(parameter))
            self._homes.setdefault(parameter, {})[name] = home
            self._untouched.add(id(home))
        return True

    def take_back(
        self,
        host: _native.ProcessGroup,
        entries: Entries,
        needs: Needs,
        used: Sequence[Tensor],
        kept: Container[Tensor],
    ) -> Entries:
        """A collective. It returns the state in common memory, now right for all of `used`."""
        changes, facts = [], {}
        for number, parameter in enumerate(used):
            for name in needs[parameter]:
                home, value = self._homes[parameter][name], entries.get(parameter, {}).get(name)
                is_untouched = id(home) in self._untouched
                if value is home or (value is None and is_untouched):
                    continue
                value = _arranged(value, parameter, name)
                new, *old = checksums([value] if is_untouched else [value, home])
                if old != [new]:
                    changes.append((home, value))
                    facts[_subject(name, number)] = f"checksum {new:x}"
        _ranks.agree(host, "optimizer_step", facts, absent="what the last step left")
        for home, value in changes[host.rank :: host.size]:
            home.data.copy_(value)
        self._kept = []
        for parameter in used:
            homes = {name: self._homes[parameter][name] for name in needs[parameter]}
            self._untouched -= set(map(id, homes.values()))
            entry = entries.get(parameter, {})
            if parameter in kept:
                arrange(entries, needs, [parameter])
                self._kept += [(entries[parameter][name], it) for name, it in homes.items()]
            elif any(entry.get(name) is not it for name, it in homes.items()):
                # A new one, as the old may be part of a `state_dict` that the program has kept.
                entries[parameter] = entry | homes
                if isinstance(steps := entry.get("step"), Tensor):
                    entries[parameter]["step"] = steps.clone()
                self._is_shown = False
        return self._homes

    def refresh(self) -> None:
        """Follows the update."""
        kept, self._kept = self._kept, []
        # The program may have put in a tensor that can be written in no other mode.
        with torch.inference_mode():
            for copy, home in kept:
                copy.copy_(home)


def arrange(entries: Entries, needs: Needs, used: Sequence[Tensor]) -> None:
    """What takes the place of `State.take_back` on a rank that has its state to itself."""
    for parameter in used:
        for name in needs[parameter]:
            entry = entries.setdefault(parameter, {})
            entry[name] = _arranged(entry.get(name), parameter, name)


def describe(entries: Entries, needs: Needs, used: Sequence[Tensor]) -> dict[str, str]:
    """For comparing with a state on another host."""
    facts = {}
    for number, parameter in enumerate(used):
        for name in needs[parameter]:
            if (value := entries.get(parameter, {}).get(name)) is not None:
                [checksum] = checksums([_arranged(value, parameter, name)])
                facts[_subject(name, number)] = f"checksum {checksum:x}"
    return facts


def _subject(name: str, number: int) -> str:
    return f"{name} of the parameter with gradient {number}"


def _arranged(value: Tensor | None, parameter: Tensor, name: str) -> Tensor:
    if value is None:
        value = torch.zeros((), device="cpu").expand(parameter.shape).to(dtype_of(parameter))
    if value.shape != parameter.shape:
        shape, found = list(parameter.shape), list(value.shape)
        raise ArgumentError(f"a parameter has the shape {shape}, but its {name} has {found}")
    return arranged(value, parameter, dtype_of(parameter))
