"""`compress=` and `residual=`. With the transport `tcp`, each rank counts as a host."""

import numpy as np
import pytest
import rankwise
from jobs import ranks, refused, same

LENGTH = 3000


@pytest.fixture(autouse=True)
def apart(monkeypatch):
    monkeypatch.setenv("RANKWISE_TRANSPORT", "tcp")


def values(rank):
    return np.random.default_rng(rank).standard_normal(LENGTH, np.float32)


def all_reduce(world, data, **options):
    world.start_all_reduce(data, **options).wait()
    return data


def reduce_scatter(world, data, **options):
    world.reduce_scatter(data, part := np.empty(LENGTH // world.size, np.float32), **options)
    world.all_gather(part, data)
    return data


def update(world, data, **options):
    def keep(piece):
        piece.weights[:] = piece.gradients

    world.all_reduce_update(data, weights := np.zeros_like(data), "sum", keep, **options)
    return weights


@ranks(3)
def test_the_residuals_hold_what_a_sum_lacks(world):
    exact = sum(map(values, range(3)))
    for call in all_reduce, reduce_scatter, update:
        residuals = {
            "bf16": np.zeros(LENGTH, np.float32),
            "int8": np.zeros(2 * LENGTH, np.float32)[::2],
            "INT4": np.frombuffer(bytearray(4 * LENGTH + 1), np.float32, offset=1),
        }
        for (form, residual), bound in zip(residuals.items(), [0.06, 0.1, 2], strict=True):
            first = call(world, values(world.rank), compress=form, residual=residual)
            assert bound / 100 < abs(first - exact).max() < bound
            same(call(world, values(world.rank), compress=form), first)
            second = call(world, values(world.rank), compress=form, residual=residual)
            world.all_reduce(residual)
            np.testing.assert_allclose(first + second + residual, 2 * exact, atol=1e-5)
    world.all_reduce(np.zeros(0, np.float32), compress="int8", residual=np.zeros(0, np.float32))


@ranks(2)
def test_wrong_arguments_are_refused_and_other_forms_are_a_mismatch(world):
    data = values(0)
    for text, options in {
        "compress must be 'bf16', 'int8' or 'int4', not 'int3'": {"compress": "int3"},
        "compress must be .* not True": {"compress": True},
        "a residual needs compress": {"residual": data.copy()},
        "must have float32, not float64": {"compress": "int8", "residual": np.zeros(LENGTH)},
        "residual shares memory": {"compress": "int8", "residual": data},
        "residual": {"compress": "int8", "residual": np.zeros(7, np.float32)},
        "max": {"compress": "int8", "op": "max"},
    }.items():
        with refused(text):
            world.all_reduce(data, **options)
    with pytest.raises(rankwise.GroupFailedError, match="int8") as raised:
        world.all_reduce(data, compress="int8" if world.rank else None)
    assert raised.value.cause == "mismatch"
