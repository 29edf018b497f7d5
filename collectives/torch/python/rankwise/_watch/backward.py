"""Looks at the loss, and at what each of autograd's nodes gives.

A NaN in a gradient may yet be masked, as by `torch.where`. So the probe is told where each goes,
and stops the job only when one is about to enter a parameter's gradient, before any all-reduce.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _current_graph_task_id
from torch.autograd.graph import Node
from torch.nn import Parameter
from torch.utils.hooks import RemovableHandle

from . import optimizers
from .names import NAMES
from .scopes import THREAD, sources
from .sites import Mark, here
from .tensors import are_finite, grade, leaves
from .watcher import Maker, Read, Watcher, current
from .wrapping import surround, uncompiled

# Each hands its one gradient on with all of its values and no others, so it needs no look.
_VIEWS = frozenset(
    f"{name}Backward{number}"
    for name in (
        *("Alias", "Clone", "Permute", "ReshapeAlias", "Select", "Slice", "Squeeze", "T"),
        *("Transpose", "UnsafeView", "Unsqueeze", "View"),
    )
    for number in range(3)
)
# These make nothing that is not finite, and may mask it. They need a look only once they get some.
_FILTERS = frozenset(
    f"{name}Backward0" for name in ("Cat", "MaskedFill", "Neg", "Relu", "Split", "Unbind", "Where")
)
_UNWATCHED = _VIEWS | _FILTERS
_LEAF = "AccumulateGrad"

# The reports of the gradients that are not finite, by the node that they go to.
_taints: dict[Node, list[str]] = {}


def install() -> None:
    surround(torch.autograd, "_engine_run_backward", _begin)


@uncompiled
def _begin(args: tuple[Any, ...], named: dict[str, Any]) -> "_Pass | None":
    if (watcher := current()) is None or _are_functorch_transforms_active():
        return None
    is_nested = _current_graph_task_id() != -1
    if not is_nested:
        watcher.begin_pass()
        watcher.has_backward = True
        if watcher.loss_scale is None:
            check_loss(watcher, args[0])
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    if compiled is not None and compiled.compiled_autograd_enabled:
        return None
    starts = [it.grad_fn if isinstance(it, Tensor) else it.node for it in args[0]]
    return _Pass(watcher, starts, is_nested)


def check_loss(watcher: Watcher, losses: object) -> None:
    scope, site = THREAD.scope, here()
    watcher.place += 1
    for index, loss in enumerate(it for it in leaves(losses) if it.requires_grad):
        seen, name = watcher.seen(loss) or watcher.scan(loss), f"loss:{index}" if index else "loss"
        if seen.grade and seen.name is None:
            reads = scope.explain(watcher, seen.grade, loss)
        elif seen.grade or watcher.shows_all:
            reads = [(it, None) for it in sources(watcher, loss)]
        else:
            continue
        watcher.report(name, "loss", Maker("the loss", "loss", site), loss, reads)


def _saved(node: Node) -> list[Read]:
    """What it has kept of the forward pass, as far as that can still be had."""
    reads: list[Read] = []
    for attribute in dir(node):
        if attribute.startswith("_saved_") or attribute == "saved_tensors":
            try:
                value = getattr(node, attribute)
            except RuntimeError:
                # Checkpointing gives each out only once.
                continue
            label = "the forward pass's " + attribute.removeprefix("_").removeprefix("saved_")
            reads += [(label + f" {i}" * bool(i), it) for i, it in enumerate(leaves(value))]
    return reads


class _Pass:
    def __init__(self, watcher: Watcher, nodes: list[Any], is_nested: bool) -> None:
        self._watcher, self._is_nested = watcher, is_nested
        # A device's nodes run on a thread of its own.
        self._marks, self._site = THREAD.marks, here()
        self._hooks: list[RemovableHandle] = []
        visited, look = {None}, self._look
        while nodes:
            if (node := nodes.pop()) in visited:
                continue
            visited.add(node)
            if (kind := type(node).__name__) != _LEAF:
                for it, _ in node.next_functions:
                    nodes.append(it)
                if kind not in _UNWATCHED:
                    self._hooks.append(node.register_hook(look))

    @uncompiled
    def _look(self, gives: tuple[Tensor | None, ...], takes: tuple[Tensor | None, ...]) -> None:
        self._watcher.place += 1
        # A sum hands on the tensor that it has got.
        known = takes[0] if takes and not _taints else None
        if are_finite([it for it in gives if it is not known]):
            return
        for index, gradient in enumerate(gives):
            if gradient is not None and grade(gradient):
                self._report(index, gradient, takes)

    def _report(self, index: int, gradient: Tensor, takes: tuple[Tensor | None, ...]) -> None:
        watcher, node = self._watcher, torch._C._current_autograd_node()
        unmarked = Mark("loop", "the training loop", self._site), 0
        mark, order = self._marks.find(node._sequence_nr()) or unmarked
        kind = type(node).__name__
        name = f"gradients/{mark.label}:{kind}:{mark.site[1]}:{order}:{index}"
        reads: list[Read] = [(it, None) for it in _taints.get(node, ())]
        if not reads:
            reads = [
                ("its output's gradient" + f" {i}" * bool(i), it) for i, it in enumerate(takes)
            ]
            reads += _saved(node)
        maker = Maker(mark.owner, kind, mark.site)
        watcher.report(name, "backward", maker, gradient, reads, is_scaled=True)

        target: Any = node.next_functions[index][0]
        while target is not None:
            if type(target).__name__ in _FILTERS and target not in _taints:
                self._hooks.append(target.register_hook(self._look))
            _taints.setdefault(target, []).append(name)
            if type(target).__name__ not in _VIEWS:
                break
            target = target.next_functions[0][0]
        if type(target).__name__ == _LEAF and isinstance(target.variable, Parameter):
            owner = NAMES.of_parameter(target.variable) or "a parameter"
            maker, reads = Maker(owner, "gradient", mark.site), [(name, None)]
            watcher.report(f"gradients/{owner}", "gradient", maker, gradient, reads, is_scaled=True)

    @uncompiled
    def finish(self, result: object) -> None:
        if not self._is_nested:
            optimizers.note_gradients(self._watcher, are_sound=not _taints)

    @uncompiled
    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if not self._is_nested:
            _taints.clear()


@uncompiled
def show_gradient(watcher: Watcher, output: str, maker: Maker, gradient: Tensor | None) -> None:
    """Reports the gradient of a module's output."""
    if gradient is None or torch.compiler.is_compiling():
        return
    edges = _taints.get(torch._C._current_autograd_node())
    edges = edges or [f"gradients/{it}" for it in watcher.readers.get(output, ())] or ["loss"]
    reads: list[Read] = [(it, None) for it in edges]
    watcher.report(f"gradients/{output}", "backward", maker, gradient, reads, is_scaled=True)
