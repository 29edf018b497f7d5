"""FSDP2's reduce-scatter among the shards, and HSDP's all-reduce among the replicas.

FSDP2 tells a custom reduce-scatter nothing of the parameters, and older releases have no custom
all-reduce. So its function that makes both calls is wrapped.
"""

import functools
import inspect
import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor, distribute_tensor

from .. import _groups
from .._errors import ArgumentError
from .._native import ProcessGroup, ScaledSum, spans_hosts
from .compressor import Compressor, find_group, is_compressible, on_host, plain_name
from .residuals import Layout, Residuals


def _groups_of(model: torch.nn.Module) -> list[FSDPParamGroup]:
    found: list[FSDPParamGroup | None] = []
    for state in (it._get_fsdp_state() for it in model.modules() if isinstance(it, FSDPModule)):
        several = getattr(state, "_fsdp_param_groups", None)
        found += [state._fsdp_param_group] if several is None else several
    return [it for it in dict.fromkeys(found) if it is not None]


def _among(mesh_info: object, role: str) -> ProcessGroup | None:
    """The ranks that "shard" or "replicate" a parameter, unless this one is alone."""
    given = getattr(mesh_info, f"{role}_process_group", None)
    return None if given is None else find_group(given)


def _length(parameter: FSDPParam) -> int:
    """That of a shard, with its padding."""
    return parameter.padded_sharded_param_size.numel()


def _unpadded(elements: Tensor, parameter: FSDPParam) -> Tensor:
    shard = elements.view(parameter.padded_sharded_param_size)
    return shard[tuple(map(slice, parameter.sharded_size))]


class Shards(Compressor):
    def __init__(self, compression: str, model: torch.nn.Module) -> None:
        super().__init__(compression)
        self.model, self._scattered, self._replicated = model, Residuals(), Residuals()

    def clear(self) -> None:
        self._scattered.clear()
        self._replicated.clear()

    def _named(self) -> dict[str, FSDPParam]:
        prefixes = {module: f"{name}." * bool(name) for name, module in self.model.named_modules()}
        every = (it for group in _groups_of(self.model) for it in group.fsdp_params)
        return {
            plain_name(prefixes[it._module_info.module] + it._module_info.param_name): it
            for it in every
        }

    def _parameters(self) -> dict[str, Tensor]:
        return {name: it.sharded_param for name, it in self._named().items()}

    def _collect(self, names: list[str]) -> dict[str, Tensor]:
        named = self._named()
        with _groups.as_backend_errors(None):
            return {name: self._owed(named[name]) for name in names}

    def _owed(self, parameter: FSDPParam) -> DTensor:
        length = _length(parameter)
        owed = self._replicated.owed(parameter, 1, length)
        if (shards := _among(parameter.mesh_info, "shard")) and spans_hosts(shards):
            ours = torch.empty_like(owed)
            shards.reduce_scatter(self._scattered.owed(parameter, shards.size, length), ours)
            owed += ours
        if replicas := _among(parameter.mesh_info, "replicate"):
            replicas.all_reduce(owed)
        local = _unpadded(owed, parameter).contiguous()
        like = parameter.sharded_param
        assert isinstance(like, DTensor)
        return DTensor.from_local(
            local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )

    def _distribute(self, owed: Mapping[str, Tensor]) -> None:
        named = self._named()
        for name, values in owed.items():
            parameter = named[name]
            shards, replicas = (_among(parameter.mesh_info, it) for it in ("shard", "replicate"))
            if shards is not None and spans_hosts(shards):
                residuals, rows, row = self._scattered, shards.size, shards.rank
            else:
                residuals, rows, row = self._replicated, 1, 0
            padded = torch.zeros(rows, _length(parameter), dtype=torch.float32, device="cpu")
            _unpadded(padded[row], parameter).copy_(_shard_of(values, parameter.sharded_param))
            residuals.put(parameter, padded, unit=1 if replicas is None else 1 / replicas.size)

    def residual(
        self, is_scattered: bool, layout: Layout, gradients: Tensor, ranks: int, gain: float
    ) -> Tensor | None:
        if not self._has_feedback:
            return None
        residuals, rows = (self._scattered, ranks) if is_scattered else (self._replicated, 1)
        residual = residuals.gather(layout, rows, gain)
        residual.drop_if_outsized(gradients, ranks)
        return residual.values


def _shard_of(values: Tensor, like: Tensor) -> Tensor:
    assert isinstance(like, DTensor)
    mesh, placements = like.device_mesh, like.placements
    if isinstance(values, DTensor):
        if (values.device_mesh, values.placements) == (mesh, placements):
            return values.to_local()
        values = values.full_tensor()
    return distribute_tensor(values, mesh, placements, src_data_rank=None).to_local()


@dataclass
class _ReduceScatter:
    """It marks a group of parameters as compressed. `exact` is the one that they had before."""

    compressor: Shards
    exact: Any

    def allocate(self, *args: object, **named: object) -> Tensor:
        tensor: Tensor = self.exact.allocate(*args, **named)
        return tensor


