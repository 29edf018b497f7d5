"""Tells the watch `drift` which ranks should have equal parameters, before an optimiser's step.

They are then those of the forward pass, even if the optimiser shares out its results later.
"""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DisableTorchFunction, _DisableTorchDispatch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _native
from .._elastic.collectives import is_routed
from .names import NAMES
from .sites import here
from .tensors import dense, elements
from .watcher import world
from .wrapping import surround, uncompiled


class _Job:
    # Each with the number of times that a `Join` has ended on it.
    models: weakref.WeakKeyDictionary[DistributedDataParallel, int] = weakref.WeakKeyDictionary()
    joins = 0
    # An elastic job's step, and the `id` of each of its parameters.
    step = 0
    elastic: Collection[int] = ()


class _Series:
    """An optimiser's comparisons."""

    def __init__(self) -> None:
        self.replicas = _native.Replicas()
        self.steps, self.joins = 0, _Job.joins
        self.names: dict[int, str] = {}


_series: weakref.WeakKeyDictionary[Optimizer, _Series] = weakref.WeakKeyDictionary()


def install() -> None:
    surround(DistributedDataParallel, "_ddp_init_helper", _enrol)
    surround(DistributedDataParallel, "_sync_final_model", _end_join)
    register_optimizer_step_pre_hook(torch._disable_dynamo(_before_step))


def end_batches(step: int, parameters: Sequence[Tensor]) -> None:
    _Job.step, _Job.elastic = step, frozenset(map(id, parameters))


@uncompiled
def _enrol(args: tuple[Any, ...], named: dict[str, Any]) -> None:
    _Job.models[args[0]] = 0


@uncompiled
def _end_join(args: tuple[Any, ...], named: dict[str, Any]) -> None:
    """The ranks have made different numbers of steps."""
    _Job.models[args[0]] += 1
    _Job.joins += 1


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if (series := _series.get(optimizer)) is None:
        series = _series[optimizer] = _Series()
    series.steps += 1
    step, before = (_Job.step, 0) if is_routed() else (series.steps, series.steps - 1)
    if (group := world()) is not None:
        series.replicas.follow(group, before, series.joins != _Job.joins)
        series.joins = _Job.joins
    elif is_routed():
        # It is catching up with the job.
        return
    if series.replicas.is_due(step):
        _compare(series, optimizer, step)


def _compare(series: _Series, optimizer: Optimizer, step: int) -> None:
    parameters = {id(it): it for group in optimizer.param_groups for it in group["params"]}
    sets = _declared(parameters)
    # These keep any copies alive.
    found: list[tuple[str, str | None, Tensor]] = []
    for index, (key, parameter) in enumerate(parameters.items()):
        replicas = sets.get(key)
        if hasattr(parameter, "placements") and (replicas := _on_mesh(parameter)) is None:
            continue
        if key not in series.names:
            unnamed = f"parameter {index} of {type(optimizer).__name__}"
            series.names[key] = NAMES.of_parameter(parameter) or unnamed
        with DisableTorchFunction(), _DisableTorchDispatch():
            if (tensor := dense(parameter)) is not None:
                found.append(
                    (series.names[key], replicas, tensor if tensor.is_cuda else tensor.cpu())
                )
    for device in {it.device for _, _, it in found if it.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    described = [(name, replicas, elements(it), it.device.index) for name, replicas, it in found]
    series.replicas.compare(step, described, here())


def _declared(parameters: dict[int, Tensor]) -> dict[int, str]:
    """What DDP or `Elastic` keeps equal. It adds a DDP model's frozen ones to `parameters`."""
    if is_routed():
        return dict.fromkeys(_Job.elastic, "elastic")
    sets: dict[int, str] = {}
    for model, joins in list(_Job.models.items()):
        every = {id(it): it for it in model._module_parameters}
        if not every.keys().isdisjoint(parameters):
            ranks = dist.get_process_group_ranks(model.process_group)
            sets |= dict.fromkeys(every, f"{ranks} {joins}")
            parameters |= {key: it for key, it in every.items() if not it.requires_grad}
    return sets


def _on_mesh(parameter: Any) -> str | None:  # noqa: ANN401 (a DTensor)
    """Names the ranks that hold the same shard, unless this is the only one."""
    mesh, place = parameter.device_mesh, parameter.device_mesh.get_coordinate()
    axes = zip(place or (), parameter.placements, strict=False)
    holders = mesh.mesh[tuple(slice(None) if it.is_replicate() else at for at, it in axes)]
    return str(holders.tolist()) if place and holders.numel() > 1 else None
