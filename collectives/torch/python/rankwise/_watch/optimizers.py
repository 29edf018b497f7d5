"""Looks at gradients before an optimiser's step and at parameters after it, and counts steps."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._wrapping import surround, surrounded, uncompiled
from . import adam
from .names import NAMES
from .sites import here
from .tensors import are_finite, grade, is_deferred, leaves, version
from .watcher import Maker, Read, Watcher, current

_Stamp = tuple[int, int | None]

# A look at so much of each parameter finds what has spoilt a whole gradient by way of `.data`.
_SAMPLE_BYTES = 1024


class _Record:
    """What is known to be finite, by each parameter's `id`. A look at all would take too long."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = weakref.ref(optimizer, partial(_records.pop, id(optimizer)))
        self.gradients: dict[int, _Stamp] = {}
        # How many all-reduces there had been by then.
        self.reductions = 0
        self.versions: dict[int, int | None] = {}
        # Adam's, after a step that left all parameters finite.
        self.state: object = object()
        self.names: dict[int, str] = {}


_records: dict[int, _Record] = {}


def install() -> None:
    surround(Optimizer, "_patch_step_function", _enrol)
    # Unlike a hook, this sees a step fail, and one optimiser call another.
    patch = Optimizer.profile_hook_step

    def patch_and_surround(step: Callable[..., Any]) -> Callable[..., Any]:
        return surrounded(patch(step), _begin)

    Optimizer.profile_hook_step = staticmethod(patch_and_surround)  # type: ignore[assignment, method-assign]
    kinds = [Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if getattr(vars(kind).get("step"), "hooked", False):
            surround(kind, "step", _begin)


def exist() -> bool:
    return bool(_records)


@uncompiled
def _enrol(args: tuple[Any, ...], named: dict[str, Any]) -> None:
    if id(args[0]) not in _records:
        _records[id(args[0])] = _Record(args[0])


def _parameters(optimizer: Optimizer | None) -> list[Tensor]:
    """It may be gone, or have failed to be made."""
    return [it for group in getattr(optimizer, "param_groups", ()) for it in group["params"]]


def has_sound_shard(name: str) -> bool:
    every = [it for record in list(_records.values()) for it in _parameters(record.optimizer())]
    shards = [it for it in every if NAMES.last_of_parameter(it) == name]
    return any(hasattr(it, "_local_tensor") and not grade(it) for it in shards)


def _stamp(gradient: Tensor) -> _Stamp:
    if type(gradient) is not Tensor and is_deferred(gradient):
        # Nothing has changed it unless something has worked it out.
        return id(gradient), None if gradient._mean._value is None else -1  # type: ignore[attr-defined]
    return id(gradient), version(gradient)


def late_hooks(parameter: Tensor) -> list[object]:
    """The program's hooks that get its gradient once that is summed."""
    hooks = (parameter._post_accumulate_grad_hooks or {}).values()
    homes = [getattr(getattr(it, "func", it), "__module__", None) or "" for it in hooks]
    return [it for it, home in zip(hooks, homes, strict=True) if not home.startswith("rankwise.")]


def note_gradients(watcher: Watcher, are_sound: bool) -> None:
    """A backward pass has ended, in which all that went into them has been looked at."""
    for record in list(_records.values()):
        every = _parameters(record.optimizer()) if are_sound else []
        record.reductions = watcher.reductions
        # FSDP calls such hooks itself, out of sight.
        every = [it for it in every if not (it._post_accumulate_grad_hooks and late_hooks(it))]
        record.gradients = {id(it): _stamp(grad) for it in every if (grad := it.grad) is not None}


@uncompiled
def _begin(args: tuple[Any, ...], named: dict[str, Any]) -> "_Step | None":
    if _Step.is_running or (watcher := current()) is None:
        return None
    _enrol(args, named)
    has_closure = any(map(callable, (*args[1:], named.get("closure"))))
    step = _Step(watcher, args[0])
    step.prepare(has_closure)
    _Step.is_running = True
    return step


class _Step:
    is_running = _is_bounded = _is_safe = False

    def __init__(self, watcher: Watcher, optimizer: Optimizer) -> None:
        self._watcher, self._optimizer, self._site = watcher, optimizer, here()
        self._record, self._parameters = _records[id(optimizer)], _parameters(optimizer)
        # `GradScaler` leaves it to a fused optimiser to unscale, and to skip the step.
        self._found_inf: Tensor | None = getattr(optimizer, "found_inf", None)

    def _name(self, index: int) -> str:
        parameter, names = self._parameters[index], self._record.names
        if id(parameter) not in names:
            unnamed = f"parameter {index} of {type(self._optimizer).__name__}"
            names[id(parameter)] = NAMES.of_parameter(parameter) or unnamed
        return names[id(parameter)]

    def prepare(self, has_closure: bool) -> None:
        """A closure has yet to make the gradients."""
        watcher, record = self._watcher, self._record
        if id(self._optimizer) in watcher.actors:
            watcher.end_step()
        if not watcher.actors:
            watcher.follow_group()
        self._is_bounded = adam.is_bounded(self._optimizer, self._parameters)
        self._is_safe = (
            self._is_bounded
            and not (has_closure or self._optimizer._optimizer_step_pre_hooks)
            and record.state == adam.state_stamp(self._optimizer)
        )
        if record.reductions != watcher.reductions:
            record.gradients = {}
        first = watcher.place
        for index, it in enumerate(self._parameters):
            watcher.place = first + 1 + index
            if watcher.shows_all or (record.versions.get(id(it), -1) != version(it) and grade(it)):
                watcher.show_parameter(self._name(index), it, self._site)
                self._is_safe = False
            if has_closure or (gradient := it.grad) is None:
                continue
            stamp = _stamp(gradient)
            if not watcher.shows_all and record.gradients.get(id(it)) == stamp:
                continue
            # All that a deferred mean comes from has been looked at, by the ranks that made it.
            is_open = stamp[1] is None and is_deferred(gradient) and watcher.loss_scale is None
            if watcher.shows_all or not is_open:
                self._check_gradient(index, gradient)

    def _check_gradient(self, index: int, gradient: Tensor) -> None:
        watcher = self._watcher
        if not (found := grade(gradient)) and not watcher.shows_all:
            return
        owner = self._name(index)
        name, seen = f"gradients/{owner}", watcher.last_seen(gradient)
        if not found:
            edges = [f"gradients/{it}" for it in watcher.readers.get(owner, ())]
        else:
            # Under a scaler, the backward pass has reported it and gone on.
            edges = [name] if seen is None or seen.name is None else [name, seen.name]
        is_scaled = self._found_inf is not None and (
            bool(found) or getattr(self._optimizer, "grad_scale", None) is not None
        )
        maker, reads = Maker(owner, "gradient", self._site), [(it, None) for it in edges]
        watcher.report(name, "gradient", maker, gradient, reads, is_scaled=is_scaled)

    @uncompiled
    def finish(self, result: object) -> None:
        watcher, first = self._watcher, self._watcher.place
        is_skipped = self._found_inf is not None and bool(self._found_inf)
        every = [] if is_skipped else list(enumerate(self._parameters))
        # The last to be updated are still in the cache.
        updated = [it for _, it in reversed(every) if it.grad is not None]
        is_sound = are_finite(updated, _SAMPLE_BYTES if self._is_safe else None)
        is_known = self._is_bounded and is_sound and not is_skipped
        self._record.state = adam.state_stamp(self._optimizer) if is_known else object()
        spoilt = () if is_sound else {i for i, it in every if it.grad is not None and grade(it)}
        for index, it in every if spoilt or watcher.shows_all else ():
            if index in spoilt or (watcher.shows_all and it.requires_grad):
                watcher.place = first + 1 + index
                self._report_update(index, it, index in spoilt)
        watcher.place = first + 1 + len(self._parameters)
        self._record.versions = {id(it): version(it) for it in self._parameters}
        watcher.has_update = True
        watcher.actors.add(id(self._optimizer))
        if watcher.actors.issuperset(list(_records)):
            watcher.end_step()

    def _report_update(self, index: int, parameter: Tensor, is_spoilt: bool) -> None:
        name = self._name(index)
        reads: list[Read] = [(f"gradients/{name}", parameter.grad if is_spoilt else None)]
        if is_spoilt and parameter.grad is not None:
            self._check_gradient(index, parameter.grad)
            # Asking `rankwise.optim` for its state would copy all of it.
            state = vars(self._optimizer).get("state", {}).get(parameter, {})
            reads += [(f"its {key} afterwards", it) for key in state for it in leaves(state[key])]
        maker = Maker(name, type(self._optimizer).__name__, self._site)
        self._watcher.report(name, "update", maker, parameter, reads)

    @uncompiled
    def close(self) -> None:
        _Step.is_running = False
