"""The objects of a job's `state`, as bytes.

The tensors' elements come first, so that a newcomer is sent only those that it lacks. Then comes
all else as `torch.save` writes it, with meta tensors in their places, and then the length of that.
"""

import copy
import ctypes
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.optim.lr_scheduler import LRScheduler

from .._errors import ArgumentError
from .spans import Span, plain
from .weights import Weights

_VERSION = 1
_LENGTH_BYTES = 8


class Stateful(Protocol):
    def state_dict(self) -> Any: ...  # noqa: ANN401 (whatever its own load takes)
    def load_state_dict(self, state: Any, /) -> object: ...  # noqa: ANN401


def _mapped(value: object, convert: Callable[[object], object]) -> object:
    """A copy of nested containers, with their other values converted."""
    if isinstance(value, dict):
        # That keeps its class, and the versions that a module's has.
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _mapped(item, convert)
        return result
    if type(value) in (list, tuple):
        assert isinstance(value, list | tuple)
        return type(value)(_mapped(item, convert) for item in value)
    return convert(value)


class Plain:
    """A dictionary of the program's own."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values

    def state_dict(self) -> dict[Any, Any]:
        return self._values

    def load_state_dict(self, values: dict[Any, Any]) -> None:
        self._values.clear()
        self._values.update(values)


class _Elements:
    """Takes the tensors out of a state, and leaves meta tensors."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.stand_ins: list[tuple[torch.Tensor, str]] = []
        self._seen: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}

    def take(self, value: object) -> object:
        numpy, kind = sys.modules.get("numpy"), None
        if numpy and isinstance(value, numpy.generic):
            return value.item()
        if numpy and isinstance(value, numpy.ndarray):
            value, kind = torch.from_numpy(value.copy()), "numpy"
        if not isinstance(value, torch.Tensor) or type(value.detach()) is not torch.Tensor:
            return value
        if value.layout != torch.strided or value.is_quantized or value.is_meta:
            return value
        # Tied weights are stored once.
        key = value.data_ptr(), value.device, value.dtype, value.shape, value.stride()
        if key not in self._seen or value.numel() == 0:
            stand_in = torch.empty(value.shape, dtype=value.dtype, device="meta")
            self._seen[key] = stand_in, value
            self.tensors.append(plain(value.detach()))
            self.stand_ins.append((stand_in, kind or value.device.type))
        return self._seen[key][0]


