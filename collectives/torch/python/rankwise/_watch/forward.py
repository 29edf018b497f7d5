"""Looks at what goes into each module, and what comes out."""

import sys
import weakref
from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _current_graph_task_id, _get_tracing_state
from torch.nn import Module

from .._wrapping import surround, uncompiled
from . import backward, lines, optimizers
from .names import NAMES, has_parameters, unwrapped
from .scopes import THREAD, Scope, sources
from .sites import is_program, site_of
from .tensors import leaves
from .watcher import Maker, Read, Watcher, current

# A module's class, name and kind, and whether its `forward` is the program's.
_Description = tuple[type, str, str, bool, object]
_descriptions: dict[int, _Description] = {}


def install() -> None:
    surround(Module, "__call__", _begin)


@uncompiled
def _begin(args: tuple[Any, ...], named: dict[str, Any]) -> "_Call | None":
    watcher = current()
    # What those two work on has no elements, or would show in their results.
    if watcher is None or _get_tracing_state() or _are_functorch_transforms_active():
        return None
    call = _Call(watcher, args[0])
    call.arguments = args, named
    call.enter(leaves(args[1]) if len(args) == 2 and not named else _inputs(args[1:], named))
    return call


def _inputs(args: tuple[Any, ...], named: dict[str, Any]) -> list[Tensor]:
    return [leaf for it in (*args, *named.values()) if it is not None for leaf in leaves(it)]


def _caller(wrapper: FrameType) -> FrameType | None:
    """The program's frame that makes a call, unless another module of PyTorch's lies between."""
    ours, frame = wrapper.f_code, wrapper.f_back
    while frame is not None and (code := frame.f_code) is not ours:
        if is_program(code.co_filename):
            return frame
        frame = frame.f_back
    return None


def _describe(module: Module, caller: Module | None) -> _Description:
    key, kind = id(module), type(module)
    name, is_program = NAMES.of_module(module, caller), lines.follow_class(kind)
    reference = weakref.ref(module, partial(_descriptions.pop, key))
    _descriptions[key] = found = kind, name, type(unwrapped(module)).__name__, is_program, reference
    return found


