"""Finds the tensors in a value, and gets at their elements, whatever their kind."""

import dataclasses
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, get_num_threads
from torch._C import DisableTorchFunction, _DisableTorchDispatch
from torch.nn import Parameter

from .. import _native

Elements = tuple[int, str, tuple[int, ...], tuple[int, ...]]
_Keys = tuple[object, ...]
_Found = list[tuple[_Keys, Tensor]]

# What `grade` says of a tensor.
FINITE, MASKED, SPOILT = 0, 1, 2

_DTYPES = {
    it: str(it).removeprefix("torch.")
    for it in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}
# Labels, indices and masks are only dumped.
_WHOLE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_NAMES = _DTYPES | {it: str(it).removeprefix("torch.") for it in _WHOLE}
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
# No offset into a tensor's memory is as large as an address of more bits.
_OFFSET_BITS = 40
_MOST_AXES = 12
_MOST_DEPTH = 6
_MOST_ITEMS = _MOST_CONTAINERS = 256
_ATOMS = frozenset({type(None), bool, int, float, str})
_FLAT = _ATOMS | {Tensor}


def is_real(tensor: Tensor) -> bool:
    """Or complex."""
    dtype = tensor.dtype
    return dtype in _CODES or dtype.is_floating_point or dtype.is_complex


def leaves(value: object) -> list[Tensor]:
    """The real and complex tensors in tuples, lists, mappings and dataclasses."""
    if isinstance(value, Tensor):
        return [value] if value.dtype in _CODES or is_real(value) else []
    if type(value) in _ATOMS:
        return []
    # Most containers are such, and the general search takes several times as long.
    if type(value) is tuple and len(value) <= _MOST_ITEMS and _FLAT.issuperset(map(type, value)):
        return [it for it in value if type(it) is Tensor and (it.dtype in _CODES or is_real(it))]
    return [it for _, it in _search(value, (), [], set()) if is_real(it)]


def labelled(label: str, value: object) -> list[tuple[str, Tensor]]:
    """Its tensors of every dtype, each with the way to it, as in `batch[labels]`."""
    if isinstance(value, Tensor):
        return [(label, value)]
    return [
        (label + "".join(f"[{it}]" for it in keys if type(it) in (str, int)), tensor)
        for keys, tensor in _search(value, (), [], set())
    ]


def _items(container: object) -> Iterable[tuple[object, Any]] | None:
    """What a container has stored. Its own methods may load files or draw random numbers."""
    value: Any = container
    if issubclass(kind := type(value), tuple):
        return enumerate(tuple.__iter__(value))
    if issubclass(kind, list):
        return enumerate(list.__iter__(value))
    if issubclass(kind, dict):
        return dict.items(value)
    if dataclasses.is_dataclass(kind):
        names = [it.name for it in dataclasses.fields(kind)]
        if kind.__dictoffset__ and not hasattr(kind, "__slots__"):
            return [(it, vars(value).get(it)) for it in names]
        return [(it, getattr(value, it, None)) for it in names]
    if issubclass(kind, Mapping) and kind.__dictoffset__:
        # As a `UserDict` keeps its `data`.
        return [(None, it) for it in vars(value).values() if type(it) is dict]
    return None


def _search(value: object, keys: _Keys, found: _Found, visited: set[int]) -> _Found:
    if (items := _items(value)) is None:
        return found
    visited.add(id(value))
    # Another thread may be changing it.
    for key, it in list(islice(items, _MOST_ITEMS)):
        if (kind := type(it)) in _ATOMS:
            continue
        if issubclass(kind, Tensor):
            found.append(((*keys, key), it))
        elif id(it) not in visited and len(visited) < _MOST_CONTAINERS and len(keys) < _MOST_DEPTH:
            _search(it, (*keys, key), found, visited)
    return found


def version(tensor: Tensor) -> int | None:
    """It counts changes in place. None if they can't be told."""
    if type(tensor) is not Tensor and is_deferred(tensor):
        return None
    return None if tensor.is_inference() else tensor._version


