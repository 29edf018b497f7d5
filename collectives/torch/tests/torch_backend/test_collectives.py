"""Every collective, in each way of waiting for it, on each kind of tensor."""

import functools
from collections.abc import Callable

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import all_gather_single, ranks, reduce_scatter_single, same
from torch import Tensor
from torch.distributed import ReduceOp
from waiting import until

SIZE = 3
RANKS = range(SIZE)
FILLER = 7
# Rows enough for several pieces.
MANY = 40_000


class Case:
    """Makes tensors of one dtype and layout, and makes calls in one way."""

    def __init__(self, dtype: torch.dtype, layout: str, rows: int, way: str) -> None:
        self.dtype, self.layout, self.rows, self.way = dtype, layout, rows, way
        self.gaps: list[Tensor] = []

    def data(self, seed: int, rows: int | None = None) -> Tensor:
        shape = (self.rows if rows is None else rows, 2)
        values = torch.randint(0, 5, shape, generator=torch.Generator().manual_seed(seed))
        return (values * (1 + 2j) if self.dtype.is_complex else values).to(self.dtype)

    def lay_out(self, values: Tensor) -> Tensor:
        if self.layout == "transposed":
            return values.t().contiguous().t()
        if self.layout == "strided":
            wide = torch.full((len(values), 4), FILLER).to(self.dtype)
            self.gaps.append(wide[:, 1::2])
            return wide[:, ::2].copy_(values)
        return values.clone()

    def input(self, seed: int, rows: int | None = None) -> Tensor:
        return self.lay_out(self.data(seed, rows))

    def output(self, rows: int | None = None) -> Tensor:
        return self.input(99, rows)

    def total(self, seeds: range | list[int], rows: int | None = None) -> Tensor:
        return functools.reduce(torch.add, (self.data(seed, rows) for seed in seeds))

    def call(self, function: Callable[..., dist.Work], *args: object, **named: object) -> None:
        work = function(*args, **named, async_op=self.way != "blocking")
        if self.way == "wait":
            assert work.wait() and work.is_completed() and work.is_success()
        elif self.way == "poll":
            until(work.is_completed)
        elif self.way == "future":
            work.get_future().wait()
        elif self.way == "dropped":
            del work
            dist.barrier()

    def check_gaps(self) -> None:
        for gap in self.gaps:
            same(gap, torch.full(gap.shape, FILLER).to(self.dtype))


def move(rank: int, case: Case) -> None:
    rows, everyone = case.rows, [case.data(peer) for peer in RANKS]
    data = case.input(rank)
    case.call(dist.broadcast, data, 1)
    same(data, case.data(1))

    own, outputs = case.input(rank), [case.output() for _ in RANKS]
    case.call(dist.all_gather, outputs, own)
    same(outputs, everyone)

    outputs = [case.output(rows * peer) for peer in RANKS]
    case.call(dist.all_gather, outputs, case.input(rank, rows * rank))
    same(outputs, [case.data(peer, rows * peer) for peer in RANKS])

    whole = case.output(rows * SIZE)
    case.call(all_gather_single, whole, own)
    same(whole, torch.cat(everyone))

    outputs = [case.output() for _ in RANKS] if rank == 2 else None
    case.call(dist.gather, own, outputs, dst=2)
    same(outputs, everyone if rank == 2 else None)

    if hasattr(dist, "gather_single"):
        whole = case.output(rows * SIZE) if rank == 1 else None
        case.call(dist.gather_single, own, whole, dst=1)
        same(whole, torch.cat(everyone) if rank == 1 else None)
    same(own, case.data(rank))

    part, inputs = case.output(), [case.input(peer) for peer in RANKS] if rank == 1 else None
    case.call(dist.scatter, part, inputs, src=1)
    same(part, case.data(rank))

    for count in (lambda a, b: rows, lambda a, b: rows * ((a + 2 * b) % 3)):
        sent = [case.data(10 * rank + peer, count(rank, peer)) for peer in RANKS]
        expected = [case.data(10 * peer + rank, count(peer, rank)) for peer in RANKS]
        outputs = [case.output(len(it)) for it in expected]
        case.call(dist.all_to_all, outputs, [case.lay_out(it) for it in sent])
        same(outputs, expected)

        splits = (
            [[len(it) for it in side] for side in (expected, sent)] if count(0, 1) != rows else []
        )
        whole = case.output(sum(map(len, expected)))
        case.call(dist.all_to_all_single, whole, case.lay_out(torch.cat(sent)), *splits)
        same(whole, torch.cat(expected))
    case.call(dist.barrier)


