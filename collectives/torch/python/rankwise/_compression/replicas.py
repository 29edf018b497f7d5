"""The means of parameters that all ranks have whole."""

from collections.abc import Callable, Container, Hashable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _groups
from .._native import ProcessGroup, Work, spans_hosts
from .compressor import Compressor, find_group, is_compressible
from .residuals import Layout, Residuals

# It gives the group at present, and the parameters by name.
Owner = Callable[[], tuple[dist.ProcessGroup | None, dict[str, Tensor]]]


def _shaped(elements: Tensor, parameter: Tensor) -> Tensor:
    """In a bucket a gradient's elements are in the order of its parameter's memory."""
    strides = torch.empty_like(parameter, device="meta").stride()
    return elements.as_strided(parameter.shape, strides)


class Replicas(Compressor):
    def __init__(self, compression: str, owner: Owner) -> None:
        super().__init__(compression)
        self.owner, self._residuals = owner, Residuals()

    def start_mean(self, group: ProcessGroup, elements: Tensor, layout: Layout) -> Work[None]:
        """`elements` are the gradients of the parameters in `layout`, in host memory."""
        if not is_compressible(elements) or not spans_hosts(group):
            return group.start_all_reduce(elements, "avg")
        if not self._has_feedback:
            return group.start_all_reduce(elements, "avg", self.compression)
        residual = self._residuals.gather(layout, rows=1, gain=1 / group.size)
        residual.drop_if_outsized(elements, group.size)
        residual.work = group.start_all_reduce(elements, "avg", self.compression, residual.values)
        return residual.work

    def keep_only(self, parameters: Container[Hashable]) -> None:
        self._residuals.keep_only(parameters)

    def clear(self) -> None:
        self._residuals.clear()

    def _parameters(self) -> dict[str, Tensor]:
        return self.owner()[1]

    def _collect(self, names: list[str]) -> dict[str, Tensor]:
        given, every = self.owner()
        parameters = [every[name] for name in names]
        shares = [self._residuals.owed(it, 1, it.numel()) for it in parameters]
        if shares and (group := find_group(given)) is not None:
            with _groups.as_backend_errors(given):
                group.all_reduce_coalesced(shares)
        owed = (_shaped(*it).contiguous() for it in zip(shares, parameters, strict=True))
        return dict(zip(names, owed, strict=True))

    def _distribute(self, owed: Mapping[str, Tensor]) -> None:
        given, parameters = self.owner()
        ranks = dist.get_world_size(given) if dist.is_initialized() else 1
        for name, values in owed.items():
            parameter = parameters[name]
            elements = torch.empty(1, parameter.numel(), dtype=torch.float32, device="cpu")
            # One from FSDP2 may be sharded.
            whole = values.full_tensor() if hasattr(values, "full_tensor") else values
            _shaped(elements, parameter).copy_(whole)
            self._residuals.put(parameter, elements, unit=1 / ranks)
