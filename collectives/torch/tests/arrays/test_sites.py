"""An error shows the lines of Python that made the calls, and the stack of a rank that is late."""

import ctypes
import os
import pickle
import signal
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import rankwise
from jobs import file_barrier, ranks, script
from waiting import await_peer, signal_peers, until


def line_of(function):
    return function.__code__.co_firstlineno


def mismatch(world, usual, odd):
    """The error of a new group, in which rank 1 makes the `odd` call."""
    group = world.subgroup(list(range(world.size)))
    world.barrier()
    with pytest.raises(rankwise.GroupFailedError) as caught:
        (odd if world.rank == 1 else usual)(group)
    world.barrier()
    return pickle.loads(pickle.dumps(caught.value))


def in_thread(call):
    """A thread's own lines count, although the main thread is in the user's code too."""

    def run(group):
        thread = threading.Thread(target=lambda: pytest.raises(rankwise.Error, call, group))
        thread.start()
        thread.join()
        group.barrier()

    return run


CALLS = [
    lambda group: group.all_reduce(array("f", [0] * 9)),
    lambda group: group.all_reduce(array("f", [0])),
    lambda group: group.start_all_reduce(array("f", [0])).wait(),
    lambda group: group.all_gather_object("a"),
    lambda group: group.barrier(),
    lambda group: group.split(0),
]


@ranks(3)
def test_every_rank_is_shown_both_sides_of_a_mismatch(world):
    usual, *odd = CALLS
    for call, made in [*zip(odd, odd, strict=True), (odd[0], in_thread(odd[0]))]:
        error = mismatch(world, usual, made)
        sides = [(it.ranks, it.file, it.line) for it in error.calls]
        assert sides == [([1], __file__, line_of(call)), ([0, 2], __file__, line_of(usual))]
        assert error.calls[1].call == "all_reduce(sum, f32 x 9)"
        assert f"\n  rank 1 at {__file__}:{line_of(call)}: operation 1, " in str(error)
        assert error.stacks == {}


@ranks(2)
def test_lines_are_right_in_long_code_and_in_code_that_replaces_other_code(world):
    names = ["a.py", "é.py", "語.py", "🦀.py", "a.py", "a.py", "bad\x1b\n.py"]
    for name, gap in zip(names, [0, 1, 130, 70_000, 5, 6, 0], strict=True):
        # The loop's test comes after its body, so the lines go down as well as up.
        source = "x = 0\nwhile x < 300:\n" + " x += 1\n" * 300 + "\n" * gap + "group.barrier()"

        def run(group, source=source, name=name):
            exec(compile(source, name, "exec"), {"group": group})  # noqa: S102

        side = mismatch(world, CALLS[0], run).calls[1]
        assert (side.file, side.line) == (name.replace("\x1b\n", "\ufffd\ufffd"), 303 + gap)


@ranks(2)
def test_a_packages_call_is_credited_to_the_programs_line_if_there_is_one(world):
    def installed(file, source, **names):
        return eval(compile(source, file, "eval"), names)

    wait = installed("/lib/site-packages/a/b.py", "\n\nlambda group: group.barrier()")
    other = installed("/lib/dist-packages/c.py", "\n\nlambda group: group.barrier()")
    generated = installed("<string>", "lambda group: wait(group)", wait=wait)
    for call, place in [(wait, "a/b.py:3"), (other, "c.py:3"), (generated, "a/b.py:3")]:

        def train(group, call=call):
            call(group)

        error, line = mismatch(world, CALLS[0], train), line_of(train) + 1
        assert (error.calls[1].file, error.calls[1].line) == (__file__, line)
        assert f"rank 1 at {__file__}:{line}, through {place}: operation 1" in str(error)

    def alone(group):
        ThreadPoolExecutor().submit(wait, group).result()

    assert "rank 1 at /lib/site-packages/a/b.py:3: " in str(mismatch(world, CALLS[0], alone))


