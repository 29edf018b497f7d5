"""What DDP, FSDP2 and the optimisers have in common: the choice of a form, and the state."""

import abc
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _groups, _native
from .._elastic.collectives import is_routed
from .._errors import ArgumentError
from .._native import ProcessGroup
from . import scaling

VERSION = 1
_DTYPES = torch.float32, torch.bfloat16, torch.float16
# The attributes under which `torch.compile` and activation checkpoints keep a module.
_WRAPPERS = "_orig_mod", "_checkpoint_wrapped_module"


def find_group(given: dist.ProcessGroup | None) -> ProcessGroup | None:
    """None for a rank that is alone."""
    check_not_elastic()
    return _groups.find_group(given, "compression")


def check_not_elastic() -> None:
    if is_routed():
        raise ArgumentError(
            "an elastic job averages the gradients itself, so give `compress=` to "
            "rankwise.Elastic, and not to the model or the optimiser"
        )


def is_compressible(tensor: Tensor) -> bool:
    return tensor.dtype in _DTYPES and tensor.layout == torch.strided


def on_host(tensor: Tensor) -> Tensor:
    """A sum's input, or a copy of it. `malloc` then keeps that much from one pass to the next."""
    with torch._C._DisableTorchDispatch():
        torch.ops.rankwise.note_reduction(tensor.nbytes)
    return tensor.detach().cpu()


def plain_name(name: str) -> str:
    return ".".join(it for it in name.split(".") if it not in _WRAPPERS)


def _is_anothers_shard(tensor: Tensor) -> bool:
    """A pickled `DTensor` has the whole tensor's shape, but the part of the rank that saved it."""
    if (mesh := getattr(tensor, "device_mesh", None)) is None:
        return False
    ours: list[list[int]] = (mesh.mesh == dist.get_rank()).nonzero().tolist()
    return ours != [list(mesh.get_coordinate() or ())]


class Compressor(abc.ABC):
    """Keeps what rounding has dropped from a model's gradients, and adds it to the next ones.

    `rankwise.compress` returns it, and an optimiser has it as `compressor`. Its state is not part
    of the model's or the optimiser's. Under DDP or `rankwise.optim`, all ranks call `state_dict`
    and one saves the result. Under FSDP2 the state has `DTensor`s, so write `dcp.save({"model":
    model, "compressor": compressor}, ...)`.

    The state has a `version` and `residuals`, which maps each parameter's name to a `float32`
    tensor of its shape: what its mean gradient has yet to receive, without any loss scale. It
    therefore loads on any number of ranks, with any format and under any wrapper. A parameter that
    the state lacks starts from zero.
    """

    def __init__(self, compression: str) -> None:
        self._choose(compression, feedback=True)
        scaling.install()

    def _choose(self, compression: str, feedback: bool) -> None:
        self._compression, self._has_feedback = _native.compression_name(compression), feedback

    @property
    def compression(self) -> str:
        """`"bf16"`, `"int8"` or `"int4"`."""
        return self._compression

    @abc.abstractmethod
    def clear(self) -> None:
        """Drops this rank's residuals."""

    @abc.abstractmethod
    def _parameters(self) -> dict[str, Tensor]: ...

    @abc.abstractmethod
    def _collect(self, names: list[str]) -> dict[str, Tensor]:
        """A collective, which gives the sums over the ranks of what each owes."""

    @abc.abstractmethod
    def _distribute(self, owed: Mapping[str, Tensor]) -> None: ...

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """All ranks call it. It has what each parameter's gradient has yet to get, by name."""
        owed = {}
        if self._has_feedback:
            parameters = self._parameters().items()
            owed = self._collect([name for name, it in parameters if it.requires_grad])
            # So a run that goes on has the bits of one that is resumed.
            self.clear()
            self._distribute(owed)
        return {"version": VERSION, "residuals": owed}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Each rank loads it. It may be from any number of ranks, and from another compression."""
        if "version" not in state_dict or "residuals" not in state_dict:
            raise ArgumentError("this is not a compressor's state: it lacks version or residuals")
        if (version := state_dict["version"]) != VERSION:
            raise ArgumentError(f"the compressor's state has version {version}, not {VERSION}")
        parameters, owed = self._parameters(), state_dict["residuals"]
        for name, it in owed.items():
            if name not in parameters:
                raise ArgumentError(f"the state has a residual of {name}, which the model lacks")
            if not isinstance(it, Tensor) or it.shape != parameters[name].shape:
                found = list(it.shape) if isinstance(it, Tensor) else type(it).__name__
                shape = list(parameters[name].shape)
                raise ArgumentError(f"{name} has the shape {shape}, but its residual has {found}")
            if _is_anothers_shard(it):
                raise ArgumentError(
                    f"the residual of {name} is only another rank's shard. Under FSDP2, save the "
                    "compressor with torch.distributed.checkpoint, or each rank's state to a file "
                    "of its own"
                )
            if not getattr(it, "_local_tensor", it).isfinite().all():
                raise ArgumentError(f"the residual of {name} is not finite")
        self.clear()
        if self._has_feedback:
            self._distribute(owed)
