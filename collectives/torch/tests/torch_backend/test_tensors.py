"""Tensors that are out of the ordinary, and where their memory lives."""

import gc
import resource
import weakref

import pytest
import torch
import torch.distributed as dist
from harness import all_gather_single, ranks, reduce_scatter_single, same
from torch.distributed import DistBackendError, ReduceOp
from torch.utils._python_dispatch import TorchDispatchMode
from waiting import await_peer, signal_peers, until


@pytest.mark.parametrize("count", [4, 100_000])
@pytest.mark.parametrize("async_op", [False, True])
@ranks(3)
def test_inputs_may_alias_outputs(rank: int, async_op: bool, count: int) -> None:
    def call(function: object, *args: object) -> None:
        if work := function(*args, async_op=async_op):
            work.wait()

    def fresh(peer: int) -> torch.Tensor:
        return torch.arange(3.0 * count).view(3, count) + peer * 1e6

    for slot in (0, 1):  # A rank's own part of the output, and then another's.
        own = (rank + slot) % 3
        expected = torch.stack([fresh(peer)[(peer + slot) % 3] for peer in range(3)])
        data = fresh(rank)
        call(all_gather_single, data, data[own])
        same(data, expected)
        data = fresh(rank)
        call(dist.all_gather, list(data), data[own])
        same(data, expected)
        for whole_or_parts, function in (
            (lambda it: it, reduce_scatter_single),
            (list, dist.reduce_scatter),
        ):
            data, expected = fresh(rank), fresh(rank)
            expected[own] = sum(fresh(peer)[rank] for peer in range(3))
            call(function, data[own], whole_or_parts(data))
            same(data, expected)

    for whole_or_parts, function in (
        (lambda it: it, dist.all_to_all_single),
        (list, dist.all_to_all),
    ):
        data = fresh(rank)
        call(function, whole_or_parts(data), whole_or_parts(data))
        same(data, torch.stack([fresh(peer)[rank] for peer in range(3)]))

    data = torch.ones(count)
    dist.group.WORLD.allreduce_coalesced([data, data, data[1:]]).wait()
    same(data, torch.full((count,), 3.0))


@ranks(2)
def test_contiguous_tensors_are_not_copied(rank: int) -> None:
    def peak_mib() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

    whole, part = torch.ones(32 << 20), torch.ones(16 << 20)
    before = peak_mib()
    dist.all_reduce(whole)
    dist.broadcast(whole, 0, async_op=True).wait()
    all_gather_single(whole, part)
    all_gather_single(whole, whole.chunk(2)[rank])
    reduce_scatter_single(part, whole)
    dist.all_gather(list(whole.chunk(2)), part)
    dist.reduce_scatter(part, list(whole.chunk(2)))
    dist.scatter(part, list(whole.chunk(2)) if rank == 0 else None)
    (dist.send if rank else dist.recv)(whole, 1 - rank)
    assert peak_mib() - before < 32


@ranks(2)
def test_views_and_modes(rank: int) -> None:
    expanded = torch.tensor([rank + 1.0]).expand(4)
    data = expanded if rank == 0 else torch.zeros(4)
    dist.broadcast(data, 0)
    same(data, torch.ones(4))

    negated = torch.tensor([1 + 2j]).conj().imag
    dist.all_reduce(negated)
    same(negated.clone(), torch.tensor([-4.0]))
    conjugated = torch.tensor([1 + 2j]).conj()
    dist.reduce(conjugated, 0)
    same(conjugated.clone(), torch.tensor([1 - 2j]) * (2 - rank))

    # Another backend gets the values, as it did before ours was loaded.
    mixed = torch.tensor([1 + 2j]).conj().imag if rank else torch.tensor([5.0])
    dist.all_gather(parts := list(torch.zeros(2, 1)), mixed, dist.new_group(backend="gloo"))
    same(torch.cat(parts), torch.tensor([5.0, -2.0]))

    parameter = torch.nn.Parameter(torch.ones(3, 2).t())
    dist.all_reduce(parameter, async_op=True).get_future().wait()
    same(parameter.detach(), torch.full((2, 3), 2.0))
    assert parameter.grad_fn is None

    with torch.inference_mode():
        column = torch.ones(3, 2)[:, 0]
        future = dist.all_reduce(column, async_op=True).get_future()
    same(future.wait(), [torch.full((3,), 2.0)])

    scalar = torch.tensor(rank + 1)
    with torch.device("meta"):
        dist.all_reduce(scalar)
        dist.all_reduce(parameter)
    assert (scalar.item(), parameter.sum().item()) == (3, 24)


