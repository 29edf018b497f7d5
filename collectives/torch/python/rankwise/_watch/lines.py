"""Looks at the variables that the program's own statements assign, between modules and in the loss.

It follows only the `forward` methods of the program's modules, and the functions that call a model.
Python has the means from 3.12 on. Without them a finding names the module and a nearby call.
"""

import ast
import functools
import inspect
import linecache
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _get_tracing_state
from torch._C._autograd import _get_sequence_nr
from torch.compiler import is_compiling
from torch.nn import Module, Parameter

from .._wrapping import uncompiled
from .scopes import THREAD, Line, Scope
from .sites import is_program, program_frame
from .tensors import leaves
from .watcher import Watcher, existing

_monitoring: Any = getattr(sys, "monitoring", None)
# Those that Python has set aside for no kind of tool.
_TOOLS = (4, 3)
# How many of the functions around a model's call are followed.
_CALLERS = 3
# A statement outside modules that has run this often with no part in the loss is left alone.
_MOST_IDLE_RUNS = 100


class _Statement:
    def __init__(self, file: str, line: int, parts: list[ast.AST]) -> None:
        self.site = file, line
        names = [it for it in parts if isinstance(it, ast.Name)]
        self.names = tuple(dict.fromkeys(it.id for it in names))
        updated = [it.target for it in parts if isinstance(it, ast.AugAssign)]
        self.reads = {it.id for it in names if isinstance(it.ctx, ast.Load) or it in updated}
        self.attributes = {it.attr for it in parts if isinstance(it, ast.Attribute)}
        self.is_mask = any(map(_is_infinity, parts))
        # New memory holds anything.
        self.is_blank = any("empty" in getattr(it, "attr", "").split("_") for it in parts)
        # None once it has had a part.
        self.idle_runs: int | None = 0
        # Whether it has come after one that has a part, which only its start ends.
        self.is_needed = False


def _is_infinity(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str) and node.value.lower().lstrip("+-") in (
            "inf",
            "infinity",
        )
    return "inf" in (getattr(node, "attr", None), getattr(node, "id", None))


def _parts(node: ast.AST) -> Iterator[ast.AST]:
    """A statement's nodes, without those of the statements in it."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt | ast.excepthandler | ast.match_case):
            yield from _parts(child)


@functools.cache
def _statements(file: str) -> dict[int, _Statement]:
    """The one that each line belongs to."""
    found: dict[int, _Statement] = {}
    try:
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.stmt):
                parts = list(_parts(node))
                last = max((getattr(it, "end_lineno", 0) for it in parts[1:]), default=0)
                statement = _Statement(file, node.lineno, parts)
                found |= dict.fromkeys(range(node.lineno, max(last, node.lineno) + 1), statement)
    except (SyntaxError, ValueError, RecursionError):
        # The file has been edited since it was loaded, or is a notebook's cell.
        return {}
    return found


@functools.cache
def _tool() -> int | None:
    free = [it for it in _TOOLS if _monitoring is not None and _monitoring.get_tool(it) is None]
    if not free:
        return None
    _monitoring.use_tool_id(free[0], "rankwise")
    _monitoring.register_callback(free[0], _monitoring.events.LINE, _on_line)
    _monitoring.register_callback(free[0], _monitoring.events.PY_RETURN, _on_return)
    return free[0]


# By `id`, since hashing code takes long.
_followed: dict[int, tuple[object, dict[int, _Statement]]] = {}


def _follow_code(code: CodeType) -> None:
    if id(code) in _followed or (tool := _tool()) is None:
        return
    statements = _statements(code.co_filename) if is_program(code.co_filename) else {}
    # `torch.compile` makes code all the time, and tidies up when that goes.
    forget = functools.partial(_followed.pop, id(code))
    _followed[id(code)] = weakref.ref(code, forget), statements
    if statements:
        events = _monitoring.events.LINE | _monitoring.events.PY_RETURN
        _monitoring.set_local_events(tool, code, events)


def follow_class(kind: type[Module]) -> bool:
    """Follows its `forward` if that is the program's, and says whether it is."""
    forward: Any = inspect.getattr_static(kind, "forward", None)
    if not (inspect.isfunction(forward) and inspect.isfunction(forward := inspect.unwrap(forward))):
        return False
    _follow_code(forward.__code__)
    return is_program(forward.__code__.co_filename)


