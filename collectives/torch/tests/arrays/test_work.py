"""Asynchronous operations, threads and forks."""

import asyncio
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import rankwise
from jobs import ranks, refused, same
from rankwise import ProcessGroup
from waiting import await_peer, signal_peers, until


@ranks(2)
def test_a_wait_that_times_out_fails_nothing(world: ProcessGroup) -> None:
    data = np.ones(3)
    if world.rank:
        await_peer("waited")
    work = world.start_all_reduce(data)
    if not world.rank:
        for limit in 0, 0.01, timedelta(milliseconds=1):
            with pytest.raises(TimeoutError):
                work.wait(limit)
        for limit in -1, float("nan"), "soon":
            with refused("timeout must be a number of seconds"):
                work.wait(limit)
        assert not work.is_completed() and work.error() is None
        signal_peers("waited")
    until(work.is_completed)
    same(data, [2, 2, 2])
    assert work.wait(float("inf")) is None and work.error() is None


@ranks(2)
def test_an_array_cannot_be_resized_until_its_operation_has_ended(world: ProcessGroup) -> None:
    for name, args in ("start_all_reduce", ()), ("start_recv", (1,)), ("start_send", (1,)):
        data = bytearray(1 << 20)
        if world.rank:
            await_peer(name)
            peer = {"start_recv": world.send, "start_send": world.recv}.get(name, world.all_reduce)
            peer(data, *[0] * len(args))
            continue
        work = getattr(world, name)(data, *args)
        with pytest.raises(BufferError):
            data.clear()
        signal_peers(name)
        work.wait()
        data.clear()


@ranks(2)
def test_dropped_work_keeps_its_arrays_and_goes_on(world: ProcessGroup) -> None:
    data, landing = np.ones(1 << 20), np.zeros((4, 2))
    if world.rank:
        await_peer("dropped")
        world.all_reduce(data)
        assert (data == 2).all()
        world.recv(data, 0)
        assert (data == 7).all()
        assert world.recv_object(0) == "x" * 100_000
        world.send(np.arange(3.0), 0)
        return
    world.start_all_reduce(data)
    world.start_send(np.full(1 << 20, 7.0), 1)
    world.start_send_object("x" * 100_000, 1)
    world.start_recv(landing[:, 1], 1)
    del data
    gc.collect()
    _litter = [np.full(1 << 20, -1.0) for _ in range(3)]
    signal_peers("dropped")
    until(lambda: landing[2, 1] == 2)
    same(landing, [[0, 0], [0, 1], [0, 2], [0, 0]])


@ranks(2)
def test_a_copy_is_made_when_the_operations_turn_comes(world: ProcessGroup) -> None:
    data, gathered = np.ones((2, 2)), np.zeros((2, 4))
    if world.rank:
        await_peer("started")
    works = [world.start_all_reduce(data.T), world.start_all_reduce(data)]
    signal_peers("started")
    world.all_gather(data.T, gathered)
    same(gathered, np.full((2, 4), 4))
    assert [work.wait() for work in works] == [None, None]


@ranks(2)
def test_waiting_frees_the_gil_and_threads_share_a_result(world: ProcessGroup) -> None:
    if world.rank:
        await_peer("waiting")
    work = world.start_all_gather_object([world.rank])
    with ThreadPoolExecutor(3) as pool:
        waits = [pool.submit(work.wait), pool.submit(work.wait), pool.submit(world.barrier)]
        until(lambda: all(it.running() or it.done() for it in waits))
        signal_peers("waiting")
    assert waits[0].result() == [[0], [1]] and waits[0].result() is waits[1].result()
    assert asyncio.run(asyncio.to_thread(world.start_broadcast_object(world.rank).wait)) == 0


@ranks(2)
def test_threads_use_a_subgroup_each_or_share_one(world: ProcessGroup) -> None:
    def loop(group: rankwise.ProcessGroup) -> None:
        for step in range(100):
            data = np.full((3, 2), step).T
            group.all_reduce(data)
            assert (data == 2 * step).all()
            assert world.all_gather_object(world.rank) == [0, 1]

    groups = [world.split(0) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(loop, groups)] == [None] * 3
    for group in groups:
        group.close()


@ranks(1)
def test_an_error_that_nobody_asked_for_comes_from_close(world: ProcessGroup) -> None:
    seen, unseen = world.split(0), world.split(0)
    work = seen.start_broadcast(np.ones(1), root=3)
    until(work.is_completed)
    assert isinstance(work.error(), rankwise.ArgumentError)
    for _ in range(2):
        with refused("root 3 is out of range"):
            work.wait()
    seen.close()
    unseen.start_broadcast(np.ones(1), root=3)
    with refused("root 3 is out of range"):
        unseen.close()
    unseen.close()


@ranks(1)
def test_failed_work_does_not_keep_its_callers_frame_alive(world: ProcessGroup) -> None:
    def step() -> weakref.ref:
        data = np.ones(1)
        work = world.start_broadcast(data, root=3)
        with refused("out of range"):
            work.wait()
        return weakref.ref(data)

    alive = step()
    gc.collect()
    assert alive() is None


@ranks(2)
def test_dropped_groups_do_not_pile_up(world: ProcessGroup) -> None:
    def resources() -> list[int]:
        return [len(os.listdir(f"/proc/self/{it}")) for it in ("fd", "task")]

    pending = world.split(0).start_recv(np.zeros(1), world.rank)
    before = resources()
    for _ in range(40):
        world.split(0).start_barrier().wait()
    assert all(now < then + 20 for now, then in zip(resources(), before, strict=True))
    assert not pending.is_completed()


@pytest.mark.filterwarnings("ignore:.*fork")
@ranks(2)
def test_a_forked_child_is_refused_and_disturbs_nothing(world: ProcessGroup) -> None:
    data = np.ones(4)
    if world.rank:
        await_peer("forked")
    works = [world.start_all_reduce(data), world.start_recv(np.ones((2, 2)).T, 1 - world.rank)]
    if (child := os.fork()) == 0:
        said = []
        for call in *(it.wait for it in works), world.barrier, lambda: world.all_gather_object(0):
            try:
                call()
            except rankwise.Error as error:
                said.append(str(error))
        world.close()
        Path(f"child-{world.rank}").write_text("\n".join(said))
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    said = Path(f"child-{world.rank}").read_text().splitlines()
    assert said == ["a forked child cannot use its parent's process group"] * 4
    signal_peers("forked")
    world.send(np.ones(4), 1 - world.rank)
    for work in works:
        work.wait()
    same(data, [2] * 4)


@ranks(2)
def test_abort_releases_another_thread(world: ProcessGroup) -> None:
    if world.rank:
        await_peer("aborted")
    else:
        threading.Timer(0.05, world.abort, ["out of data"]).start()
    with pytest.raises(rankwise.GroupFailedError, match="rank 0 aborted the group: out of data"):
        world.recv_object(1 - world.rank)
    signal_peers("aborted")
