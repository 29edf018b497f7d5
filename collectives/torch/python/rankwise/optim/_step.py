"""A step from its checks to its end, alone or with the other ranks of the host."""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._errors import Error
from .._native import ProcessGroup, Updater
from . import _ranks
from ._deferred import Mean, open_mean, plain_gradient
from ._state import Entries, Needs, State, arrange, describe, dtype_of
from ._tensors import arranged, check_apart, real_elements
from ._weights import Weights


@dataclass
class Update:
    """A parameter that has a gradient."""

    name: str
    parameter: Tensor
    settings: dict[str, Any]
    # With this one.
    steps: float
    # What the gradient is yet to be multiplied by.
    scale: float
    gradient: Tensor | Mean = field(init=False)
    # The parameter itself, or a copy.
    weights: Tensor = field(init=False)
    replicas: list[int] = field(init=False)
    state: list[Tensor] = field(init=False)

    def take_gradient(self, may_be_deferred: bool) -> None:
        parameter = self.parameter
        usable = parameter.dtype, dtype_of(parameter)
        if may_be_deferred and (mean := open_mean(parameter)) and mean.dtype in usable:
            self.gradient = mean
        elif (gradient := plain_gradient(parameter)) is not None:
            dtype = gradient.dtype if gradient.dtype in usable else parameter.dtype
            self.gradient = arranged(gradient, parameter, dtype)

    def describe(self) -> dict[str, object]:
        (dtype, length), gradient = real_elements(self.weights), self.gradient
        return {
            "dtype": dtype,
            "len": length,
            "weights": self.weights.data_ptr(),
            "replicas": self.replicas,
            "sources": gradient.sources if isinstance(gradient, Mean) else [gradient.data_ptr()],
            "ranks": gradient.deferral.ranks if isinstance(gradient, Mean) else 1,
            "has_wide_gradient": gradient.dtype != self.weights.dtype,
            "state": [it.data_ptr() for it in self.state],
            "settings": self.settings,
            "steps": self.steps,
            "scale": self.scale,
        }


class Stepper:
    def __init__(self) -> None:
        self._group: ProcessGroup | None = None
        # Whether the program has had the state since the last step.
        self._was_shown = False
        self._share_with(None)

    def _share_with(self, host: ProcessGroup | None) -> None:
        self._host, self._updater = host, Updater(host)
        self._state, self._weights = State(), Weights()

    def show(self, entries: Entries) -> None:
        self._check()
        self._state.show(entries)
        self._was_shown = True

    def _check(self) -> None:
        if self._updater.is_unfinished:
            raise Error(
                "a step of this optimiser has not completed, so only some of its state and weights "
                "are new. If it has failed, load both from a checkpoint"
            )

    def forget_failure(self) -> None:
        """Called when all of the state has been replaced."""
        self._was_shown = True
        if self._updater.is_unfinished:
            self._group = None
            self._share_with(None)

    def prepare(
        self,
        group: ProcessGroup | None,
        entries: Entries,
        needs: Needs,
        updates: Sequence[Update],
        kept: Collection[Tensor],
    ) -> None:
        """A collective. It completes the `updates`, and changes no value.

        The program can reach the state of the parameters in `kept` without asking for it.
        """
        self._check()
        if not _ranks.is_same(group, self._group):
            self.show(entries)
            self._share_with(None if group is None else _host_of(group))
            self._group = group
        used = [it.parameter for it in updates]
        flags = array("B", [open_mean(it) is None for it in used])
        flags.extend(map(self._weights.is_displaced, used))
        flags.append(self._was_shown)
        if group is not None:
            group.all_reduce(flags, "max")
        was_shown = flags.pop()
        displaced = [it for it, flag in zip(used, flags[len(used) :], strict=True) if flag]
        check_apart([(it.parameter, it.name) for it in updates])
        if (host := self._host) is not None and not (
            self._weights.make_homes(host, needs, displaced)
            and self._state.make_homes(host, entries, needs)
        ):
            self.show(entries)
            self._share_with(None)

        for update, was_read in zip(updates, flags, strict=False):
            parameter = update.parameter
            update.take_gradient(may_be_deferred=not was_read)
            if self._host is None:
                update.weights, update.replicas = (
                    arranged(parameter, parameter, parameter.dtype),
                    [],
                )
            else:
                update.weights, update.replicas = self._weights.place(parameter)
        if group is not None:
            self._compare(group, updates)
            if was_shown and self._has_other_states(group):
                _ranks.agree(group, "optimizer_step", describe(entries, needs, used))
        if self._host is None:
            arrange(state := entries, needs, used)
        else:
            state = self._state.take_back(self._host, entries, needs, used, kept)
        for update in updates:
            update.state = [state[update.parameter][name] for name in needs[update.parameter]]
        self._was_shown = bool(kept)

    def _has_other_states(self, group: ProcessGroup) -> bool:
        """Whether some ranks don't share this one's. All ranks give the same answer."""
        return self._host is None or self._host.size < group.size

    def _compare(self, group: ProcessGroup, updates: Sequence[Update]) -> None:
        """A rank updates its part for all, which is right only if they would have done the same."""
        tensors = {}
        # The update itself compares the weights of a host.
        if self._has_other_states(group):
            tensors = {f"the values of {it.name}": it.weights for it in updates}
        for update in updates:
            if isinstance(update.gradient, Tensor):
                tensors[f"the gradient of {update.name}"] = update.gradient
        _ranks.equalise(group, "optimizer_step", tensors)

    def run(self, updates: Sequence[Update]) -> None:
        odd = self._updater.step([it.describe() for it in updates], torch.get_num_threads())
        self._state.refresh()
        for update in updates:
            if update.weights is not update.parameter:
                update.parameter.copy_(update.weights)
            # As `GradScaler` would have left it.
            if update.scale != 1 and (gradient := update.parameter.grad) is not None:
                gradient.mul_(update.scale)
        torch.autograd.graph.increment_version([it.parameter for it in updates])
        if odd is not None and self._host is not None:
            subject = f"the values of {updates[odd[0]].name}"
            outcome = "The step has given all ranks a mixture of their weights"
            raise _ranks.unequal(self._host, odd[1:], subject, outcome)

    def end(self) -> None:
        """It follows `prepare`, whatever has become of the step."""
        self._weights.end_step(has_failed=self._updater.is_unfinished)


def _host_of(group: ProcessGroup) -> ProcessGroup | None:
    """The ranks on this one's host, unless it is alone there. It is a collective."""
    if len(hosts := group.hosts) == 1:
        return group
    if len(hosts) == group.size:
        return None
    host = group.split(next(it[0] for it in hosts if group.rank in it))
    return host if host.size > 1 else None