def _undo_casts(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Loading gives all state its parameter's dtype, so a newcomer would round differently."""
    for group, numbers in zip(optimizer.param_groups, saved.get("param_groups", ()), strict=False):
        for parameter, number in zip(group["params"], numbers["params"], strict=True):
            for name, value in saved["state"].get(number, {}).items():
                loaded = optimizer.state[parameter].get(name)
                if not (isinstance(loaded, torch.Tensor) and isinstance(value, torch.Tensor)):
                    continue
                # Fused kernels also take the parameter's strides for granted.
                like = parameter if loaded.shape == parameter.shape else loaded
                if (loaded.dtype, loaded.stride()) != (value.dtype, like.stride()):
                    exact = torch.empty_like(like, dtype=value.dtype, device=loaded.device)
                    optimizer.state[parameter][name] = exact.copy_(value)


def _parameters_of(optimizer: torch.optim.Optimizer) -> set[int]:
    return {id(it) for group in optimizer.param_groups for it in group["params"]}


class State:
    """It has the parameters' gradients too, which a program may add up over several steps."""

    def __init__(self, objects: Sequence[Stateful], parameters: Sequence[torch.Tensor]) -> None:
        self._objects, self._parameters = objects, parameters
        modules = [it for it in objects if isinstance(it, torch.nn.Module)]
        held = {id(parameter) for module in modules for parameter in module.parameters()}
        # An optimiser's own `state_dict` lacks the values.
        self._loose = [it for it in parameters if id(it) not in held]
        self._optimizers = [it for it in objects if isinstance(it, torch.optim.Optimizer)]
        self._numbers = {id(it): number for number, it in enumerate(parameters)}
        self.weights = Weights(objects, parameters)
        self.loads = 0

    def is_updated_by(self, optimizer: torch.optim.Optimizer) -> bool:
        return not self._numbers.keys().isdisjoint(_parameters_of(optimizer))

    def check_listed(self, optimizer: torch.optim.Optimizer) -> None:
        """Refuses an optimiser or a scheduler whose state a newcomer would lack."""
        known = torch.nn.Module, Plain, torch.amp.GradScaler, torch.optim.Optimizer, LRScheduler
        # An object of the program's own may hold either.
        if not all(isinstance(it, known) for it in self._objects):
            return
        is_scheduled = hasattr(optimizer.step, "_wrapped_by_lr_sched")
        # A wrapper may be listed in its place.
        if (optimizer.state or is_scheduled) and not any(
            it is optimizer or _parameters_of(it) & _parameters_of(optimizer)
            for it in self._optimizers
        ):
            lacking = f"the {type(optimizer).__name__} optimiser"
        elif is_scheduled and not any(isinstance(it, LRScheduler) for it in self._objects):
            lacking = "the learning-rate scheduler"
        else:
            return
        raise ArgumentError(
            f"add {lacking} to Elastic's `state`. Without it, a rank that joins or resumes would "
            "make other updates than the rest"
        )

    def check_optimizers(self) -> None:
        groups = (group for it in self._optimizers for group in it.param_groups)
        if any(id(it) not in self._numbers for group in groups for it in group["params"]):
            raise ArgumentError(
                "an optimiser has a parameter that the model lacked when the job began, so ranks "
                "can't average its gradient. Make it first, with requires_grad=False"
            )

    def release(self) -> None:
        self._objects, self._parameters, self._loose, self._optimizers = [], [], [], []
        self.weights = Weights([], [])

    def save(self) -> tuple[list[Span], object]:
        self.check_optimizers()
        elements, numbers = _Elements(), self._numbers
        gradients = [it.grad for it in self._parameters]
        state = {
            "objects": [it.state_dict() for it in self._objects],
            "groups": [
                [[numbers[id(it)] for it in group["params"]] for group in optimizer.param_groups]
                for optimizer in self._optimizers
            ],
            "loose": self._loose,
            "gradients": [0 if it is not None and not plain(it).any() else it for it in gradients],
            "trains": [it.requires_grad for it in self._parameters],
        }
        rest = _mapped(state, elements.take)
        file = io.BytesIO()
        torch.save({"version": _VERSION, "tensors": elements.stand_ins, "state": rest}, file)
        file.write(file.tell().to_bytes(_LENGTH_BYTES, "little"))
        tensors = [*elements.tensors, torch.frombuffer(file.getbuffer(), dtype=torch.uint8)]
        return [(it.data_ptr(), it.nbytes, "uint8") for it in tensors], tensors

    def load(self, address: int, length: int) -> None:
        end = address + length - _LENGTH_BYTES
        rest = int.from_bytes(ctypes.string_at(end, _LENGTH_BYTES), "little") if length > 8 else 0
        if not 0 < rest <= end - address:
            raise ValueError("the checkpoint was not saved by a PyTorch program")
        end -= rest
        saved = torch.load(io.BytesIO(ctypes.string_at(end, rest)), "cpu", weights_only=True)
        if saved["version"] != _VERSION:
            raise ValueError(f"the state has version {saved['version']}, of a later rankwise")
        if sum(it.nbytes for it, _ in saved["tensors"]) != end - address:
            raise ValueError("the state's tensors don't add up to its length")
        tensors, homes = {}, dict(self._homes(saved["state"]["objects"]))
        for stand_in, kind in saved["tensors"]:
            if (tensor := homes.get(id(stand_in))) is None:
                tensor = torch.empty_like(stand_in, device="cpu")
            ctypes.memmove(tensor.data_ptr(), address, tensor.nbytes)
            address += tensor.nbytes
            tensors[id(stand_in)] = tensor, kind
        self._restore(saved["state"], tensors)

    def _homes(self, states: Sequence[Any]) -> Iterator[tuple[int, torch.Tensor]]:
        """The stand-ins whose elements can go straight into a parameter, which saves a copy."""
        for it, saved in zip(self._objects, states, strict=False):
            if not (isinstance(it, torch.nn.Module) and isinstance(saved, dict)):
                continue
            for name, parameter in it.named_parameters():
                stand_in, home = saved.get(name), parameter.detach()
                if (
                    isinstance(stand_in, torch.Tensor)
                    and type(home) is torch.Tensor
                    and (home.shape, home.dtype) == (stand_in.shape, stand_in.dtype)
                    and home.is_cpu
                    and plain(home) is home
                ):
                    yield id(stand_in), home

    def _restore(self, state: dict[str, Any], tensors: dict[int, tuple[torch.Tensor, str]]) -> None:
        def on_host(value: object) -> Any:  # noqa: ANN401 (a tensor where there was one)
            return tensors[id(value)][0] if id(value) in tensors else value

        def as_saved(value: object) -> object:
            if id(value) not in tensors:
                return value
            tensor, kind = tensors[id(value)]
            return tensor.numpy() if kind == "numpy" else tensor.to(kind)

        theirs = len(state["objects"]), len(state["trains"])
        if theirs != (ours := (len(self._objects), len(self._parameters))):
            raise ValueError(
                "the saved state has {} objects with {} parameters, but this program's "
                "has {} with {}".format(*theirs, *ours)
            )
        self.loads += 1
        # The program may have added groups on its way to this step.
        for optimizer, groups in zip(self._optimizers, state["groups"], strict=True):
            ours_now = [
                [self._numbers.get(id(it)) for it in group["params"]]
                for group in optimizer.param_groups
            ]
            if ours_now != groups:
                optimizer.param_groups = [
                    {"params": [self._parameters[it] for it in group]} for group in groups
                ]
        for it, saved in zip(self._objects, state["objects"], strict=True):
            # These copy to their devices themselves, which saves memory there.
            copies = isinstance(it, torch.nn.Module | torch.optim.Optimizer)
            values = _mapped(saved, on_host if copies else as_saved)
            it.load_state_dict(values)
            if isinstance(it, torch.optim.Optimizer) and isinstance(values, dict):
                _undo_casts(it, values)
        for parameter, value in zip(self._loose, state["loose"], strict=True):
            parameter.detach().copy_(on_host(value))
        for parameter, gradient, trains in zip(
            self._parameters, state["gradients"], state["trains"], strict=True
        ):
            parameter.requires_grad_(trains)
            parameter.grad = None if gradient is None else torch.zeros_like(parameter)
            if isinstance(gradient, torch.Tensor) and parameter.grad is not None:
                parameter.grad.copy_(on_host(gradient).to_dense())