class _Call(Scope):
    _edges: Sequence[str] = ()

    def __init__(self, watcher: Watcher, module: Module) -> None:
        self._watcher, self._outer, self.module = watcher, (outer := THREAD.scope), module
        if is_root := outer.module is None:
            THREAD.calls.clear()
            self.is_repeat = _current_graph_task_id() != -1
            if not self.is_repeat:
                self._begin_root(module)
            self._first_place, self._has_gradients = watcher.place, torch.is_grad_enabled()
        elif outer.is_repeat:
            self.is_repeat = True
        # FSDP and lazy modules change their class.
        if (found := _descriptions.get(id(module))) is None or found[0] is not type(module):
            found = _describe(module, outer.module)
        _, name, self.kind, self.is_program, _ = found
        self.name = name
        if name == outer.name:
            # A wrapper goes by the name of what it wraps, and is the same call.
            self.label = outer.label
        else:
            calls = THREAD.calls
            calls[name] = count = calls.get(name, 0) + 1
            self.label = name if count == 1 else f"{name}#{count}"
        if outer.is_program and (frame := _caller(sys._getframe(2))) is not None:
            self.site = site_of(frame)
            lines.follow_callers(frame, is_root)
        else:
            self.site = outer.site_now()

    def _begin_root(self, module: Module) -> None:
        watcher = self._watcher
        watcher.begin_pass()
        if not has_parameters(module):
            return
        watcher.follow_group()
        # With no optimiser, a step lasts until its model is called again.
        is_over = watcher.has_backward or not torch.is_grad_enabled()
        if is_over and id(module) in watcher.actors and not optimizers.exist():
            watcher.end_step()
        watcher.actors.add(id(module))

    def enter(self, inputs: list[Tensor]) -> None:
        watcher, outer = self._watcher, self._outer
        if not self.is_repeat:
            watcher.place += 1
            self.inputs = inputs
            for index, tensor in enumerate(inputs):
                name = f"{self.label}:input{index}"
                if outer.module is None and tensor.grad_fn is None:
                    self._feed(tensor, name, f"input {index} of {self.name}")
                else:
                    outer.look(watcher, tensor, name, self.site)
            if watcher.shows_all:
                for name, parameter in self._own_parameters():
                    watcher.show_parameter(name, parameter, self.site)
                self._edges = [name for it in inputs for name in sources(watcher, it)]
                if not self._edges and outer.latest is not None and outer.module is not None:
                    self._edges = [outer.latest]
        THREAD.scope = self
        THREAD.marks.add(self.label, self.name, self.site)

    def _feed(self, tensor: Tensor, name: str, owner: str) -> None:
        """The program may have refilled it behind PyTorch's back, so it is looked at every time."""
        watcher = self._watcher
        last, seen = watcher.seen(tensor), watcher.scan(tensor)
        if last is not None and last.grade == seen.grade and last.name is not None:
            return
        if seen.grade or watcher.shows_all:
            seen.name = name
            reads = watcher.received(tensor) if seen.grade else []
            watcher.report(name, "input", Maker(owner, "input", self.site), tensor, reads)
        watcher.remember(tensor, seen)

    def _own_parameters(self) -> list[tuple[str, Tensor]]:
        assert self.module is not None
        prefix = NAMES.prefix(self.module)
        return [
            (prefix + name, it) for name, it in self.module._parameters.items() if it is not None
        ]

    @uncompiled
    def finish(self, result: object) -> None:
        if self.is_repeat:
            return
        watcher = self._watcher
        watcher.place += 1
        self.line = None
        for index, tensor in enumerate(outputs := leaves(result)):
            if (seen := watcher.seen(tensor)) is None:
                seen = watcher.scan(tensor, self._outer.is_program)
                # One that has changed in place is explained by what it held before.
                reads = self.explain(watcher, seen.grade) if seen.grade else []
                watcher.remember(tensor, seen)
            else:
                reads = [] if seen.name is None else [(seen.name, None)]
            if not (seen.grade or watcher.shows_all):
                continue
            if seen.name != (name := f"{self.label}:{index}" if index else self.label):
                if not seen.grade:
                    reads = self._link(tensor, name)
                watcher.report(
                    name,
                    "forward",
                    Maker(self.name, self.kind, self.site),
                    tensor,
                    reads,
                    passes_missing=bool(seen.grade) and self._passes_missing(tensor),
                    is_by_product=bool(seen.grade) and self._is_by_product(tensor, outputs),
                )
                seen.name = name
            if seen.grade:
                self._outer.note_taint(name)
        self._outer.latest = self.label

    def _is_model(self) -> bool:
        """Nothing else may ever look at its prediction."""
        assert self.module is not None
        return self._outer.module is None and has_parameters(self.module)

    def _passes_missing(self, output: Tensor) -> bool:
        """Whether later code may yet deal with a NaN that was fed."""
        assert self.module is not None
        if any(output is it for it in self.inputs):
            return True
        # No mask would keep it out of the gradient of such a layer's weight.
        is_layer = not self.is_program and len(self.module._parameters) > 0
        return not (self._is_model() or (is_layer and output.requires_grad))

    def _is_by_product(self, output: Tensor, outputs: list[Tensor]) -> bool:
        """Whether it has no gradient in training. If it matters, it will show in what has one."""
        root = self
        while isinstance(root._outer, _Call):
            root = root._outer
        if output.requires_grad or not root._has_gradients:
            return False
        return not self._is_model() or any(it.requires_grad for it in outputs)

    def _link(self, tensor: Tensor, name: str) -> list[Read]:
        """The edges that lead to a finite output. Its gradient will be reported too."""
        watcher = self._watcher
        if self.latest is None:
            edges = list(self._edges)
        else:
            edges = sources(watcher, tensor) or [self.latest]
        edges = edges + [it for it, _ in self._own_parameters()]
        for edge in edges:
            watcher.readers.setdefault(edge, {})[name] = None
        if tensor.grad_fn is not None:
            watcher.nodes[tensor.grad_fn._sequence_nr()] = name
            maker = Maker(self.name, self.kind, self.site)
            tensor.register_hook(partial(backward.show_gradient, watcher, name, maker))
        return [(it, None) for it in edges]

    @uncompiled
    def close(self) -> None:
        THREAD.scope = outer = self._outer
        if outer.module is None:
            if outer.line is None:
                outer.site = self.site
            # One rank may evaluate alone, and must then keep in step with the others.
            if not self.is_repeat and not torch.is_grad_enabled():
                self._watcher.place = self._first_place
        THREAD.marks.add(outer.label, outer.name, outer.site_now())
