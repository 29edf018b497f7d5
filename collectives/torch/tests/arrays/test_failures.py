"""Errors, recovery, signals, and how a program ends."""

import inspect
import os
import pickle
import signal
import socket

import numpy as np
import pytest
import rankwise
from jobs import file_barrier, ranks, refused, same, script
from rankwise import GroupFailedError, ProcessGroup
from waiting import await_peer, signal_peers, until


@ranks(3, dying=[0])
def test_survivors_learn_who_died_and_shrink(world: ProcessGroup) -> None:
    if world.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(GroupFailedError, match="rank 0 died") as caught:
        world.all_reduce(np.ones(5, "f4"))
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert (error.rank, error.ranks, error.cause) == (0, [0], "died")
        assert (error.host, error.operation) == (socket.gethostname(), "all_reduce(sum, f32 x 5)")
    assert world.error().cause == "died"
    with world.shrink(patience=30) as survivors:
        assert survivors.all_gather_object(world.rank) == survivors.world_ranks == [1, 2]


REFUSALS = {
    "read-only": lambda world: world.all_reduce(bytes(8)),
    "started": lambda world: world.start_all_reduce(np.ones(1, object)),
    "op": lambda world: world.all_reduce(np.ones(1), op=5),
    "root": lambda world: world.broadcast(np.ones(1), root=-1),
    "counts": lambda world: world.all_gather_uneven(np.ones(1), np.ones(3), [1, 1.5, 1]),
    "pickle": lambda world: world.all_gather_object(it for it in "a generator"),
    "subgroup": lambda world: world.subgroup("all"),
    "shared": lambda world: world.shared_buffer(-1),
    "missing": lambda world: world.all_reduce(),
    "misspelt": lambda world: world.start_all_reduce(np.ones(1), opp="sum"),
    "twice": lambda world: world.all_reduce(np.ones(1), np.ones(1), op="sum"),
    "surplus": lambda world: world.barrier(1),
    "split": lambda world: world.split(color=0),
    "no ranks": lambda world: world.subgroup(),
    "no shape": lambda world: world.shared_buffer(dtype="f4"),
}


@pytest.mark.parametrize("refusal", REFUSALS)
@ranks(3)
def test_the_call_after_a_refused_one_does_not_match_the_peers(
    world: ProcessGroup, refusal: str
) -> None:
    if world.rank == 1:
        with pytest.raises((rankwise.ArgumentError, TypeError)):
            REFUSALS[refusal](world)
    with pytest.raises(GroupFailedError, match="refused") as caught:
        world.all_reduce(np.ones(1))
    assert caught.value.cause == "mismatch" and 1 in caught.value.ranks


@ranks(2)
def test_collectives_take_arguments_as_python_functions_do(world: ProcessGroup) -> None:
    data = np.array([world.rank + 1])
    for call, text in [
        (lambda: world.reduce(op="max"), r"reduce\(\) needs 'data'"),
        (lambda: world.start_reduce(data, rot=1), r"start_reduce\(\) has no argument 'rot'"),
        (lambda: world.reduce(data, "max", op="max"), "two values for 'op'"),
        (lambda: world.reduce(data, "max", 1, 2), "at most 3 arguments, not 4"),
    ]:
        with pytest.raises(TypeError, match=text):
            call()
    with refused("counts must be a sequence"):
        world.all_gather_uneven(data[: world.rank], data, {0: 1, 1: 0})
    world.reduce(root=1, data=data, op="sum")
    same(data, [[1], [3]][world.rank])
    assert str(inspect.signature(world.start_reduce)) == "(data, op='sum', root=0)"
    assert str(inspect.signature(world.split)) == "(colour, key=0)"
    assert world.barrier.__doc__ == "Waits until every rank has called it."


@ranks(2)
def test_a_mismatch_of_objects_names_the_programs_calls(world: ProcessGroup) -> None:
    with pytest.raises(GroupFailedError, match=r"all_gather_object\(\).* gather_object\(\)"):
        (world.gather_object if world.rank else world.all_gather_object)(0)


