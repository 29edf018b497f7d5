"""PyTorch's tensors through DLPack. Only an environment with PyTorch names this file to pytest."""

import torch
from jobs import ranks, refused
from rankwise import ProcessGroup


@ranks(2)
def test_tensors_are_arrays(world: ProcessGroup) -> None:
    for dtype in torch.bfloat16, torch.float16, torch.bool, torch.int64, torch.complex64:
        whole = torch.arange(24).reshape(4, 6).to(dtype)
        expected = whole.clone()
        expected[1:, 2:] += whole[1:, 2:]
        part = whole[1:, 2:].T if world.rank else whole[1:, 2:].T.contiguous()
        world.all_reduce(part)
        assert torch.equal(part, expected[1:, 2:].T)
        if world.rank:
            assert torch.equal(whole, expected)
    for dtype in torch.float8_e4m3fn, torch.float8_e5m2:
        world.all_reduce(tiny := torch.tensor([1.5, -96]).to(dtype))
        assert tiny.float().tolist() == [3, -192]
    loss = torch.tensor(1.5)
    world.start_all_reduce(loss).wait()
    assert loss == 3


@ranks(1)
def test_tensors_whose_memory_is_not_their_value_are_refused(world: ProcessGroup) -> None:
    numbers = torch.ones(2, dtype=torch.complex64)
    for tensor, text in [
        (numbers.conj(), "conjugate"),
        (numbers.conj().imag, "negated"),
        (torch.ones(2, requires_grad=True), "detach"),
        (torch.ones(1).expand(2), "several elements in one place"),
        (torch.ones(2).to_sparse(), "does not export"),
    ]:
        with refused(text):
            world.all_reduce(tensor)