def reduce(rank: int, case: Case) -> None:
    data = case.input(rank)
    case.call(dist.all_reduce, data)
    same(data, case.total(RANKS))

    data = case.input(rank)
    case.call(dist.reduce, data, 1)
    same(data, case.total(RANKS) if rank == 1 else case.data(rank))

    seeds = [10 * peer + rank for peer in RANKS]
    for rows in ([case.rows] * SIZE, [case.rows * peer for peer in RANKS]):
        inputs = [case.input(10 * rank + peer, rows[peer]) for peer in RANKS]
        part = case.output(rows[rank])
        case.call(dist.reduce_scatter, part, inputs)
        same(part, case.total(seeds, rows[rank]))
        same(inputs, [case.data(10 * rank + peer, rows[peer]) for peer in RANKS])

    part, whole = case.output(), torch.cat([case.data(10 * rank + peer) for peer in RANKS])
    case.call(reduce_scatter_single, part, case.lay_out(whole))
    same(part, case.total(seeds))


@pytest.mark.parametrize("way", ["blocking", "wait", "poll", "future", "dropped"])
@pytest.mark.parametrize("layout", ["contiguous", "strided", "transposed"])
@ranks(SIZE)
def test_every_collective(rank: int, layout: str, way: str) -> None:
    for rows in (0, 1, 5, MANY):
        case = Case(torch.float32, layout, rows, way)
        move(rank, case)
        reduce(rank, case)
        case.check_gaps()


@pytest.mark.parametrize("layout", ["contiguous", "strided"])
@ranks(SIZE)
def test_every_dtype(rank: int, layout: str) -> None:
    names = "float16 bfloat16 float64 int8 int16 int32 int64 uint8 bool complex64 complex128"
    for name in names.split():
        case = Case(getattr(torch, name), layout, 5, "blocking")
        move(rank, case)
        reduce(rank, case)
        case.check_gaps()
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.uint16, torch.uint64):
        move(rank, Case(dtype, layout, 5, "wait"))


@ranks(SIZE)
def test_every_reduction(rank: int) -> None:
    integers = torch.tensor([[6, 3, 9], [3, 5, 1], [7, 4, 8]])
    floats = integers.double()
    for op, values, expected in [
        (ReduceOp.PRODUCT, floats, floats.prod(0)),
        (ReduceOp.AVG, floats, floats.sum(0) / 3),
        (ReduceOp.MIN, floats, floats.amin(0)),
        (ReduceOp.MAX, integers, integers.amax(0)),
        (ReduceOp.BAND, integers, functools.reduce(torch.bitwise_and, integers)),
        (ReduceOp.BOR, integers, functools.reduce(torch.bitwise_or, integers)),
        (ReduceOp.BXOR, integers, functools.reduce(torch.bitwise_xor, integers)),
        (dist._make_nccl_premul_sum(0.25), floats, floats.sum(0) / 4),
        (dist._make_nccl_premul_sum(torch.tensor([2.0])), floats, floats.sum(0) * 2),
    ]:
        data = values[rank].clone()
        dist.all_reduce(data, op)
        same(data, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.complex64])
@ranks(SIZE)
def test_each_rank_has_its_own_factor(rank: int, dtype: torch.dtype) -> None:
    op = dist._make_nccl_premul_sum([4.0, -4.0, 0.5][rank])
    # In f16 the first two products would overflow.
    values = torch.tensor([30_000.0, 2.0, 6.0]).to(dtype)
    dist.all_reduce(data := values.clone(), op)
    same(data, values / 2)
    dist.reduce(data := values.clone(), 1, op, async_op=True).wait()
    same(data, values / 2 if rank == 1 else values)
    for whole in (values.clone(), list(values.clone().split(1))):
        function = dist.reduce_scatter if isinstance(whole, list) else reduce_scatter_single
        function(part := values.new_zeros(2)[::2], whole, op)
        same(part, values[rank : rank + 1] / 2)
        same(torch.cat(list(map(torch.atleast_1d, whole))), values)


