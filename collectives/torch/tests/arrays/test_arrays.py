"""What counts as an array."""

import array
import ctypes
import gc
import mmap
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
import rankwise
from jobs import ranks, refused, same
from numpy.lib.stride_tricks import as_strided
from rankwise import ProcessGroup


class Foreign:
    """An array that has only DLPack. `changes` are bytes to overwrite in the structure."""

    def __init__(self, data: np.ndarray, changes: dict[int, int] | None = None) -> None:
        self.data, self.changes = data, changes or {}

    def __dlpack__(self, **options: object) -> object:
        capsule = self.data.__dlpack__(**options)
        pointer = ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        for offset, value in self.changes.items():
            address = pointer(capsule, b"dltensor_versioned") + offset
            ctypes.c_uint8.from_address(address).value = value
        return capsule


MAJOR, FLAGS, DEVICE, CODE = 0, 24, 40, 52


class Legacy(Foreign):
    def __dlpack__(self) -> object:
        return self.data.__dlpack__()


@ranks(2)
def test_every_dtype_keeps_its_meaning(world: ProcessGroup) -> None:
    names = {"?": "bool", "q": "i64", "Q": "u64", "F": "complex64", "D": "complex128"}
    for code in "?bhilqBHILQefdFD":
        for wrap in (lambda it: it), Foreign:
            data = np.array([0, 1, world.rank * 40], code)
            world.all_reduce(wrap(data))
            same(data, np.array([0, 2, 40]).astype(code))
            name = names.get(code, f"{data.dtype.kind}{8 * data.itemsize}")
            assert f"{name} x " in world.history()[-1]


@ranks(2)
def test_bfloat16_by_ml_dtypes_meets_bfloat16_by_dlpack(world: ProcessGroup) -> None:
    data = np.array([[1.5, 2.0**100], [-3, 0]], ml_dtypes.bfloat16).T
    world.all_reduce(Foreign(data.view("u2"), {CODE: 4}) if world.rank else data)
    same(data.astype("f8"), [[3, -6], [2.0**101, 0]])
    world.all_reduce_update(data, data, "avg", lambda it: it.weights.fill(it.gradients[0]))
    same(data.astype("f8"), [[3, 3], [2.0**101, 2.0**101]])


@pytest.mark.parametrize(("name", "code"), [("float8_e4m3fn", 10), ("float8_e5m2", 12)])
@ranks(2)
def test_8_bit_floats_by_ml_dtypes_meet_those_by_dlpack(
    world: ProcessGroup, name: str, code: int
) -> None:
    data = np.array([[1.5, 96], [-3, 0]], getattr(ml_dtypes, name)).T
    world.all_reduce(Foreign(data.view("u1"), {CODE: code}) if world.rank else data)
    same(data.astype("f8"), [[3, -6], [192, 0]])
    weights = np.zeros(4, "c16")

    def update(piece: rankwise.Piece) -> None:
        piece.weights[:] = piece.gradients.astype("f8") * 1j

    world.all_reduce_update(data, weights, "avg", update)
    same(weights, [3j, -6j, 192j, 0])


@pytest.mark.parametrize(
    "dtypes",
    [
        {"f8e4m3": ml_dtypes.float8_e4m3fn, "f8e5m2": ml_dtypes.float8_e5m2},
        {"complex64": "c8", "f32": "f4"},
    ],
)
@ranks(2)
def test_dtypes_of_the_same_bytes_are_told_apart(
    world: ProcessGroup, dtypes: dict[str, object]
) -> None:
    with pytest.raises(rankwise.GroupFailedError) as caught:
        world.all_reduce(np.zeros(8, "u1").view([*dtypes.values()][world.rank]))
    assert caught.value.cause == "mismatch" and all(it in str(caught.value) for it in dtypes)


@ranks(2)
def test_the_standard_librarys_buffers(world: ProcessGroup) -> None:
    text = bytearray(6)
    world.all_gather([b"abc", memoryview(b"d-e-f")[::2]][world.rank], text)
    assert text == b"abcdef"
    numbers = array.array("d", [1, 2]) if world.rank else (ctypes.c_double * 2)(10, 20)
    world.all_reduce(numbers)
    assert [*numbers] == [11, 22]
    number = (ctypes.c_int32.__ctype_be__ if world.rank else ctypes.c_int32)(200)
    world.all_reduce(number)
    assert number.value == 400
    with mmap.mmap(-1, 8) as mapped:
        mapped[0] = world.rank + 5
        world.broadcast(mapped, 1)
        assert mapped[0] == 6


@ranks(2)
def test_scalars_and_empty_and_unaligned_arrays(world: ProcessGroup) -> None:
    loss, both = np.array(1.5), np.empty(2, "f4")
    world.all_reduce(loss)
    world.all_gather(np.float32(world.rank), both)
    assert (loss, both.tolist()) == (3, [0, 1])
    world.all_reduce(np.empty((3, 0, 2))[::2])
    world.all_reduce(Foreign(np.empty(0)))
    world.all_reduce_coalesced([])
    for count in 3, 100_000:
        unaligned = np.frombuffer(bytearray(8 * count + 1), "f8", offset=1)
        unaligned[:] = 2
        world.all_reduce(unaligned)
        assert (unaligned == 4).all()
    for value in 1.5, [1, 2], "text", None:
        with refused("neither the buffer protocol nor DLPack"):
            world.all_reduce(value)