class _Reduction:
    """The two sums of one group's gradients."""

    def __init__(self, marker: _ReduceScatter, given: dict[str, Any]) -> None:
        self._compressor, self._exact = marker.compressor, marker.exact
        self.allocate = marker.allocate
        self._replicas: dist.ProcessGroup = given["all_reduce_group"]
        self._layout: dict[Hashable, int] = {it: _length(it) for it in given["fsdp_params"]}
        self._factor = given["gradient_divide_factor"]
        _, divisor, _, op = _fsdp_collectives._get_gradient_divide_factors(
            given["reduce_scatter_group"],
            self._replicas,
            given["reduce_dtype"] or given["unsharded_grads"][0].dtype,
            given["device"].type,
            self._factor,
            given.get("force_sum_reduction_for_comms", False),
        )
        # What the gradients get of the all-reduce's inputs.
        self._gain = self._op(op, self._replicas)[1] / (divisor or 1)

    def _op(self, op: object, group: dist.ProcessGroup | None) -> tuple[Any, float]:
        """Ours for FSDP2's, and what it multiplies the sum by."""
        if op == dist.ReduceOp.SUM or group is None:
            return "sum", 1.0
        if op == dist.ReduceOp.AVG:
            return "avg", 1 / group.size()
        return ScaledSum(1 / self._factor), 1 / self._factor

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: object
    ) -> None:
        shards = find_group(group)
        if shards is None or not spans_hosts(shards) or not is_compressible(input_tensor):
            self._exact(output_tensor=output_tensor, input_tensor=input_tensor, group=group, op=op)
            return
        ours, gain = self._op(op, group)
        data, output, gain = on_host(input_tensor), output_tensor.cpu(), gain * self._gain
        residual = self._compressor.residual(True, self._layout, data, shards.size, gain)
        with _groups.as_backend_errors(group):
            shards.reduce_scatter(data, output, ours, self._compressor.compression, residual)
        output_tensor.copy_(output)

    def all_reduce(self, tensors: list[Tensor], options: dist.AllreduceOptions) -> dist.Work | None:
        (data,), replicas = tensors, find_group(self._replicas)
        if replicas is None or not spans_hosts(replicas) or not is_compressible(data):
            return self._replicas.allreduce(tensors, options)
        ours, _ = self._op(options.reduceOp, self._replicas)
        sums = on_host(data)
        residual = self._compressor.residual(False, self._layout, sums, replicas.size, self._gain)
        with _groups.as_backend_errors(self._replicas):
            replicas.all_reduce(sums, ours, self._compressor.compression, residual)
        data.copy_(sums)
        return None


class _Replicas:
    """It passes for their group, also where PyTorch looks that up to log an error."""

    def __init__(self, group: dist.ProcessGroup, reduction: _Reduction) -> None:
        self._group, self.allreduce = group, reduction.all_reduce

    def __getattr__(self, name: str) -> object:
        return getattr(self._group, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._group

    def __hash__(self) -> int:
        return hash(self._group)


@functools.cache
def _wrap_reduction() -> None:
    reduce: Callable[..., object] = _fsdp_param_group.foreach_reduce
    signature = inspect.signature(reduce)

    @functools.wraps(reduce)
    def compressed(*args: object, **named: object) -> object:
        given = signature.bind(*args, **named).arguments
        if isinstance(marker := given["reduce_scatter_comm"], _ReduceScatter):
            given["reduce_scatter_comm"] = reduction = _Reduction(marker, given)
            if (replicas := given["all_reduce_group"]) is not None:
                given["all_reduce_group"] = _Replicas(replicas, reduction)
        return reduce(**given)

    vars(_fsdp_param_group)["foreach_reduce"] = compressed


def _check_room(groups: list[FSDPParamGroup]) -> None:
    """Each rank rounds whole gradients, of a model that may be sharded because it is too large."""
    needed = 0
    for group in groups:
        if (shards := _among(group.mesh_info, "shard")) and spans_hosts(shards):
            here = next(len(it) for it in shards.hosts if shards.rank in it)
            lengths = (_length(it) for it in group.fsdp_params if it.sharded_param.requires_grad)
            needed += here * shards.size * sum(lengths) * torch.float32.itemsize
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory / 2:
        raise ArgumentError(
            f"the residuals would take {needed / 2**30:.1f} GiB of this host's "
            f"{memory / 2**30:.1f} GiB, since each rank has one for the whole model. "
            "Pass feedback=False, or shard within hosts and replicate between them"
        )


def install(model: torch.nn.Module, compression: str, feedback: bool) -> Shards:
    groups: list[Any] = _groups_of(model)
    for group in groups:
        for role in "shard", "replicate":
            _among(group.mesh_info, role)
    if feedback:
        _check_room(groups)
    comms = (it._reduce_scatter_comm for it in groups)
    earlier = (it.compressor for it in comms if isinstance(it, _ReduceScatter))
    compressor = next((it for it in earlier if it.model is model), Shards(compression, model))
    compressor._choose(compression, feedback)
    _wrap_reduction()
    for group in groups:
        comm = group._reduce_scatter_comm
        exact = comm.exact if isinstance(comm, _ReduceScatter) else comm
        # `set_custom_reduce_scatter` does this, but refuses a module with several meshes.
        group._reduce_scatter_comm = _ReduceScatter(compressor, exact)
    return compressor