def sleep():
    while signal_peers("late") or not os.path.exists("told"):
        time.sleep(0.05)


def hold_the_gil():
    os.mkfifo("pipe")
    open_with_gil = ctypes.PyDLL(None).open
    assert signal_peers("late") or open_with_gil(b"pipe", os.O_RDONLY) >= 0


def spin():
    signal_peers("late")
    while not os.path.exists("told"):
        sum(len(str(it)) for it in map(lambda it: [it] * 3, range(2000)))  # noqa: C417


def recurse(depth=600):
    return recurse(depth - 1) if depth else sleep()


def wait_for_a_thread():
    thread = threading.Thread(target=sleep)
    thread.start()
    thread.join()


def be_late(world, hang):
    """Rank 1 calls `hang` while rank 0 waits. Both return their error."""
    world.barrier()
    if world.rank == 1:
        hang()
    else:
        await_peer("late")
        world.set_timeout(0.2)
    with pytest.raises(rankwise.GroupFailedError) as caught:
        # The late rank's first may succeed, as the other has made the call.
        while True:
            world.barrier()
    signal_peers("told")
    if world.rank == 0 and os.path.exists("pipe"):
        os.close(os.open("pipe", os.O_WRONLY))
    return caught.value


@pytest.mark.parametrize("hang", [sleep, hold_the_gil, spin, recurse, wait_for_a_thread])
@ranks(2)
def test_a_late_rank_gives_its_stack(world, hang):
    error = be_late(world, hang)
    assert (error.cause, list(error.stacks)) == ("late", [1])
    stack, start = error.stacks[1], line_of(be_late)
    assert stack.startswith("Main thread (most recent call last):\n")
    assert "".join(f"\n    {line}" for line in stack.splitlines()) in str(error)
    assert [(it.ranks, it.line - start) for it in error.calls] == [([0], 11), ([1], 2)]
    if hang is recurse:
        assert "\n  ...\n" in stack and len(stack) <= 16 << 10 and ", in sleep" in stack
        return
    outer, inner = stack.split(f'  File "{__file__}", line {start + 4}, in be_late\n')
    assert outer.endswith(", in test_a_late_rank_gives_its_stack\n")
    assert inner.splitlines()[0].endswith(f", in {hang.__name__}")
    if hang is hold_the_gil:
        assert inner.startswith(f'  File "{__file__}", line {line_of(hang) + 3},')
    if hang is wait_for_a_thread:
        assert ", in sleep" in inner.split("\nAnother thread (most recent call last):\n")[1]


@ranks(2)
def test_a_stopped_rank_gives_no_stack_and_the_error_says_why(world):
    pid = world.all_gather_object(os.getpid())[1]
    file_barrier(world, "gathered")
    if world.rank == 1:
        await_peer("told")
        with pytest.raises(rankwise.GroupFailedError, match="rank 1 doesn't answer"):
            while True:
                world.barrier()
        return
    os.kill(pid, signal.SIGSTOP)
    states = Path(f"/proc/{pid}/task").glob("*/stat")
    for state in states:
        until(lambda state=state: ") T " in state.read_text())
    world.set_timeout(0.2)
    try:
        with pytest.raises(rankwise.GroupFailedError, match="rank 1 gave no stack.*SIGSTOP") as it:
            world.barrier()
    finally:
        os.kill(pid, signal.SIGCONT)
        signal_peers("told")
    assert (it.value.cause, it.value.stacks) == ("unresponsive", {})


def test_a_thread_may_make_calls_while_python_ends():
    (ended,) = script(
        1,
        """
        import atexit, threading
        atexit.register(lambda: world.barrier())
        import rankwise

        world = rankwise.ProcessGroup.from_env()
        group, running = world.split(0), threading.Event()

        def call():
            while True:
                group.barrier()
                running.set()

        threading.Thread(target=call, daemon=True).start()
        running.wait()
        """,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
