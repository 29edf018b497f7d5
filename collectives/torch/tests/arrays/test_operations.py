"""Every operation, in both forms, on every layout."""

import itertools
import pickle
from collections.abc import Callable

import numpy as np
import pytest
import rankwise
from jobs import ranks, refused, same
from rankwise import ProcessGroup

LAYOUTS = {
    "plain": lambda it: it.copy(),
    "strided": lambda it: np.repeat(it, 2, axis=-1)[..., ::2],
    "fortran": lambda it: np.array(it, order="F"),
    "reversed": lambda it: it[::-1].copy()[::-1],
    "swapped": lambda it: it.astype(it.dtype.newbyteorder()),
}


def form(world: ProcessGroup, is_blocking: bool) -> Callable[..., object]:
    def call(name: str, *args: object, **options: object) -> object:
        if is_blocking:
            return getattr(world, name)(*args, **options)
        return getattr(world, f"start_{name}")(*args, **options).wait()

    return call


def exercise(world: ProcessGroup, call: Callable[..., object], lay: Callable, dtype: str) -> None:
    rank, size = world.rank, world.size
    unit = 1 + 2j if dtype.startswith("c") else 1
    data = [((np.arange(24).reshape(6, 4) * (it + 1) + it) * unit).astype(dtype) for it in range(3)]
    ours, total = data[rank], sum(data)
    counts, cuts = [4, 0, 20], [slice(0, 1), slice(1, 1), slice(1, 6)]
    part = slice(2 * rank, 2 * rank + 2)

    def blank(*shape: int) -> np.ndarray:
        return lay(np.full(shape, 99, dtype))

    def check(name: str, *args: object, at: int, expected: object, **options: object) -> None:
        inputs = [(it, it.copy()) for it in args[:at] if isinstance(it, np.ndarray)]
        assert call(name, *args, **options) is None
        if args[at] is not None:
            same(args[at], expected)
        for array, before in inputs:
            same(array, before)

    def on_root(array: np.ndarray) -> np.ndarray | None:
        return array if rank == 2 else None

    call("barrier")
    check("broadcast", lay(ours), root=1, at=0, expected=data[1])
    check("broadcast_coalesced", [lay(ours), ours * 2], at=0, expected=[data[0], data[0] * 2])
    check("all_reduce", lay(ours), at=0, expected=total)
    check("all_reduce_coalesced", (ours * 2, lay(ours)), at=0, expected=[total * 2, total])
    check("reduce", lay(ours), "sum", 2, at=0, expected=total if rank == 2 else ours)
    check("all_gather", lay(ours), blank(3, 6, 4), at=1, expected=data)
    pieces = np.concatenate([data[it][cuts[it]] for it in range(size)])
    check("all_gather_uneven", lay(ours[cuts[rank]]), blank(6, 4), counts, at=1, expected=pieces)
    mixed = np.concatenate([data[it][2 * it : 2 * it + 2] for it in range(size)])
    check("all_gather_in_place", lay(ours), at=0, expected=mixed)
    outputs = [blank(3, 6, 4), blank(3, 6, 4)]
    expected = [data, np.multiply(data, 2)]
    check("all_gather_coalesced", [lay(ours), ours * 2], outputs, at=1, expected=expected)
    check("gather", lay(ours), on_root(blank(3, 6, 4)), 2, at=1, expected=data)
    piece, whole = lay(ours[cuts[rank]]), on_root(blank(6, 4))
    check("gather_uneven", piece, whole, np.array(counts), root=2, at=1, expected=pieces)
    check("scatter", on_root(lay(ours)), blank(2, 4), 2, at=1, expected=data[2][part])
    piece, expected = blank(counts[rank] // 4, 4), data[2][cuts[rank]]
    check("scatter_uneven", on_root(lay(ours)), piece, counts, 2, at=1, expected=expected)
    check("reduce_scatter", lay(ours), blank(2, 4), at=1, expected=total[part])
    check("reduce_scatter_uneven", lay(ours), piece, counts, at=1, expected=total[cuts[rank]])
    check("reduce_scatter_coalesced", [lay(ours)], [blank(2, 4)], at=1, expected=[total[part]])
    check("all_to_all", lay(ours), blank(3, 2, 4), at=1, expected=[it[part] for it in data])
    output, expected = blank(3, *piece.shape), [it[cuts[rank]] for it in data]
    check("all_to_all_uneven", lay(ours), output, counts, [piece.size] * 3, at=1, expected=expected)

    after, before = (rank + 1) % size, (rank - 1) % size
    for name, *source in [("recv", before), ("recv_any",)]:
        call("send", lay(ours), after, tag=5)
        output = blank(7, 4)
        received = call(name, output, *source, tag=5)
        assert (received.source, received.len) == (before, 24)
        same(output, [*data[before], [99] * 4])


@pytest.mark.parametrize("is_blocking", [True, False])
@ranks(3)
def test_ranks_with_different_layouts_get_the_same_results(
    world: ProcessGroup, is_blocking: bool
) -> None:
    layouts = [*LAYOUTS.values()]
    for shift, dtype in itertools.product(range(len(layouts)), ["i2", "f4", "f8", "c8", "c16"]):
        lay = layouts[(world.rank + shift) % len(layouts)]
        exercise(world, form(world, is_blocking), lay, dtype)


@ranks(3)
def test_reductions(world: ProcessGroup) -> None:
    values = np.array([[6, 1], [3, 7], [12, 4]])
    expected = {
        "sum": [21, 12],
        "avg": [7, 4],
        "product": [216, 28],
        "min": [3, 1],
        "MAX": [12, 7],
        "and": [0, 0],
        "or": [15, 7],
        "xor": [9, 2],
    }
    for op, result in expected.items():
        data = values[world.rank].copy()
        world.all_reduce(data, op)
        same(data, result)
    data = values[world.rank].astype("f4")
    world.all_reduce(data, op=rankwise.ScaledSum(0.5))
    same(data, [10.5, 6])
    with refused("xor cannot reduce f32"):
        world.all_reduce(data, "xor")
    with refused("op must be 'sum', .* not 'mean'"):
        world.all_reduce(data, "mean")
    data = np.array([1 + 2j, 3 - 4j, -1 + 8j], ">c8" if world.rank else "c8")[world.rank, ...]
    world.all_reduce(data, "product")
    same(data, -27 + 86j)
    with refused("max cannot reduce complex64"):
        world.all_reduce(data, "max")


@pytest.mark.parametrize("is_blocking", [True, False])
@ranks(3)
def test_objects(world: ProcessGroup, is_blocking: bool) -> None:
    call, rank = form(world, is_blocking), world.rank
    objects = [None, {"text": "é" * 100_000}, (1.5, b"")]
    assert call("broadcast_object", objects[1] if rank == 1 else (lambda: 0), 1) == objects[1]
    assert call("all_gather_object", objects[rank]) == objects
    assert call("gather_object", objects[rank], root=2) == (objects if rank == 2 else None)
    assert call("scatter_object", objects if rank == 0 else None) == objects[rank]
    sent = [[rank] * (10 * to) for to in range(3)]
    assert call("all_to_all_object", sent) == [[source] * (10 * rank) for source in range(3)]
    assert world.history()[-1] == "all_to_all_object()"
    if rank == 0:
        assert [world.recv_object(1, 9) for _ in objects] == objects
        assert world.recv_any_object() == (objects[1], 2)
    elif rank == 1:
        for it in objects:
            call("send_object", it, 0, 9)
    else:
        call("send_object", objects[1], 0)


class Bomb:
    def __reduce__(self) -> tuple[object, ...]:
        return int, ("no number",)


@ranks(2)
def test_objects_that_cannot_travel_leave_the_group_working(world: ProcessGroup) -> None:
    with pytest.raises(TypeError, match="cannot pickle"):
        world.all_gather_object(it for it in "a generator")
    with pytest.raises(ValueError, match="no number"):
        world.broadcast_object(Bomb())
    with refused("objects must be a list of 2, one for each rank, not 3 of them"):
        world.all_to_all_object([1, 2, 3])
    with refused("root 2 is out of range"):
        world.broadcast_object(0, 2)
    assert world.all_gather_object(world.rank) == [0, 1]


@ranks(1)
def test_a_pickle_has_a_limit(world: ProcessGroup) -> None:
    with refused("over the limit of 1073741824"):
        world.broadcast_object(bytes(1 << 30))


@ranks(1)
def test_plain_bytes_are_never_unpickled(world: ProcessGroup) -> None:
    message = pickle.dumps(7)
    world.send(message, 0)
    with pytest.raises(rankwise.UnfitError) as caught:
        world.recv_object(0)
    buffer = bytearray(caught.value.len)
    world.recv(buffer, caught.value.rank)
    assert buffer == message


@pytest.mark.parametrize("is_blocking", [True, False])
@ranks(3)
def test_an_update_inside_the_all_reduce(world: ProcessGroup, is_blocking: bool) -> None:
    count = 100_001
    gradients = (np.arange(count) % 64 * (world.rank + 1)).astype("f2")
    weights, shard = np.ones(2 * count, "f4")[:: 2 if world.rank else 1][:count], world.shard(count)
    momentum, kept = np.zeros(shard.stop - shard.start), []

    def update(piece: rankwise.Piece) -> None:
        kept.append(piece)
        momentum[piece.range_in_shard] += piece.gradients
        if world.rank:
            piece.weights -= piece.gradients
        else:
            piece.weights = piece.weights - piece.gradients

    form(world, is_blocking)("all_reduce_update", gradients, weights, "avg", update)
    mean = np.arange(count) % 64 * 2
    same(weights, 1 - mean)
    same(momentum, mean[shard])
    for piece in kept:
        same(piece.gradients, mean[piece.range])


@pytest.mark.parametrize("is_blocking", [True, False])
@ranks(2)
def test_an_update_that_raises_fails_the_group_with_its_text(
    world: ProcessGroup, is_blocking: bool
) -> None:
    def update(piece: rankwise.Piece) -> None:
        with refused("cannot call|can call only"):
            world.barrier()
        if world.rank == 1:
            raise KeyError("no such layer")

    with pytest.raises(KeyError if world.rank else rankwise.GroupFailedError, match="such layer"):
        form(world, is_blocking)("all_reduce_update", np.ones(8), np.ones(8), "sum", update)
    assert world.error().rank == 1


@ranks(1)
def test_an_update_that_returns_its_result_is_refused(world: ProcessGroup) -> None:
    with pytest.raises(TypeError, match="must change piece.weights"):
        world.all_reduce_update(np.ones(8), np.ones(8), "sum", lambda it: it.weights - it.gradients)


@ranks(4)
def test_subgroups(world: ProcessGroup) -> None:
    with world.split(world.rank % 2, key=-world.rank) as column:
        assert column.world_ranks == [world.rank % 2 + 2, world.rank % 2]
        assert column.all_gather_object(world.rank) == column.world_ranks
        assert (column.is_encrypted, column.fabric) == (False, None)
        assert (column.rank, column.size, column.hosts) == (1 - world.rank // 2, 2, [[0, 1]])
    ends = world.subgroup([3, 0])
    assert (ends is None) == (world.rank in (1, 2))
    with ends or world.subgroup_among(range(1, 3), serial=1, timeout=50) as pair:
        assert pair.broadcast_object(world.rank) == (3 if ends else 1)
        assert pair.timeout == (60 if ends else 50)
    with pytest.raises(rankwise.Error, match="closed"):
        pair.barrier()
    with refused("colour must be an integer from 0 up"):
        world.split(-1)


@ranks(2)
def test_shared_buffers(world: ProcessGroup) -> None:
    with world.split(0) as group:
        shared = group.shared_buffer((4, 5000), np.float32)
        assert shared.dtype == np.float32 and shared.shape == (4, 5000) and not shared.any()
        with open("/proc/self/maps") as maps:
            rows = [line.replace("-", " ", 1).split() for line in maps]
        home = [it for it in rows if int(it[0], 16) <= shared.ctypes.data < int(it[1], 16)]
        assert [it[2] for it in home] == ["rw-s"]
        shared += world.rank + 1
        group.all_reduce(shared[1:3])
        assert group.shared_buffer(0).shape == (0,)
        for shape, dtype in [(-1, "f4"), (2, object), (2, "no type"), (1 << 59, "f8")]:
            with refused("shared buffer"):
                group.shared_buffer(shape, dtype)
    row = shared[:, 0]
    del shared, group
    same(row, [world.rank + 1, 3, 3, world.rank + 1])
