"""Routes the default group's reductions, broadcast and barrier through the job."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._native import ElasticRank
from .spans import plain, span

_OPS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.PRODUCT: "product",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}

Call = Callable[[ElasticRank], None]
# Makes a call on the job, and says whether a rank that is outside may skip it.
Runner = Callable[[Call, bool], None]

_runner: Runner | None = None


def route(runner: Runner | None) -> None:
    global _runner
    _runner = runner
    _install()


def is_routed() -> bool:
    """Whether an elastic job is under way."""
    return _runner is not None


def _in_place(tensor: torch.Tensor, call: Callable[[ElasticRank, Any], None]) -> Call:
    def run(rank: ElasticRank) -> None:
        target = tensor.detach()
        data = plain(target)
        call(rank, span(data))
        if data is not target:
            target.copy_(data)

    return run


def _describe(name: str, args: tuple[Any, ...]) -> tuple[Call, list[torch.Tensor]] | None:
    """None for the forms that `torch.distributed`'s own functions don't use."""
    if name == "barrier":
        return ElasticRank.barrier, []
    if len(args) != 2 or not isinstance(args[0], list) or len(args[0]) != 1:
        return None
    (tensor,), options = args
    if tensor.layout != torch.strided:
        return None
    if isinstance(options, c10d.BroadcastOptions):
        return _in_place(tensor, lambda rank, it: rank.broadcast(it, options.rootRank)), [tensor]
    is_reduction = isinstance(options, c10d.AllreduceOptions | c10d.ReduceOptions)
    if not is_reduction or options.reduceOp.op not in _OPS:
        return None
    op = _OPS[options.reduceOp.op]
    output = tensor.clone() if name == "reduce" and options.rootRank != dist.get_rank() else tensor
    return _in_place(output, lambda rank, it: rank.all_reduce(it, op)), [tensor]


def _routed(name: str, method: Callable[..., object]) -> Callable[..., object]:
    def call(group: dist.ProcessGroup, *args: object, **named: object) -> object:
        is_ours = _runner is not None and group is dist.group.WORLD
        if _runner is None or not is_ours or not (described := _describe(name, args)):
            return method(group, *args, **named)
        _runner(described[0], name != "broadcast")
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(described[1])
        return c10d._create_work_from_future(future)

    return call


@functools.cache
def _install() -> None:
    for name in "allreduce", "barrier", "broadcast", "reduce":
        setattr(dist.ProcessGroup, name, _routed(name, getattr(dist.ProcessGroup, name)))