@pytest.mark.parametrize("count", [2, 100_000])
@ranks(SIZE)
def test_ranks_may_use_different_forms_of_a_call(rank: int, count: int) -> None:
    def parts() -> list[Tensor]:
        return [torch.full((count,), 10.0 * peer + rank) for peer in RANKS]

    world, own, whole = dist.group.WORLD, torch.full((count,), float(rank)), torch.cat(parts())
    [
        lambda: dist.all_gather(outputs := parts(), own) or torch.cat(outputs, out=whole),
        lambda: all_gather_single(whole, own),
        lambda: whole.copy_(functional.all_gather_tensor(own, 0, world).wait()),
    ][rank]()
    same(whole, torch.arange(3.0).repeat_interleave(count))
    [
        lambda: dist.reduce_scatter(own, parts()),
        lambda: reduce_scatter_single(own, torch.cat(parts())),
        lambda: own.copy_(functional.reduce_scatter_tensor(torch.cat(parts()), "sum", 0, world)),
    ][rank]()
    same(own, torch.full((count,), 30.0 * rank + 3))
    [
        lambda: dist.all_to_all(list(whole.split(count)), parts()),
        lambda: dist.all_to_all_single(whole, torch.cat(parts())),
        lambda: dist.all_to_all_single(whole, torch.cat(parts()), [count] * 3, [count] * 3),
    ][rank]()
    same(whole, (torch.arange(3.0) + 10 * rank).repeat_interleave(count))
    own.fill_(1)
    [
        lambda: world.allreduce_coalesced([own]).wait(),
        lambda: world.allreduce(tensor=own).wait(),
        lambda: dist.all_reduce(own),
    ][rank]()
    same(own, torch.full((count,), 3.0))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("device", [None, torch.device("cpu")])
@ranks(SIZE)
def test_coalesced_calls(rank: int, device: torch.device | None) -> None:
    def tensors(value: float, parts: int = 1) -> list[Tensor]:
        strided = torch.full((parts * 2, 2), value)[:, 0]
        return [torch.full((parts * 3,), value), strided, torch.full((parts,), value).double()]

    data = tensors(rank + 1.0)
    with dist._coalescing_manager(device=device, async_ops=True) as manager:
        for tensor in data:
            dist.all_reduce(tensor)
    manager.wait()
    same(data, tensors(6.0))

    wholes = tensors(0.0, SIZE)
    with dist._coalescing_manager(device=device):
        for whole, part in zip(wholes, tensors(float(rank)), strict=True):
            all_gather_single(whole, part)
    same(wholes, [torch.cat(it) for it in zip(*(tensors(float(r)) for r in RANKS), strict=True)])

    with dist._coalescing_manager(device=device):
        for part, whole in zip(data, wholes, strict=True):
            reduce_scatter_single(part, whole)
    same(data, tensors(3.0 * rank))

    outputs = [tensors(9.0)[:2] for _ in RANKS]
    future = dist.all_gather_coalesced(outputs, tensors(float(rank))[:2], async_op=True)
    same(future.wait(), outputs)
    same(outputs, [tensors(float(peer))[:2] for peer in RANKS])


@ranks(SIZE)
def test_objects(rank: int) -> None:
    objects = [{"rank": peer, "text": "x" * 1000 * peer} for peer in RANKS]
    found = [None] * SIZE
    dist.all_gather_object(found, objects[rank])
    assert found == objects
    found = [None] * SIZE if rank == 1 else None
    dist.gather_object(objects[rank], found, dst=1)
    assert found == (objects if rank == 1 else None)
    found = [objects[rank]]
    dist.broadcast_object_list(found, src=2)
    assert found == [objects[2]]
    dist.scatter_object_list(found, objects if rank == 0 else None)
    assert found == [objects[rank]]
    if rank == 0:
        dist.send_object_list(objects, dst=2)
    elif rank == 2:
        found = [None] * SIZE
        assert dist.recv_object_list(found, src=0) == 0
        assert found == objects


