"""Looks at what goes into each module, and what comes out."""

import sys
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _current_graph_task_id, _get_tracing_state
from torch.nn import Module

from . import backward, lines, optimizers
from .names import NAMES, has_parameters, unwrapped
from .scopes import THREAD, Scope, sources
from .sites import is_program, site_of
from .tensors import leaves
from .watcher import Maker, Read, Watcher, current
from .wrapping import surround, uncompiled


def install() -> None:
    surround(Module, "__call__", _begin)


@uncompiled
def _begin(args: tuple[Any, ...], named: dict[str, Any]) -> "_Call | None":
    watcher = current()
    # What those two work on has no elements, or would show in their results.
    if watcher is None or _get_tracing_state() or _are_functorch_transforms_active():
        return None
    call = _Call(watcher, args[0], sys._getframe(1))
    call.enter([leaf for it in (*args[1:], *named.values()) for leaf in leaves(it)])
    return call


def _caller(wrapper: FrameType) -> FrameType | None:
    """The program's frame that makes a call, unless another module of PyTorch's lies between."""
    ours, frame = wrapper.f_code, wrapper.f_back
    while frame is not None and (code := frame.f_code) is not ours:
        if is_program(code.co_filename):
            return frame
        frame = frame.f_back
    return None


class _Call(Scope):
    def __init__(self, watcher: Watcher, module: Module, wrapper: FrameType) -> None:
        self._watcher, self._outer = watcher, (outer := THREAD.scope)
        is_root = outer.module is None
        is_repeat = _current_graph_task_id() != -1 if is_root else outer.is_repeat
        if is_root:
            THREAD.calls.clear()
            if not is_repeat:
                self._begin_root(module)
        label = name = NAMES.of_module(module, outer.module)
        # A wrapper goes by the name of what it wraps, and is the same call.
        self._is_wrapped = name == outer.name
        if self._is_wrapped:
            label = outer.label
        else:
            THREAD.calls[name] = count = THREAD.calls[name] + 1
            label = name if count == 1 else f"{name}#{count}"
        frame = _caller(wrapper)
        site = outer.site_now() if frame is None else site_of(frame)
        kind = type(unwrapped(module) if module._modules else module).__name__
        super().__init__(module, name, label, kind, site)
        self.is_repeat, self._first_place = is_repeat, watcher.place
        lines.follow(module, frame, is_root)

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
            watcher.report(name, "input", Maker(owner, "input", self.site), tensor)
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
        for index, tensor in enumerate(leaves(result)):
            if (seen := watcher.seen(tensor)) is None:
                seen = watcher.scan(tensor)
            name = f"{self.label}:{index}" if index else self.label
            if (seen.grade or watcher.shows_all) and seen.name != name:
                if not seen.grade:
                    reads = self._link(tensor, name)
                elif seen.name is None:
                    reads = self.explain(watcher, seen.grade)
                else:
                    reads = [(seen.name, None)]
                watcher.report(
                    name, "forward", Maker(self.name, self.kind, self.site), tensor, reads
                )
                seen.name = name
            if seen.grade:
                self._outer.note_taint(name)
            watcher.remember(tensor, seen)
        self._outer.latest = self.label

    def _link(self, tensor: Tensor, name: str) -> list[Read]:
        """The edges that lead to a finite output. Its gradient will be reported too."""
        watcher = self._watcher
        if self.latest is None:
            edges = getattr(self, "_edges", [])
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
