"""Looks at a rank's share of the program's collectives, after which others have its NaN."""

import inspect
import sys
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._wrapping import surrounded, uncompiled
from .scopes import THREAD
from .sites import here
from .tensors import leaves
from .watcher import Maker, Read, Watcher, existing

# The positions of each one's share and result.
_COLLECTIVES = {
    **dict.fromkeys(("all_reduce", "broadcast", "reduce"), (0, 0)),
    **dict.fromkeys(("all_gather", "all_gather_into_tensor", "all_gather_single"), (1, 0)),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"), (1, 0)),
    **dict.fromkeys(("all_to_all", "all_to_all_single", "scatter"), (1, 0)),
    **dict.fromkeys(("gather", "gather_into_tensor", "gather_single"), (0, 1)),
}
# These move parameters and gradients, which are looked at elsewhere, or call one under a new name.
_PASSED_OVER = ("torch.distributed.fsdp.", "torch.distributed.distributed_c10d", "rankwise.")


def install() -> None:
    for kind in _COLLECTIVES if dist.is_available() else ():
        if (original := getattr(dist.distributed_c10d, kind, None)) is not None:
            names = tuple(inspect.signature(original).parameters)
            watched = surrounded(original, partial(_begin, kind, names))
            for module in dist, dist.distributed_c10d:
                vars(module)[kind] = watched


@uncompiled
def _begin(
    kind: str, names: tuple[str, ...], args: tuple[Any, ...], named: dict[str, Any]
) -> "_Receipt | None":
    if (watcher := existing()) is None:
        return None
    is_sum = kind == "all_reduce"
    if not is_sum and sys._getframe(2).f_globals.get("__name__", "").startswith(_PASSED_OVER):
        return None
    given = dict(zip(names, args, strict=False)) | named
    shares, results = (leaves(given.get(names[it])) for it in _COLLECTIVES[kind])
    if not (shares or results):
        return None
    watcher.place += 1
    watcher.reductions += is_sum
    if kind == "broadcast":
        shares, results = (shares, []) if _is_source(given) else ([], results)
    scope = THREAD.scope
    maker = Maker(scope.name, kind, here())
    name = f"{scope.label}:{kind}:{maker.site[1]}"
    for index, share in enumerate(shares):
        _send(watcher, share, name + f":{index}" * bool(index), maker, given.get("op"))
    for index, it in enumerate(results):
        if not is_sum:
            watcher.forget(it)
        if is_sum or given.get("async_op"):
            watcher.expect(it, f"{name}:result{index}", maker)
    return None if is_sum or given.get("async_op") else _Receipt(watcher, results, name, maker)


def _is_source(given: dict[str, Any]) -> bool:
    if (source := given.get("src")) is not None:
        return bool(source == dist.get_rank())
    return given.get("group_src") == dist.get_rank(given.get("group"))


def _send(watcher: Watcher, share: Tensor, name: str, maker: Maker, op: object) -> None:
    last, seen, scope = watcher.seen(share), watcher.scan(share), THREAD.scope
    if not seen.grade:
        return
    if last is not None and last.grade and last.name is not None:
        reads: list[Read] = [(last.name, None)]
    else:
        reads = scope.explain(watcher, seen.grade, share)
    # An infinity is how a rank abstains from these.
    is_mask = op is not None and (op == dist.ReduceOp.MIN or op == dist.ReduceOp.MAX)
    seen.name, is_scaled = name, watcher.has_backward
    watcher.report(name, "reduction", maker, share, reads, is_mask=is_mask, is_scaled=is_scaled)
    watcher.remember(share, seen)
    scope.note_taint(name)


class _Receipt:
    def __init__(self, watcher: Watcher, results: list[Tensor], name: str, maker: Maker) -> None:
        self._watcher, self._results, self._name, self._maker = watcher, results, name, maker

    @uncompiled
    def finish(self, result: object) -> None:
        for index, it in enumerate(self._results):
            self._watcher.receive(it, f"{self._name}:result{index}", self._maker)

    @uncompiled
    def close(self) -> None:
        pass
