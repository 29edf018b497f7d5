"""The communication hook of `DistributedDataParallel`."""

import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .. import _groups
from .._errors import ArgumentError, Error
from .._native import spans_hosts
from .compressor import find_group, is_compressible, on_host, plain_name
from .replicas import Replicas

# By the module inside, which the survivors of a failure wrap again.
_compressors: weakref.WeakKeyDictionary[torch.nn.Module, Replicas] = weakref.WeakKeyDictionary()


class _Wrapper:
    """The hook's state. The collector can't see that DDP holds it, so it must not hold DDP."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model = weakref.ref(model)

    @property
    def model(self) -> DistributedDataParallel:
        if (model := self._model()) is None:
            raise Error("this compressor's DDP is gone: call rankwise.compress on the new one")
        return model

    def __call__(self) -> tuple[dist.ProcessGroup, dict[str, Tensor]]:
        named = self.model.module.named_parameters()
        ignored = self.model.parameters_to_ignore
        parameters = {plain_name(name): it for name, it in named if name not in ignored}
        return self.model.process_group, parameters

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of DDP lists the hooks of the original, but runs none."""
        return type(None), ()


def install(model: DistributedDataParallel, compression: str, feedback: bool) -> Replicas:
    find_group(model.process_group)
    hooks = [hook for hook, _ in model._comm_hooks]
    if others := [it for it in hooks if it is not compress_hook]:
        raise ArgumentError(f"DDP takes one communication hook, and has {others[0].__qualname__}")
    if getattr(model, "_use_python_reducer", False):
        raise ArgumentError("compression needs DDP's buckets, which its Python reducer lacks")
    wrapper = _Wrapper(model)
    compressor = _compressors.get(model.module) or Replicas(compression, wrapper)
    compressor._choose(compression, feedback)
    if not any(state for _, state in model._comm_hooks):
        model.register_comm_hook(wrapper, compress_hook)
    compressor.owner, _compressors[model.module] = wrapper, compressor
    return compressor


def compress_hook(wrapper: _Wrapper, bucket: dist.GradBucket) -> Future[Tensor]:
    model, elements = wrapper.model, bucket.buffer()
    if not getattr(model, "_divide_by_initial_world_size", True):
        raise ArgumentError(
            "a communication hook can't tell how many ranks have joined, so compression needs "
            "divide_by_initial_world_size=True"
        )
    given = model.process_group
    with _groups.as_backend_errors(given):
        wait = _start(_compressors[model.module], given, elements, bucket.parameters())
    future: Future[Tensor] = Future(devices=[] if elements.is_cpu else [elements.device])

    def finish() -> None:
        with _groups.as_backend_errors(given):
            future.set_result(wait())

    # No thread but the pass's own needs the GIL, and DDP's own wait would lose an error's type.
    if torch._C._current_autograd_node() is None:
        finish()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(finish)
    return future


def _start(
    compressor: Replicas, given: dist.ProcessGroup, elements: Tensor, parameters: list[Tensor]
) -> Callable[[], Tensor]:
    """Returns what waits for the mean."""
    group = find_group(given)
    if group is None or not spans_hosts(group) or not is_compressible(elements):
        exact = dist.all_reduce(elements.div_(given.size()), group=given, async_op=True)
        return lambda: _after(exact, elements)
    data = on_host(elements)
    work = compressor.start_mean(group, data, {it: it.numel() for it in parameters})

    def wait() -> Tensor:
        work.wait()
        return elements if elements.is_cpu else elements.copy_(data)

    return wait


def _after(work: dist.Work, elements: Tensor) -> Tensor:
    work.wait()
    return elements
