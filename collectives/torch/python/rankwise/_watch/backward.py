"""Looks at the loss, and at what each of autograd's nodes gives.

A NaN in a gradient may yet be masked, as by `torch.where`. So the probe is told where each goes,
and stops the job only when one is about to enter a parameter's gradient, before any all-reduce.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _current_graph_task_id
from torch.autograd.graph import Node
from torch.nn import Parameter
from torch.utils.hooks import RemovableHandle

from .._wrapping import surround, uncompiled
from . import optimizers
from .names import NAMES
from .scopes import THREAD, sources
from .sites import Mark, Site, here
from .tensors import are_finite, grade, is_deferred, leaves
from .watcher import Maker, Read, Watcher, current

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
        watcher.passes += 1
        if watcher.loss_scale is None:
            check_loss(watcher, args[0])
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    if compiled is not None and compiled.compiled_autograd_enabled:
        return None
    starts = [it.grad_fn if isinstance(it, Tensor) else it.node for it in args[0]]
    has_graph = args[3] if len(args) > 3 else named.get("create_graph")
    return _Pass(watcher, starts, is_nested, bool(has_graph))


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
                raw = getattr(node, "_raw_" + attribute.removeprefix("_"), None)
                # Hooks, as for offloading or checkpointing, may give each out only once.
                every = raw if isinstance(raw, tuple) else [raw]
                if any(getattr(it, "unpack_hook", None) for it in every):
                    continue
                value = getattr(node, attribute)
            except RuntimeError:
                continue
            label = "the forward pass's " + attribute.removeprefix("_").removeprefix("saved_")
            reads += [(label + f" {i}" * bool(i), it) for i, it in enumerate(leaves(value))]
    return reads


def _owner(leaf: Node) -> str:
    return NAMES.of_parameter(leaf.variable) or "a parameter"  # type: ignore[attr-defined]


class _Pass:
    def __init__(
        self, watcher: Watcher, nodes: list[Any], is_nested: bool, has_graph: bool
    ) -> None:
        self._watcher, self._is_nested, self._has_graph = watcher, is_nested, has_graph
        # A device's nodes run on a thread of its own.
        self._marks, self._site = THREAD.marks, here()
        self._hooks: list[RemovableHandle] = []
        # The leaves whose gradients the program's hooks may yet spoil or mend.
        self._hooked: set[Node] = set()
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
            elif (leaf := node.variable)._backward_hooks or leaf._post_accumulate_grad_hooks:
                self._follow_hooks(node, leaf)

    def _follow_hooks(self, node: Node, leaf: Tensor) -> None:
        """Ours runs after the program's, and before DDP's."""
        if not isinstance(leaf, Parameter):
            return
        if hooks := optimizers.late_hooks(leaf):
            look = partial(self._look_after_hooks, node, hooks[-1])
            self._hooks.append(leaf.register_post_accumulate_grad_hook(look))
        elif hooks := list((leaf._backward_hooks or {}).values()):
            self._hooks.append(
                node.register_prehook(partial(self._look_after_hooks, node, hooks[-1]))
            )
        else:
            return
        self._hooked.add(node)

    @uncompiled
    def _look_after_hooks(
        self, node: Node, hook: object, given: Tensor | tuple[Tensor, ...]
    ) -> None:
        gradient = given[0] if isinstance(given, tuple) else given.grad
        self._watcher.place += 1
        if gradient is None or is_deferred(gradient) or not grade(gradient):
            return
        owner, code = _owner(node), getattr(hook, "__code__", None)
        site = self._site if code is None else (code.co_filename, code.co_firstlineno)
        # An earlier batch may have overflowed under a scaler.
        reads: list[Read] = [(it, None) for it in (*_taints.get(node, ()), f"gradients/{owner}")]
        name, maker = f"gradients/{owner}:hook", Maker(owner, "gradient hook", site)
        self._watcher.report(name, "backward", maker, gradient, reads, is_scaled=True)
        _taints.setdefault(node, []).append(name)
        self._enter(node, name, gradient, site)

    def _enter(self, leaf: Node, name: str, gradient: Tensor, site: Site) -> None:
        """The report `name` is about to enter a parameter's gradient."""
        owner = _owner(leaf)
        maker, reads = Maker(owner, "gradient", site), [(name, None)]
        self._watcher.report(
            f"gradients/{owner}", "gradient", maker, gradient, reads, is_scaled=True
        )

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
        is_last = type(target).__name__ == _LEAF and target not in self._hooked
        if is_last and isinstance(target.variable, Parameter):
            self._enter(target, name, gradient, mark.site)

    @uncompiled
    def finish(self, result: object) -> None:
        if _taints and self._has_graph and self._watcher.loss_scale is not None:
            self._watcher.has_overflow = True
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