def is_deferred(tensor: Tensor) -> bool:
    """Whether it stands for a mean that `rankwise.optim` has put off, which any use works out."""
    return type(tensor).__name__ == "DeferredGradient"


def _has_memory(tensor: Tensor) -> bool:
    """FSDP frees the memory of tensors that live on."""
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize


def dense(tensor: Tensor, may_be_whole: bool = False) -> Tensor | None:
    """This rank's elements as an ordinary real tensor, or None if there are none to read."""
    if is_deferred(tensor):
        tensor = tensor._mean.value()  # type: ignore[attr-defined]
    # Of a `DTensor`.
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor) or tensor.is_mkldnn:
        return None
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(
        tensor
    ):
        return None
    if torch._C._functorch.is_legacy_batchedtensor(tensor):
        return None
    tensor = tensor.detach()
    if tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    if not tensor.numel() or not _has_memory(tensor):
        return None
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype not in (_NAMES if may_be_whole else _DTYPES):
        if not tensor.is_floating_point() or "float4" in str(tensor.dtype):
            return None
        tensor = tensor.float()
    return tensor.resolve_neg() if tensor.dim() <= _MOST_AXES else tensor.flatten()


def on_host(tensor: Tensor) -> Tensor | None:
    """What `elements` takes. It is a copy only where it must be."""
    with DisableTorchFunction(), _DisableTorchDispatch():
        return None if (plain := dense(tensor, may_be_whole=True)) is None else plain.cpu()


def elements(tensor: Tensor) -> Elements:
    """The tensor must outlive the call that gets this."""
    return tensor.data_ptr(), _NAMES[tensor.dtype], tensor.shape, tensor.stride()


def _is_permuted(tensor: Tensor) -> bool:
    """Whether it would be contiguous with its axes in another order."""
    count = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride != count and size != 1:
            return False
        count *= size
    return True


def _span(tensor: Tensor) -> tuple[int, int, int] | None:
    """The address, length and dtype of an ordinary tensor that has no gaps.

    Each question to a tensor misses the cache after a large kernel, so it asks few.
    """
    if (kind := type(tensor)) is not Tensor and kind is not Parameter:
        return None
    if (code := _CODES.get(tensor.dtype)) is None or not tensor.is_cpu:
        return None
    try:
        if tensor.is_contiguous() or _is_permuted(tensor):
            address = tensor.data_ptr()
            if address >> _OFFSET_BITS or _has_memory(tensor):
                return address, tensor.nbytes, code
    except RuntimeError:
        # It has no strides, or no address.
        pass
    return None


def are_finite(tensors: Iterable[Tensor | None], most_bytes: int | None = None) -> bool:
    """With `most_bytes`, it may look only at the start of each."""
    spans = []
    for it in tensors:
        if it is not None:
            if (span := _span(it)) is not None:
                is_whole = most_bytes is None or span[1] <= most_bytes
                spans.append(span if is_whole else (span[0], most_bytes or 0, span[2]))
            elif _grade(it):
                return False
    return _native.are_finite(spans, get_num_threads)


def grade(tensor: Tensor) -> int:
    """`MASKED` means that all it has besides finite elements are negative infinities."""
    if (span := _span(tensor)) is not None and _native.are_finite([span], get_num_threads):
        return FINITE
    return _grade(tensor)


def _grade(tensor: Tensor) -> int:
    with DisableTorchFunction(), _DisableTorchDispatch():
        if (plain := dense(tensor)) is None:
            return FINITE
        if not plain.is_cpu:
            if plain.is_cuda and torch.cuda.is_current_stream_capturing():
                return FINITE
            # Both ends are NaN if any element is, so they stand for the whole.
            plain = torch.stack(torch.aminmax(plain)).cpu()
        if (span := _span(plain)) is not None and _native.are_finite([span], get_num_threads):
            return FINITE
        return _native.grade(elements(plain))