def follow_callers(caller: FrameType | None, is_root: bool) -> None:
    for _ in range(_CALLERS if is_root else 1):
        if caller is None:
            break
        _follow_code(caller.f_code)
        caller = program_frame(caller.f_back) if is_root and caller.f_back else None


class _Run(Line):
    __slots__ = ("before", "first_node", "outer", "passes", "statement")

    def __init__(
        self, statement: _Statement, frame: FrameType, outer: Line | None, passes: int
    ) -> None:
        self.before = before = _variables(frame, statement.names)
        values = {name: it for name, it in before.items() if name in statement.reads}
        super().__init__(statement.site, values, statement.is_mask, statement.attributes)
        self.statement, self.first_node, self.passes = statement, _get_sequence_nr(), passes
        self.outer: Line | None = outer

    def end(self, watcher: Watcher, scope: Scope, frame: FrameType, result: object) -> None:
        statement = self.statement
        if scope.module is None:
            # What has no gradient is a metric, say, and may be NaN.
            if _get_sequence_nr() == self.first_node:
                if statement.idle_runs is not None:
                    statement.idle_runs += 1
                return
            statement.idle_runs = None
        watcher.place += 1
        if statement.is_blank:
            return
        scope.line = self
        made = [("result", result)] if result is not None else []
        for name, value in _variables(frame, statement.names).items():
            is_new = value is not self.before.get(name)
            # It may have been changed in place.
            if is_new or watcher.has_changed(value):
                made.append((name, value))
        for name, value in made:
            for index, tensor in enumerate(leaves(value)):
                is_input = scope.module is None and tensor.grad_fn is None
                if not (is_input or watcher.seen(tensor) or isinstance(tensor, Parameter)):
                    label = f"{scope.label}:{name}:{self.site[1]}" + f":{index}" * bool(index)
                    scope.look(watcher, tensor, label, self.site)


def _variables(frame: FrameType, names: tuple[str, ...]) -> dict[str, object]:
    own, shared = frame.f_locals, frame.f_globals
    return {it: own[it] if it in own else shared.get(it) for it in names}


def _is_eager() -> bool:
    return not (is_compiling() or _get_tracing_state() or _are_functorch_transforms_active())


@uncompiled
def _on_line(code: CodeType, number: int) -> object:
    scope, statement = THREAD.scope, _followed[id(code)][1].get(number)
    is_outside = scope.module is None
    if is_outside and not scope.frames and not torch.is_grad_enabled():
        return None
    if (watcher := existing()) is None or not _is_eager():
        return None
    frame = sys._getframe(1)
    if scope.frames is None:
        scope.frames = {}
    run: _Run | None = scope.frames.get(id(frame))
    # After a backward pass it is the loop's next turn, if all lines between are left alone.
    if run is not None and run.statement is statement and run.passes == watcher.passes:
        return None
    outer = _end(watcher, scope, frame, None)
    if statement is None or (is_outside and not torch.is_grad_enabled()):
        return None
    if is_outside and statement.idle_runs is not None and not statement.is_needed:
        statement.is_needed = run is not None and run.statement.idle_runs is None
        if statement.idle_runs > _MOST_IDLE_RUNS and not statement.is_needed:
            return _monitoring.DISABLE
    scope.frames[id(frame)] = scope.line = _Run(statement, frame, outer, watcher.passes)
    THREAD.marks.add(scope.label, scope.name, statement.site)
    return None


@uncompiled
def _on_return(code: CodeType, offset: int, result: object) -> None:
    if (scope := THREAD.scope).frames and (watcher := existing()) is not None and _is_eager():
        _end(watcher, scope, sys._getframe(1), result)
        THREAD.marks.add(scope.label, scope.name, scope.site_now())


def _end(watcher: Watcher, scope: Scope, frame: FrameType, result: object) -> Line | None:
    """Ends the frame's statement, and returns the one in which the frame was called."""
    if not scope.frames or (run := scope.frames.get(id(frame))) is None:
        return scope.line
    outer: Line | None = run.outer
    # Frames that an exception has ended, or that have yielded, come after it.
    while scope.frames.popitem()[1] is not run:
        pass
    try:
        # A frame that has gone may have had the same `id`.
        is_ours = _followed[id(frame.f_code)][1].get(run.site[1]) is run.statement
        if is_ours and not scope.is_repeat:
            run.end(watcher, scope, frame, result)
    finally:
        scope.line = outer
    return outer
