"""The calls of modules that a thread is in, and what the code of each has had to work with."""

import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase

from . import optimizers
from .names import NAMES
from .sites import Marks, Site
from .tensors import MASKED, SPOILT, grade, is_real, labelled, version
from .watcher import Maker, Read, Seen, Watcher

# The search for edges gives up after so many of autograd's nodes.
_MOST_NODES = 1000
# Outside modules, nothing else ends the list of what is not finite.
_MOST_TAINTS = 64
# More places than a step has, since ranks that run different statements count differently.
_LATE = 1 << 32


class Line:
    """A statement that is running."""

    __slots__ = ("attributes", "is_mask", "site", "taints", "values")

    def __init__(
        self, site: Site, values: dict[str, object], is_mask: bool, attributes: set[str]
    ) -> None:
        # Its variables, as they were when it began.
        self.site, self.values, self.is_mask = site, values, is_mask
        # Those that it names, of any object.
        self.attributes = attributes
        # The reports that are not finite, of the modules that it has called.
        self.taints: tuple[str, ...] = ()


class Scope:
    """A module's call, or all that lies outside modules."""

    # Most calls leave most of these as they are.
    module: Module | None = None
    name, label, kind = "the training loop", "loop", "code"
    site: Site = "<unknown>", 0
    inputs: Sequence[Tensor] = ()
    # Those of its call, of which the first is the module.
    arguments: tuple[tuple[object, ...], dict[str, object]] = (), {}
    taints: tuple[str, ...] = ()
    # The report of the last module that it has called.
    latest: str | None = None
    line: Line | None = None
    # What `lines.py` keeps for each frame.
    frames: dict[int, Any] | None = None
    # Whether its code is the program's, and not PyTorch's.
    is_program = True
    # Checkpointing computes again what has been looked at already.
    is_repeat = False

    def site_now(self) -> Site:
        return self.site if self.line is None else self.line.site

    def note_taint(self, name: str) -> None:
        for it in self, self.line:
            if it is not None and name not in it.taints:
                it.taints = (*it.taints[-_MOST_TAINTS:], name)

    def look(self, watcher: Watcher, tensor: Tensor, name: str, site: Site) -> Seen:
        """Looks at a tensor that this scope's own code has made or changed, unless it is known."""
        if (seen := watcher.seen(tensor)) is None:
            seen = watcher.scan(tensor, self.is_program)
            if seen.grade:
                seen.name, line = name, self.line
                maker = Maker(self.name, self.kind, site if line is None else line.site)
                reads, is_mask = self.explain(watcher, seen.grade), bool(line and line.is_mask)
                watcher.report(name, "intermediate", maker, tensor, reads, is_mask=is_mask)
                self.note_taint(name)
            watcher.remember(tensor, seen)
        return seen

    def explain(self, watcher: Watcher, found: int, itself: Tensor | None = None) -> list[Read]:
        """What the code that is running may have made a tensor from, which is not finite."""
        if (line := self.line) is None:
            tensors = [(f"input {i}", it) for i, it in enumerate(self.inputs)]
            args, named = self.arguments
            values = {f"argument {i}": it for i, it in enumerate(args[1:])} | named
            tensors += [
                it for pair in values.items() for it in labelled(*pair) if not is_real(it[1])
            ]
        else:
            tensors = [it for pair in line.values.items() for it in labelled(*pair)]
        reads: list[Read] = [(it, None) for it in (self.taints if line is None else line.taints)]
        for label, tensor in tensors:
            if tensor is not itself:
                reads += self._read(watcher, label, tensor)
        if found == SPOILT and self.module is not None:
            reads += self._state(watcher, self.module)
        return reads

    def _read(self, watcher: Watcher, label: str, tensor: Tensor) -> list[Read]:
        if (last := watcher.last_seen(tensor)) is not None:
            name = last.name if last.grade else None
            if last.version == version(tensor):
                return [(name or label, tensor)]
            # It has been changed in place.
            return [] if name is None else [(name, None)]
        if tensor.grad_fn is None and grade(tensor):
            name = NAMES.of_parameter(tensor) if tensor.requires_grad else None
            if name is not None and watcher.show_parameter(name, tensor, self.site_now()):
                return [(name, tensor)]
            maker = Maker(label, "variable", self.site_now())
            watcher.report(label, "input", maker, tensor, watcher.received(tensor))
        return [(label, tensor)]

    def _state(self, watcher: Watcher, module: Module) -> list[Read]:
        """Those of its parameters and buffers that are not finite."""
        reads: list[Read] = []
        site, named = self.site_now(), None if self.line is None else self.line.attributes
        # One of the module's methods may read any of them.
        if any(hasattr(type(module), it) and not hasattr(Tensor, it) for it in named or ()):
            named = None
        for part in Module.modules(module):
            prefix = NAMES.prefix(part)
            for attribute, parameter in part._parameters.items():
                if parameter is not None and grade(parameter):
                    # FSDP has given it to all ranks. The one whose shard is spoilt comes first.
                    delay = _LATE * optimizers.has_sound_shard(prefix + attribute)
                    watcher.place += delay
                    watcher.show_parameter(prefix + attribute, parameter, site)
                    watcher.place -= delay
                    reads.append((prefix + attribute, parameter))
            # In training, running statistics are results.
            if part.training and isinstance(part, _NormBase):
                continue
            # A child's buffer would have shown in its output, unless that is compiled.
            if part is not module and self.latest is not None:
                continue
            for attribute, it in (*part._buffers.items(), *vars(part).items()):
                if named is not None and attribute not in named:
                    continue
                # One with a history is a result that has been kept.
                if isinstance(it, Tensor) and it.grad_fn is None and (found := grade(it)):
                    name = prefix + attribute
                    maker = Maker(name, "buffer", site)
                    watcher.report(name, "buffer", maker, it, is_mask=found == MASKED)
                    reads.append((name, it))
        return reads


def sources(watcher: Watcher, tensor: Tensor) -> list[str]:
    """The nearest reports that a finite tensor comes from, as far as autograd knows."""
    if (seen := watcher.last_seen(tensor)) is not None and seen.name is not None:
        return [seen.name]
    found: dict[str, None] = {}
    visited: set[object] = set()
    nodes = [tensor.grad_fn]
    while nodes and len(visited) < _MOST_NODES:
        if (node := nodes.pop()) is None or node in visited:
            continue
        visited.add(node)
        if (name := watcher.nodes.get(node._sequence_nr())) is not None:
            found[name] = None
        else:
            nodes += (it for it, _ in node.next_functions)
    return list(found)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scope = Scope()
        self.marks = Marks()
        # How often each module has been called since the outermost was.
        self.calls: dict[str, int] = {}


THREAD = _Thread()
