"""Tells the watch `drift` which ranks should have equal parameters, before an optimiser's step.

They are then those of the forward pass, even if the optimiser shares out its results later.
Ranks must count steps alike, so a DDP model counts its own, whichever optimisers there are.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DisableTorchFunction, _DisableTorchDispatch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _native
from .._elastic.collectives import is_routed
from .._wrapping import surround, uncompiled
from .names import NAMES
from .sites import here
from .tensors import dense, elements, is_deferred
from .watcher import world

# Its place in its list, the parameter, and the ranks that should have the same, if that is known.
_Listed = tuple[int, Tensor, str | None]


class _Series:
    """The comparisons of one list of parameters."""

    def __init__(self) -> None:
        self._replicas = _native.Replicas()
        self._names: dict[int, str] = {}
        self.steps = 0
        # Whether the ranks have made different numbers of steps.
        self.is_out_of_step = False

    def step(self, listed: Callable[[], Iterable[_Listed]], number: int | None = None) -> None:
        """`number` is the step's, if the job has one."""
        self.steps = number or self.steps + 1
        if (group := world()) is not None:
            self._replicas.follow(group, 0 if number else self.steps - 1, self.is_out_of_step)
            self.is_out_of_step = False
        if self._replicas.is_due(self.steps):
            self._compare(list(listed()))

    def _name(self, index: int, parameter: Tensor) -> str:
        if id(parameter) not in self._names:
            self._names[id(parameter)] = NAMES.of_parameter(parameter) or f"parameter {index}"
        return self._names[id(parameter)]

    def _compare(self, listed: Sequence[_Listed]) -> None:
        with DisableTorchFunction(), _DisableTorchDispatch():
            held = [(it, plain) for it in listed if (plain := dense(it[1])) is not None]
            held = [(it, plain if plain.is_cuda else plain.cpu()) for it, plain in held]
        for device in {plain.device for _, plain in held if plain.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        described = [
            (self._name(index, it), str(index), ranks, elements(plain), plain.device.index)
            for (index, it, ranks), plain in held
        ]
        self._replicas.compare(self.steps, described, here())


class _Model(_Series):
    """A DDP model's."""

    made: ClassVar[Counter[str]] = Counter()

    def __init__(self, model: DistributedDataParallel) -> None:
        super().__init__()
        self.made[ranks := _ranks(model.process_group)] += 1
        self.number, self.joins = self.made[ranks], 0
        self.parameters = frozenset(map(id, model._module_parameters))
        # Whether a pass has begun that averages the gradients.
        self.has_pass = False
        # The passes with gradients, and their number at each optimiser's last step.
        self.passes = 0
        self._passes_at: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._bypass: _Series | None = None

    def before_step(self, model: DistributedDataParallel, optimizer: Optimizer) -> None:
        """Steps that bypass the wrapper count apart, since a rank may make some alone."""
        last, self._passes_at[optimizer] = self._passes_at.get(optimizer, 0), self.passes
        if self.has_pass:
            self.has_pass, self._bypass = False, None
            self.step(lambda: self._listed(model, ""))
        elif last == self.passes:
            self._bypass = self._bypass or _Series()
            self._bypass.step(lambda: self._listed(model, f"bypassed after {self.steps}"))

    def _listed(self, model: DistributedDataParallel, phase: str) -> Iterable[_Listed]:
        group: dist.ProcessGroup | None = model.process_group
        states: list[Any] = [state for _, state in model._comm_hooks]
        for state in states:
            if hasattr(state, "start_localSGD_iter"):
                group = state.subgroup if state.post_local_gradient_allreduce else None
        if group is not None:
            ranks = f"{_ranks(group)} {self.number} {self.joins} {phase}"
            for index, it in enumerate(model._module_parameters):
                yield index, it, ranks


class _Others(_Series):
    """That of an optimiser's parameters outside DDP."""

    def __init__(self) -> None:
        super().__init__()
        self._trained: set[int] = set()

    def listed(self, parameters: Sequence[Tensor]) -> Iterable[_Listed]:
        for index, it in enumerate(parameters):
            if hasattr(it, "placements"):
                if (ranks := _on_mesh(it)) is not None:
                    yield index, it, ranks
            # Until it has a gradient, weight decay changes it alike on all ranks, replica or not.
            elif id(it) in self._trained or _is_nonzero(it.grad):
                self._trained.add(id(it))
                yield index, it, None


_models: weakref.WeakKeyDictionary[DistributedDataParallel, _Model] = weakref.WeakKeyDictionary()
_others: weakref.WeakKeyDictionary[Optimizer, _Others] = weakref.WeakKeyDictionary()
_jobs: weakref.WeakKeyDictionary[object, _Series] = weakref.WeakKeyDictionary()


def install() -> None:
    surround(DistributedDataParallel, "_ddp_init_helper", _enrol)
    surround(DistributedDataParallel, "_post_forward", _note_pass)
    surround(DistributedDataParallel, "_sync_final_model", _end_join)
    register_optimizer_step_pre_hook(torch._disable_dynamo(_before_step))


def end_batches(job: object, step: int, parameters: Sequence[Tensor]) -> None:
    """A rank with no group is still catching up with its elastic job."""
    if world() is not None:
        series = _jobs.get(job) or _jobs.setdefault(job, _Series())
        series.step(lambda: ((index, it, "all") for index, it in enumerate(parameters)), step)


@uncompiled
def _enrol(args: tuple[Any, ...], named: dict[str, Any]) -> None:
    if args[0] not in _models:
        _models[args[0]] = _Model(args[0])


@uncompiled
def _note_pass(args: tuple[Any, ...], named: dict[str, Any]) -> None:
    if (series := _models.get(args[0])) is not None and torch.is_grad_enabled():
        series.passes += 1
        series.has_pass |= args[0].require_backward_grad_sync


@uncompiled
def _end_join(args: tuple[Any, ...], named: dict[str, Any]) -> None:
    if (series := _models.get(args[0])) is not None:
        series.joins, series.is_out_of_step = series.joins + 1, True


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if is_routed():
        return
    rest = [it for group in optimizer.param_groups for it in group["params"]]
    for model, series in list(_models.items()):
        count, rest = len(rest), [it for it in rest if id(it) not in series.parameters]
        if len(rest) < count:
            series.before_step(model, optimizer)
    if rest:
        others = _others.get(optimizer) or _others.setdefault(optimizer, _Others())
        others.step(lambda: others.listed(rest))


def _ranks(group: dist.ProcessGroup) -> str:
    return str(dist.get_process_group_ranks(group))


def _is_nonzero(gradient: Tensor | None) -> bool:
    if gradient is None or is_deferred(gradient):
        return gradient is not None
    with DisableTorchFunction(), _DisableTorchDispatch():
        return (plain := dense(gradient)) is not None and bool(plain.any())


def _on_mesh(parameter: Any) -> str | None:  # noqa: ANN401 (a DTensor)
    """Names the ranks that hold the same shard, unless this is the only one."""
    mesh, place = parameter.device_mesh, parameter.device_mesh.get_coordinate()
    axes = zip(place or (), parameter.placements, strict=False)
    holders = mesh.mesh[tuple(slice(None) if it.is_replicate() else at for at, it in axes)]
    return str(holders.tolist()) if place and holders.numel() > 1 else None
