"""8-bit floats and complex numbers: their arithmetic, and telling them from what they look like."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from harness import all_gather_single, ranks, reduce_scatter_single, same
from torch import Tensor
from torch.distributed import DistBackendError, ReduceOp

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def same_bits(found: Tensor, exact: Tensor) -> None:
    """Compares with PyTorch's own rounding of `exact`. A NaN's sign is not its to choose."""
    saturates = not torch.tensor(1e9).to(E4M3).float().isnan()
    if found.dtype == E4M3 and not saturates:
        # Older versions overflow to NaN.
        exact = exact.clamp(-448, 448)
    expected = exact.to(found.dtype).view(torch.uint8).masked_fill(exact.isnan(), 0x7F)
    same(found.view(torch.uint8), expected)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@ranks(2)
def test_every_pair_of_8_bit_floats_is_reduced_as_pytorch_rounds(
    rank: int, dtype: torch.dtype
) -> None:
    every = torch.arange(256).to(torch.uint8)
    pairs = [it.view(dtype) for it in (every.repeat(256), every.repeat_interleave(256))]
    a, b = (it.float() for it in pairs)
    # PyTorch leaves it open which of two zeros is the lesser.
    zeros = (a == 0) & (b == 0)
    for op, exact in [
        (ReduceOp.SUM, a + b),
        (ReduceOp.AVG, (a + b) / 2),
        (ReduceOp.PRODUCT, a * b),
        (ReduceOp.MIN, torch.where(zeros, -(-a - b), a.minimum(b))),
        (ReduceOp.MAX, torch.where(zeros, a + b, a.maximum(b))),
    ]:
        dist.all_reduce(data := pairs[rank].clone(), op)
        same_bits(data, exact)


@ranks(3)
def test_8_bit_floats_are_rounded_once(rank: int) -> None:
    values = torch.tensor([[16.0, 448], [1, 448], [1, -448]])[rank].to(E4M3)
    dist.all_reduce(data := values.clone())
    same(data.float(), torch.tensor([18.0, 448]))
    reduce_scatter_single(data, values.repeat(3), dist._make_nccl_premul_sum(0.5))
    same(data.float(), torch.tensor([9.0, 224]))


@ranks(2)
def test_the_other_8_bit_floats_are_moved(rank: int) -> None:
    every = torch.arange(256).to(torch.uint8)
    for dtype in torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu:
        dist.broadcast(data := (every * rank).view(dtype), 1)
        same(data.view(torch.uint8), every)


@pytest.mark.parametrize(
    ("other", "name"), [(E5M2, "f8e5m2"), (torch.uint8, "u8"), (torch.float8_e4m3fnuz, "u8")]
)
@ranks(2)
def test_wrong_fp8_is_refused(rank: int, other: torch.dtype, name: str) -> None:
    with pytest.raises(DistBackendError) as caught:
        dist.broadcast(torch.tensor([1.0, 2.0, 3.0]).to(other if rank else E4M3), 0)
    assert caught.value.cause == "mismatch"
    assert "f8e4m3 x 3" in str(caught.value) and f"{name} x 3" in str(caught.value)


@pytest.mark.parametrize("call", [dist.all_reduce, functools.partial(dist.broadcast, src=0)])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@ranks(2)
def test_complex_beside_real_is_refused(rank: int, call: object, mode: object) -> None:
    with mode(), pytest.raises(DistBackendError) as caught:
        call(torch.tensor([10.0, 20.0]) if rank else torch.tensor([1 + 2j]))
    assert caught.value.cause == "mismatch"
    assert "complex64 x 1" in str(caught.value) and "f32 x 2" in str(caught.value)


@ranks(2)
def test_complex_tensors_match_however_they_were_made(rank: int) -> None:
    plain = torch.tensor([1 + 2j, 3j])
    with torch.inference_mode():
        for other in [
            plain.clone(),
            torch.view_as_complex(torch.tensor([[1.0, 2], [0, 3]])),
            plain.repeat_interleave(2)[::2],
            plain.view(torch.uint8).clone().view(torch.complex64),
        ]:
            with torch.inference_mode(bool(rank)):
                dist.all_reduce(data := other if rank else plain.clone())
            same(data, plain * 2)
    data = plain.clone()
    dist.group.WORLD.allreduce([data]).wait() if rank else dist.all_reduce(data)
    same(data, plain * 2)


@ranks(2)
def test_a_programs_own_real_views_stay_real(rank: int) -> None:
    def view(rank: int = rank) -> Tensor:
        return torch.view_as_real(torch.tensor([1 + 2j, 3 - 4j, 5j]) * (rank + 1))

    a, b = view(0), view(1)
    for op, expected in [
        (ReduceOp.SUM, a + b),
        (ReduceOp.PRODUCT, a * b),
        (ReduceOp.MAX, a.maximum(b)),
    ]:
        dist.all_reduce(data := view(), op)
        same(data, expected)
    all_gather_single(whole := torch.empty(6, 2), view())
    same(whole, torch.cat([a, b]))
    dist.gather(view(), parts := [torch.empty(3, 2) for _ in range(2)] if rank else None, 1)
    same(parts, [a, b] if rank else None)
    reduce_scatter_single(half := torch.empty(3), view())
    same(half, (a + b).flatten().chunk(2)[rank])


@ranks(3)
def test_complex_numbers_multiply_as_such(rank: int) -> None:
    for dtype in torch.complex32, torch.complex64, torch.complex128:
        data = torch.tensor([[1 + 2j], [3 - 4j], [-1 + 8j]])[rank].to(dtype)
        # `dist.all_reduce` refuses this itself.
        dist.group.WORLD.allreduce([data], ReduceOp.PRODUCT).wait()
        same(data.to(torch.complex64), torch.tensor([-27 + 86j]))