@pytest.mark.parametrize("setter", ["set_timeout", "set_collective_timeout"])
@ranks(2)
def test_a_late_rank_is_named(world: ProcessGroup, setter: str) -> None:
    world.set_timeout(1000)
    world.set_collective_timeout(None)
    with refused("longer than zero"):
        getattr(world, setter)(0)
    getattr(world, setter)(0.2)
    if world.rank:
        # Until the news has come, its barrier would succeed, as rank 0 has been there.
        until(world.error)
    with pytest.raises(GroupFailedError) as caught:
        world.barrier()
    assert (caught.value.cause, caught.value.rank) == ("late", 1)
    file_barrier(world, "failed")


@ranks(3)
def test_a_rank_that_comes_too_late_to_a_shrink_is_excluded(world: ProcessGroup) -> None:
    if world.rank == 2:
        await_peer("shrunk")
        with pytest.raises(rankwise.ExcludedError) as caught:
            world.shrink(30)
        assert caught.value.survivors == [0, 1]
        signal_peers("told")
        return
    while True:
        try:
            survivors = world.shrink(0.3)
            break
        except rankwise.NoMajorityError as error:
            assert error.present == [world.rank]
    signal_peers("shrunk")
    await_peer("told")
    survivors.close()


@ranks(2)
def test_options_as_arguments(world: ProcessGroup) -> None:
    with rankwise.ProcessGroup.from_env(timeout=45, check_finite=True) as checking:
        assert checking.timeout == 45
        file_barrier(checking, "checking")
        with pytest.raises(GroupFailedError) as caught:
            checking.all_reduce(np.array([1.0, np.nan if world.rank else 1]))
        assert (caught.value.cause, caught.value.rank) == ("not_finite", 1)
    os.environ["RANKWISE_TRANSPORT"] = "pigeon"
    with pytest.raises(rankwise.Error, match="RANKWISE_TRANSPORT"):
        rankwise.ProcessGroup.from_env()


@ranks(1)
def test_a_message_that_does_not_fit_stays(world: ProcessGroup) -> None:
    world.send(np.arange(3), 0)
    with pytest.raises(rankwise.UnfitError) as caught:
        world.start_recv(np.zeros(4, int)[::2], 0).wait()
    data = np.zeros(caught.value.len, int)
    world.recv(data, 0)
    same(data, [0, 1, 2])


@ranks(2)
def test_an_exception_in_a_with_block_reaches_the_peers(world: ProcessGroup) -> None:
    expected = (
        (KeyError, "shard") if world.rank else (GroupFailedError, "rank 1 .*KeyError: 'shard'")
    )
    with pytest.raises(expected[0], match=expected[1]), world.split(0) as group:
        if world.rank:
            await_peer("formed")
            raise KeyError("shard")
        signal_peers("formed")
        group.barrier()


WAITS = {
    "collective": lambda world: world.all_reduce(np.ones(1)),
    "copied": lambda world: world.all_reduce(np.ones(4)[::2]),
    "objects": lambda world: world.all_gather_object(0),
    "work": lambda world: world.start_barrier().wait(50),
    "message": lambda world: world.recv_object(1),
}


@pytest.mark.parametrize("wait", WAITS)
@ranks(2)
def test_ctrl_c_ends_a_wait(world: ProcessGroup, wait: str) -> None:
    if world.rank:
        await_peer("interrupted")
        with pytest.raises(GroupFailedError, match="rank 0"):
            world.recv_object(0)
        return
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        WAITS[wait](world)
    signal_peers("interrupted")


def test_ctrl_c_ends_the_wait_for_ranks_that_never_come() -> None:
    [done] = script(
        1,
        """
        import os, signal, rankwise
        os.environ.update(WORLD_SIZE="3")
        try:
            rankwise.ProcessGroup.from_env(timeout=0.1)
        except rankwise.RendezvousError as error:
            print(error.ranks)
        os.environ.update(RANKWISE_TIMEOUT="1000")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        rankwise.ProcessGroup.from_env()
        """,
    )
    assert done.stdout == "[1, 2]\n" and done.stderr.endswith("KeyboardInterrupt\n")