@ranks(SIZE)
def test_functional_collectives(rank: int) -> None:
    world, own = dist.group.WORLD, torch.arange(3.0) + 10 * rank
    total = torch.arange(3.0) * 3 + 30
    same(functional.all_reduce(own, "sum", world).wait(), total)
    same(functional.broadcast(own, 1, world).wait(), torch.arange(3.0) + 10)
    same(functional.reduce_scatter_tensor(own, "sum", 0, world).wait(), total[rank : rank + 1])
    same(functional.all_to_all_single(own, None, None, world).wait(), torch.arange(3.0) * 10 + rank)
    gathered = functional.all_gather_tensor(own[:1], 0, world)
    dist.all_reduce(gathered)  # Not yet waited for.
    same(gathered + 0, torch.arange(3.0) * 30)
    compiled = torch.compile(
        lambda x: functional.all_reduce(x * 2, "sum", world) + 1,
        backend="aot_eager",
        fullgraph=True,
    )
    same(compiled(own), total * 2 + 1)


@ranks(SIZE)
def test_the_groups_own_short_forms(rank: int) -> None:
    world, data = dist.group.WORLD, torch.tensor([rank + 1.0])
    assert world._get_backend(torch.device("cpu")).name() == dist.get_backend() == "rankwise"
    same(world.allreduce(data).get_future().wait(), [torch.tensor([6.0])])
    world.allreduce([data.add_(rank)], op=ReduceOp.MAX).wait()
    world.broadcast(data.add_(rank), 1).wait()
    world.reduce(data, 2, ReduceOp.SUM).wait()
    outputs = [torch.zeros(1) for _ in RANKS]
    work = world.allgather(outputs, data)
    world.barrier().wait()
    same(torch.cat(work.result()), torch.tensor([9.0, 9.0, 27.0]))


@ranks(SIZE)
def test_several_tensors_from_each_rank(rank: int) -> None:
    def pair(peer: int = rank) -> list[Tensor]:
        """The first is strided, and they share a storage."""
        both = torch.full((2, 4), 2 * peer + 1)
        both[1] += 1
        return [both[0, ::2], both[1, :2]]

    world = dist.group.WORLD
    totals = {"SUM": 21, "PRODUCT": 720, "MIN": 1, "MAX": 6, "BAND": 0, "BOR": 7, "BXOR": 7}
    for name, total in totals.items():
        world.allreduce(data := pair(), op=getattr(ReduceOp, name)).wait()
        same(data, [torch.full((2,), total)] * 2)
    world.allreduce(data := [it.to_sparse() for it in pair()]).wait()
    same([it.to_dense() for it in data], [torch.full((2,), 21)] * 2)

    options = dist.BroadcastOptions()
    for options.rootRank, options.rootTensor in ((1, 0), (2, 1)):
        world.broadcast(data := pair(), options).wait()
        same(data, [pair(options.rootRank)[options.rootTensor]] * 2)

    outputs = [[it for _ in RANKS for it in pair(9)] for _ in range(2)]
    same(world.allgather(outputs, pair()).get_future().wait(), outputs)
    same(outputs, [[it for peer in RANKS for it in pair(peer)]] * 2)

    ones = torch.ones(2)
    for message, call in [
        ("is empty", lambda: world._get_backend(ones.device).allreduce([])),
        ("mixes Sparse and Strided", lambda: world.allreduce([ones.to_sparse(), ones])),
        ("mixes shapes", lambda: world.allreduce([ones, ones[1:]])),
        ("BOR cannot reduce several", lambda: world.allreduce([ones, ones], op=ReduceOp.BOR)),
        ("root tensor 1 is out of range", lambda: world.broadcast([ones], options)),
        ("3 items, but must have 6", lambda: world.allgather([[ones] * 3] * 2, [ones] * 2)),
    ]:
        with pytest.raises(dist.DistBackendError, match=message):
            call()
    dist.barrier()


@ranks(SIZE)
def test_the_profiler_sees_operations(rank: int) -> None:
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(4, 2))
        dist.broadcast(torch.ones(3), 0, async_op=True).wait()
    events = [(it.name, it.input_shapes) for it in profile.events() if "rankwise" in it.name]
    assert events == [("rankwise:all_reduce", [[4, 2]]), ("rankwise:broadcast", [[3]])]


@ranks(SIZE)
def test_a_raw_operator_reaches_the_backend(rank: int) -> None:
    data, world = torch.tensor([float(rank)]), dist.group.WORLD.boxed()
    _, work = torch.ops.c10d.broadcast_([data], world, 2, 0, True, -1)
    dist.Work.unbox(work).wait()
    same(data, torch.tensor([2.0]))
