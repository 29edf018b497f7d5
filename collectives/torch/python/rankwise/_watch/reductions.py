"""Looks at a rank's share of the program's own all-reduces, after which all ranks have its NaN."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .scopes import THREAD
from .sites import here
from .tensors import leaves
from .watcher import Maker, Read, existing
from .wrapping import surrounded, uncompiled


def install() -> None:
    if dist.is_available():
        watched = surrounded(dist.distributed_c10d.all_reduce, _begin)
        for module in dist, dist.distributed_c10d:
            vars(module)["all_reduce"] = watched


@uncompiled
def _begin(args: tuple[Any, ...], named: dict[str, Any]) -> None:
    share = args[0] if args else named.get("tensor")
    if (watcher := existing()) is None or not isinstance(share, Tensor) or not leaves(share):
        return
    watcher.place += 1
    watcher.reductions += 1
    last, seen = watcher.seen(share), watcher.scan(share)
    if not seen.grade:
        return
    scope, site = THREAD.scope, here()
    if last is not None and last.grade and last.name is not None:
        reads: list[Read] = [(last.name, None)]
    else:
        reads = scope.explain(watcher, seen.grade, share)
    op = args[1] if len(args) > 1 else named.get("op")
    # An infinity is how a rank abstains from these.
    is_mask = op is not None and (op == dist.ReduceOp.MIN or op == dist.ReduceOp.MAX)
    seen.name, maker = f"{scope.label}:all_reduce:{site[1]}", Maker(scope.name, "all_reduce", site)
    is_scaled = watcher.has_backward
    watcher.report(
        seen.name, "reduction", maker, share, reads, is_mask=is_mask, is_scaled=is_scaled
    )
    watcher.remember(share, seen)
    scope.note_taint(seen.name)