def test_it_works_without_numpy_and_torch_and_a_launcher() -> None:
    [done] = script(
        1,
        """
        import os, sys
        sys.modules.update(numpy=None, torch=None)
        for name in "RANK", "WORLD_SIZE", "RANKWISE_STORE_FILE":
            del os.environ[name]
        import rankwise
        world, output = rankwise.ProcessGroup.from_env(), bytearray(2)
        world.all_gather(b"ok", output)
        print(world, output.decode(), world.all_gather_object(1), rankwise.Work[int])
        """,
    )
    expected = "<rankwise.ProcessGroup, rank 0 of 1> ok [1] rankwise.Work[int]\n"
    assert (done.returncode, done.stdout, done.stderr) == (0, expected, "")


def test_the_end_of_a_program_finishes_its_work_and_lets_exit_handlers_call() -> None:
    done = script(
        2,
        """
        import array, atexit, os, time
        atexit.register(lambda: print(world.all_gather_object(world.rank)))
        import rankwise
        world = rankwise.ProcessGroup.from_env()
        other, data = world.split(0), array.array("d", [1] * 1_000_000)
        if world.rank:
            time.sleep(0.3)
            atexit.register(lambda: print(data[-1]))
            other.all_reduce(data)
        else:
            other.start_all_reduce(data)
            del other, data
        """,
    )
    expected = [(0, "[0, 1]\n", ""), (0, "2.0\n[0, 1]\n", "")]
    assert [(it.returncode, it.stdout, it.stderr) for it in done] == expected


@pytest.mark.parametrize(("tag", "status"), [(0, 0), (9, 1)])
def test_a_dropped_message_is_lost_only_if_it_fails(tag: int, status: int) -> None:
    first, _ = script(
        2,
        f"""
        import array, os, time, weakref, rankwise
        world = rankwise.ProcessGroup.from_env()
        if world.rank:
            lifeline = os.mkfifo("fifo") or os.open("fifo", os.O_RDWR)
            world.send(b"y", 0)
            world.send_object("sent", 0, 1)
            world.recv_object(0)
            os._exit(0)
        data = array.array("B", [0])
        world.start_send(b"x", 1, 5), world.start_recv(data, 1, {tag})
        data = weakref.ref(data)
        world.recv_object(1, 1)
        with open("fifo") as lifeline:
            world.send_object("die", 1)
            lifeline.read()
        # The array is let go when its receive has ended, in the next call after that.
        while world.size and data() is not None:
            time.sleep(0.01)
        """,
    )
    assert first.returncode == status, first.stderr
    assert ("nobody waited for has failed: rank 1 died" in first.stderr) == bool(status)


@pytest.mark.parametrize("start", ["start_barrier()", "start_recv(bytearray(1), 1)"])
def test_a_failure_that_nobody_saw_fails_the_process(start: str) -> None:
    first, _ = script(
        2,
        f"""
        import os, time, rankwise
        world = rankwise.ProcessGroup.from_env()
        if world.rank:
            world.recv_object(0)
            os._exit(0)
        work = world.{start}
        world.send_object("die", 1)
        while not work.is_completed():
            time.sleep(0.01)
        """,
    )
    assert first.returncode == 1 and "rank 1 died" in first.stderr


@pytest.mark.parametrize("end", ["raise OSError('no disk')", "raise SystemExit(3)"])
def test_a_rank_that_ends_with_an_error_does_not_wait_for_its_peers(end: str) -> None:
    first, second = script(
        2,
        f"""
        import rankwise
        def main():
            world = rankwise.ProcessGroup.from_env(timeout=1000)
            if world.rank:
                world.send_object("formed", 0)
                world.recv_object(0)
            world.recv_object(1)
            world.start_barrier()
            {end}
        main()
        """,
    )
    status, text = (1, "OSError: no disk") if "OSError" in end else (3, "status 3")
    assert first.returncode == status
    assert "rank 0 aborted" in second.stderr and text in second.stderr


def test_python_can_end_while_an_update_runs() -> None:
    [done] = script(
        1,
        """
        import threading, time, numpy as np, rankwise
        world, began = rankwise.ProcessGroup.from_env(), threading.Event()
        def update(piece):
            began.set()
            time.sleep(0.05)
        world.start_all_reduce_update(np.ones(10**7), np.ones(10**7), "sum", update)
        began.wait()
        """,
    )
    assert done.returncode == 1 and "Python has ended" in done.stderr