@ranks(1)
def test_random_views_are_read_and_written_in_c_order(world: ProcessGroup) -> None:
    random = np.random.default_rng(0)
    for _ in range(500):
        shape = random.integers(1, 6, random.integers(1, 5))
        dtype = random.choice(["u1", "i2", ">i2", "f4", ">f8", "c16", ">c8"])
        base = random.integers(1, 99, shape).astype(dtype)
        steps = random.choice([1, 1, 2, -1, -2], len(shape))
        index, axes = tuple(slice(None, None, it) for it in steps), random.permutation(len(shape))
        view, expected = base[index].transpose(axes), base.copy()
        wrap = Foreign if base.dtype.isnative and random.integers(2) else lambda it: it
        flat = np.empty(view.size, base.dtype.newbyteorder("="))
        world.all_gather(wrap(view), flat)
        same(flat, view.ravel())
        world.all_gather(flat + 1, wrap(view))
        expected[index] += 1
        same(base, expected)


@ranks(2)
def test_what_cannot_be_written_is_refused_as_an_output_and_taken_as_an_input(
    world: ProcessGroup,
) -> None:
    frozen = np.ones(4, "u1")
    frozen.flags.writeable = False
    with open(f"file-{world.rank}", "w+b") as file:
        file.write(b"\1" * 4)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 4, prot=mmap.PROT_READ)
    for data, reason in [
        (frozen, "is read-only"),
        (b"\1" * 4, "is read-only"),
        (mapped, "is read-only"),
        (Foreign(frozen), "is read-only"),
        (Legacy(np.ones(4, "u1")), "counts as read-only"),
        (Foreign(np.ones(4, "u1"), {FLAGS: 2}), "exports only a copy"),
        (as_strided(np.ones(1, "u1"), [4], [0]), "has several elements in one place"),
        (as_strided(np.ones(3, "u1"), [2, 2], [1, 1]), "has several elements in one place"),
    ]:
        for call in world.all_reduce, world.start_all_reduce, world.recv_any, world.start_recv_any:
            with refused(f"the data would be written, but {reason}"):
                call(data)
        with refused(f"the output would be written, but {reason}"):
            world.all_gather(b"ab", data)
        output = np.zeros(4, "u1")
        world.broadcast(output if world.rank else data, root=0)
        world.reduce(output if world.rank else data, root=1)
        same(output, [2 * world.rank] * 4)


@ranks(1)
def test_unknown_elements_and_memory_are_refused(world: ProcessGroup) -> None:
    for dtype in object, "i4,f4", "U2", "S2", "M8[s]", np.longdouble, ml_dtypes.float8_e5m2fnuz:
        data = np.zeros(2, dtype)
        with refused("the data") as caught:
            world.broadcast(data)
        assert str(data.dtype) in str(caught.value)
    for changes, text in [
        ({DEVICE: 2}, "host memory"),
        ({MAJOR: 2}, "version 2"),
        ({CODE: 9}, "9"),
    ]:
        with refused(text):
            world.broadcast(Foreign(np.ones(2), changes))
    with refused("the data is a masked array"):
        world.all_reduce(np.ma.masked_array([1.0, 1e20], [False, True]))
    with refused("the output is f32, but must be complex64"):
        world.all_gather(np.ones(2, "c8"), np.ones(4, "f4"))
    with refused("the output is f32, but must be f64"):
        world.all_gather(np.ones(2), np.ones(2, "f4"))


@ranks(2)
def test_complex_numbers_are_never_cut_in_two(world: ProcessGroup) -> None:
    with refused("3 elements"):
        world.all_to_all(np.ones(3, "c8"), np.ones(3, "c8"))
    with refused("3 elements"):
        world.all_gather_in_place(np.ones(3, "c8"))


@pytest.mark.parametrize("count", [4, 400_000])
@ranks(2)
def test_arrays_of_one_call_may_overlap(world: ProcessGroup, count: int) -> None:
    def fresh(rank: int = world.rank) -> np.ndarray:
        return np.arange(2.0 * count) + rank * 0.25

    def part(rank: int) -> np.ndarray:
        return fresh(rank).reshape(2, -1)[world.rank]

    data = fresh()
    world.all_to_all(data, data)
    assert (data == np.concatenate([part(0), part(1)])).all()
    data = fresh()
    world.all_gather(data[1 : count + 1], data)
    assert (data == np.concatenate([fresh(it)[1 : count + 1] for it in range(2)])).all()
    data = fresh()
    world.reduce_scatter(data, data[1 : count + 1])
    assert (data[1 : count + 1] == part(0) + part(1)).all()
    data = fresh()
    world.all_reduce_coalesced([data[2:], data, data[:3], data[::2], data])
    assert (data == fresh(0) + fresh(1)).all()


@ranks(1)
def test_no_reference_is_left_behind(world: ProcessGroup) -> None:
    data = np.ones((4, 4))
    for it in data, data.T, Foreign(data), Legacy(data), data.view("V8"):
        before = sys.getrefcount(it), sys.getrefcount(data)
        for call in world.all_reduce, lambda it: world.start_all_reduce(it).wait():
            try:
                call(it)
            except ValueError:
                assert isinstance(it, Legacy) or it.dtype.kind == "V"
        gc.collect()
        assert (sys.getrefcount(it), sys.getrefcount(data)) == before
    data = np.ones(3)
    alive = weakref.ref(data)
    world.start_all_reduce(data)
    del data
    world.barrier()
    world.close()
    assert alive() is None
