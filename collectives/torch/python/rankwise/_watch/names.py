"""Names modules and parameters as `named_modules()` does, without what wrappers add."""

import itertools
import weakref
from functools import partial

from torch import Tensor
from torch.nn import Module

from .._modules import all_modules

# The attributes in which DDP, `torch.compile`, checkpointing and FSDP keep the program's module.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_WRAPPERS = {"DistributedDataParallel", "DataParallel"}
# A search goes through all objects, and a program may make modules in every step.
_MOST_SEARCHES = 16


def _is_wrapped(parent: Module, attribute: str) -> bool:
    if attribute != "module":
        return attribute in _WRAPPED
    return any(it.__name__ in _WRAPPERS for it in type(parent).__mro__)


def unwrapped(module: Module) -> Module:
    for attribute, child in module._modules.items():
        if child is not None and _is_wrapped(module, attribute):
            return unwrapped(child)
    return module


def has_parameters(module: Module) -> bool:
    return next(Module.parameters(module), None) is not None


def _holds(module: Module | None, attribute: str, parameter: Tensor | None) -> bool:
    # TorchScript's are no `dict`.
    own = {} if module is None else module._parameters
    return attribute in own and own[attribute] is parameter


class Names:
    """The first model's parts have no prefix. Another's start with its class."""

    def __init__(self) -> None:
        # By `id`, since a module may define its own equality.
        self._modules: dict[int, tuple[weakref.ref[Module], str, str]] = {}
        # A parameter with a weak reference could not be swapped.
        self._parameters: dict[int, tuple[weakref.ref[Module], str, str]] = {}
        # The models and their prefixes, by name.
        self._roots: dict[str, tuple[weakref.ref[Module], str]] = {}
        self._searches = 0

    def _known(self, module: Module) -> tuple[str, str] | None:
        entry = self._modules.get(id(module))
        return entry[1:] if entry is not None and entry[0]() is module else None

    def of_module(self, module: Module, caller: Module | None) -> str:
        if (known := self._known(module)) is not None:
            return known[0]
        outer = None if caller is None else self._known(caller)
        if caller is not None and outer is not None:
            # It has been added since, or the caller keeps it out of sight.
            self._add(caller, *outer)
            if self._known(module) is None:
                name = outer[1] + type(module).__name__
                self._add(module, name, name + ".")
        elif has_parameters(module):
            self._add_root(self._outermost(module, self._search()))
        else:
            name = type(module).__name__
            self._add(module, name, name + ".")
        return (self._known(module) or [type(module).__name__])[0]

    def prefix(self, module: Module) -> str:
        """What the names of its own parameters and buffers start with."""
        return (self._known(module) or ("", ""))[1]

    def of_parameter(self, parameter: Tensor) -> str | None:
        """None if no module has it."""
        for attempt in range(3):
            if (entry := self._parameters.get(id(parameter))) is not None:
                module, attribute, name = entry[0](), *entry[1:]
                if _holds(module, attribute, parameter):
                    return name
            if attempt == 0:
                # FSDP puts others in their place all the time.
                for reference, _, prefix in list(self._modules.values()):
                    if (module := reference()) is not None:
                        self._add_parameters(module, prefix)
            elif attempt == 1:
                everyone = self._search()
                for it in everyone:
                    if any(own is parameter for own in it._parameters.values()):
                        self._add_root(self._outermost(it, everyone))
                        break
        return None

    def last_of_parameter(self, parameter: Tensor) -> str | None:
        """Its module may have another in its place at present."""
        return entry[2] if (entry := self._parameters.get(id(parameter))) else None

    def _search(self) -> list[Module]:
        self._searches += 1
        return all_modules() if self._searches <= _MOST_SEARCHES else []

    @staticmethod
    def _outermost(module: Module, everyone: list[Module]) -> Module:
        """The program may call a model's parts itself."""
        parents = {id(child): it for it in everyone for child in it._modules.values()}
        while (parent := parents.pop(id(module), None)) is not None:
            module = parent
        return module

    def _add_root(self, root: Module) -> None:
        model = unwrapped(root)
        self._add(root, *(self._known(root) or self._known(model) or self._name_model(model)))

    def _name_model(self, model: Module) -> tuple[str, str]:
        """It takes the name of one that has gone, as a program may copy its model in each step."""
        kind = type(model).__name__
        names = (kind if it == 1 else f"{kind}~{it}" for it in itertools.count(1))
        name = next(it for it in names if it not in self._roots or self._roots[it][0]() is None)
        prefix = self._roots[name][1] if name in self._roots else f"{name}." * bool(self._roots)
        self._roots[name] = weakref.ref(model), prefix
        return name, prefix

    def _add(self, module: Module, name: str, prefix: str, seen: set[int] | None = None) -> None:
        seen = set() if seen is None else seen
        if (key := id(module)) in seen:
            return
        seen.add(key)
        if (known := self._known(module)) is None:
            self._modules[key] = weakref.ref(module, partial(self._modules.pop, key)), name, prefix
        else:
            name, prefix = known
        self._add_parameters(module, prefix)
        for attribute, child in module._modules.items():
            if not isinstance(child, Module):
                continue
            if _is_wrapped(module, attribute):
                self._add(child, name, prefix, seen)
            else:
                self._add(child, prefix + attribute, f"{prefix}{attribute}.", seen)

    def _add_parameters(self, module: Module, prefix: str) -> None:
        for attribute, parameter in module._parameters.items():
            old = self._parameters.get(id(parameter))
            # A tied weight keeps its first name.
            if old is None or not _holds(old[0](), old[1], parameter):
                self._parameters[id(parameter)] = weakref.ref(module), attribute, prefix + attribute


NAMES = Names()