@pytest.mark.parametrize("async_op", [False, True])
@ranks(3)
def test_sparse_tensors_are_summed(rank: int, async_op: bool) -> None:
    def sparse(peer: int) -> torch.Tensor:
        rows = [[], [4, 1, 4], [1, 0]][peer]
        values = torch.arange(2.0 * len(rows)).view(-1, 2) + peer
        return torch.sparse_coo_tensor([rows], values, (5, 2), check_invariants=True)

    for op, divisor in ((ReduceOp.SUM, 1), (ReduceOp.AVG, 3)):
        data = sparse(rank)
        if work := dist.all_reduce(data, op, async_op=async_op):
            assert work.get_future().wait()[0] is data
        assert data.is_sparse and data.is_coalesced()
        same(data.to_dense(), sum(sparse(peer).to_dense() for peer in range(3)) / divisor)

    with pytest.raises(DistBackendError, match=r"has the shape \[.*another shape"):
        dist.all_reduce(torch.ones(4 + rank // 2).to_sparse())


@ranks(2)
def test_raw_bits_and_packed_integers_are_moved(rank: int) -> None:
    for dtype in (torch.bits8, torch.bits16, torch.uint4, torch.float4_e2m1fn_x2):
        data = torch.full((4,), rank + 1, dtype=torch.uint8)
        (dist.send if rank else dist.recv)(data.view(dtype), 1 - rank)
        assert data.tolist() == [2] * 4
        with pytest.raises(DistBackendError, match="moved, but not reduced"):
            dist.all_reduce(data.view(dtype))


@ranks(2)
def test_an_operation_keeps_to_the_memory_that_it_was_given(rank: int) -> None:
    if rank == 1:
        await_peer("swapped")
    dist.barrier(async_op=True)
    tensors = [torch.ones(3, 2).t(), torch.ones(2), torch.ones(2), torch.ones(2)]
    given = [it.data for it in tensors]
    works = [
        dist.all_reduce(tensors[0], async_op=True),
        dist.all_reduce(tensors[1], dist._make_nccl_premul_sum(2.0), async_op=True),
        dist.reduce_scatter(part := torch.zeros(2), tensors[2:], async_op=True),
    ]
    for tensor in tensors:
        tensor.data = torch.full_like(tensor, 7.0)
    signal_peers("swapped")
    for work in works:
        work.wait()
    assert [it.unique().item() for it in [*given, part, *tensors]] == [2, 4, 1, 1, 2, 7, 7, 7, 7]


def test_a_lazy_view_on_another_device_needs_no_backend_for_the_cpu() -> None:
    group = dist.ProcessGroup(dist.HashStore(), 0, 1).boxed()
    seen = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace != "c10d":
                return op(*args, **(kwargs or {}))
            seen.append(args[0][0].is_conj())
            raise StopIteration

    data = torch.ones(2, dtype=torch.complex64, device="meta").conj()
    with Recording(), pytest.raises(StopIteration):
        torch.ops.c10d.broadcast_([data], group, 0, 0, False, -1)
    assert seen == [False]


@ranks(2)
def test_unusable_arguments_are_refused_and_the_group_goes_on(rank: int) -> None:
    ones, freed = torch.ones(4), torch.ones(4)[1:]
    freed.untyped_storage().resize_(0)
    tiny = torch.sparse_coo_tensor([[0]], ones[:1].to(torch.float8_e5m2), check_invariants=True)
    for message, call in [
        ("a sparse tensor of torch.float8_e5m2", lambda: dist.all_reduce(tiny)),
        ("moved, but not reduced", lambda: dist.all_reduce(ones.to(torch.float8_e5m2fnuz))),
        ("MAX cannot reduce torch.complex64", lambda: dist.reduce(ones * 1j, 0, ReduceOp.MAX)),
        ("and cannot reduce f32", lambda: dist.all_reduce(ones, ReduceOp.BAND)),
        ("MAX cannot reduce a sparse", lambda: dist.all_reduce(ones.to_sparse(), ReduceOp.MAX)),
        ("only all_reduce takes sparse", lambda: dist.all_gather([ones.to_sparse()] * 2, ones)),
        ("storage has been freed", lambda: dist.all_reduce(freed)),
        ("expanded tensor cannot be an output", lambda: dist.all_reduce(ones[:1].expand(3))),
        ("root -1 is out of range", lambda: dist.group.WORLD.broadcast(ones, -1)),
        ("has 1 items, but must have 2", lambda: dist.all_gather([ones], ones)),
        ("4 elements, but must have 8", lambda: all_gather_single(ones, ones.clone())),
        ("mixes torch.float64 and", lambda: all_gather_single(torch.ones(8).double(), ones)),
        ("don't share 4 rows", lambda: dist.all_to_all_single(ones, ones, [1, 1], [2, 2])),
    ]:
        with pytest.raises(DistBackendError, match=message):
            call()
    dist.all_reduce(ones)
    same(ones, torch.full((4,), 2.0))


@ranks(2)
def test_a_tensor_lives_as_long_as_its_operation_and_no_longer(rank: int) -> None:
    if rank == 1:
        await_peer("dropped")
        data = torch.ones(1 << 20)
        dist.all_reduce(data)
        same(data, torch.full_like(data, 3.0))
        dist.recv(data, 0)
        same(data, torch.full_like(data, 5.0))
        dist.barrier()
        return
    tensors = torch.full((1 << 20,), 2.0), torch.full((1 << 20,), 5.0)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    dist.all_reduce(tensors[0], async_op=True)
    dist.isend(tensors[1], 1)
    del tensors
    gc.collect()
    assert all(storage() is not None for storage in storages)
    signal_peers("dropped")
    dist.barrier()

    until(lambda: all(storage() is None for storage in storages))


@ranks(3)
def test_a_shared_tensor(rank: int) -> None:
    import rankwise

    def is_mapped(address: int) -> bool:
        with open("/proc/self/maps") as maps:
            shared = [line.split()[0].split("-") for line in maps if "memfd:" in line]
        return any(int(start, 16) <= address < int(stop, 16) for start, stop in shared)

    data = rankwise.empty(300, 100, dtype=torch.bfloat16)
    address = data.data_ptr()
    assert is_mapped(address)
    same(data, torch.zeros(300, 100, dtype=torch.bfloat16))
    dist.all_reduce(data.fill_(rank + 1)[100:])
    same(data[:, 0].float(), torch.tensor([rank + 1.0] * 100 + [6.0] * 200))

    assert rankwise.empty((0, 3)).shape == (0, 3)
    assert rankwise.empty((), requires_grad=True).is_leaf
    pair = dist.new_group([0, 2])
    if rank != 1:
        small = rankwise.empty(5000, group=pair).fill_(rank)
        dist.all_reduce(small, group=pair, async_op=True).wait()
        same(small, torch.full((5000,), 2.0))

    dist.destroy_process_group()
    view = data[-1]
    del data
    assert view.add_(1).sum() == 700
    del view
    assert not is_mapped(address)
    with pytest.raises(DistBackendError, match="needs a rankwise group"):
        rankwise.empty(4)
