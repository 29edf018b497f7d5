"""Runs tests on one backend, each in a fork of a process that has already imported it."""

import contextlib
import importlib
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
import traceback
import unittest
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

from files import File

LIMIT_SECONDS = 240
FORK = multiprocessing.get_context("fork")


@dataclass
class Outcome:
    status: str
    text: str = ""
    # How many times a rank made a backend of rankwise's.
    groups: int = 0
    seconds: float = 0

    def summary(self) -> str:
        errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", self.text, re.MULTILINE)
        return (errors[-1] if errors else self.text.strip().split("\n")[0])[:160]


class Runner:
    """A process that imports PyTorch once, and forks a server for each file."""

    def __init__(self, replace_gloo: bool) -> None:
        self.pipe, theirs = FORK.Pipe()
        self.file: File | None = None
        # Not a `Process`, which this one would wait for as it exits.
        if os.fork() == 0:
            self.pipe.close()
            run_to_exit(lambda: serve(theirs, replace_gloo))
        theirs.close()

    def choose(self, file: File) -> None:
        self.file = file

    def names(self) -> list[str]:
        return self.ask(None)

    def run(self, name: str) -> Outcome:
        return self.ask(name)

    def ask(self, name: str | None):
        self.pipe.send((self.file, name))
        if isinstance(reply := self.pipe.recv(), ImportError):
            raise reply
        return reply


def run_to_exit(body: Callable[[], object]) -> None:
    try:
        with contextlib.suppress(EOFError):
            body()
    except BaseException:  # noqa: BLE001 (a fork must not return)
        traceback.print_exc()
    os._exit(0)


def serve(pipe: Connection, replace_gloo: bool) -> None:
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANKWISE_REPLACE_GLOO=str(int(replace_gloo)))
    request = pipe.recv()
    preload()
    groups = FORK.RawValue("i")
    if replace_gloo:
        watch_backends(groups)
    while True:
        # A file's import changes the process, so each has its own, which hands back the next.
        back, forth = FORK.Pipe(duplex=False)
        if (server := os.fork()) == 0:
            run_to_exit(lambda: forth.send(serve_file(pipe, request, groups)))  # noqa: B023
        forth.close()
        request = back.recv()
        os.waitpid(server, 0)


def preload() -> None:
    import torch._dynamo
    import torch._inductor.config
    import torch.distributed.tensor  # noqa: F401
    from torch.testing._internal import common_utils
    from torch.testing._internal.common_distributed import MultiProcessTestCase

    common_utils.SEED = 1234
    MultiProcessTestCase._spawn_processes = lambda self: self._start_processes(FORK.Process)


def watch_backends(groups: object) -> None:
    """Counts the backends that are ours, and lets none be Gloo's."""
    import torch.distributed as dist
    from rankwise import _backend
    from torch._C import _distributed_c10d as c10d

    def counted(*args: object, **named: object) -> object:
        groups.value += 1
        return join(*args, **named)

    def refuse(*args: object, **named: object) -> None:
        raise AssertionError("the real Gloo was asked for")

    _backend.load()
    join, _backend.join = _backend.join, counted
    dist.ProcessGroupGloo.__base__.__init__ = refuse
    # Some tests call this static method of Gloo's through a backend, and drop the result.
    c10d.Backend.create_device = staticmethod(dist.ProcessGroupGloo.create_device)


def serve_file(pipe: Connection, request: tuple[File, str | None], groups: object) -> object:
    """Answers until a request is for another file, and returns that."""
    file, name = request
    try:
        tests = load(file)
    except (Exception, SystemExit):  # noqa: BLE001 (the caller raises it)
        pipe.send(ImportError(f"cannot import {file.path}:\n{traceback.format_exc()}"))
        return pipe.recv()
    while request[0] == file:
        if (name := request[1]) is None:
            pipe.send(list(tests))
        else:
            groups.value, start = 0, time.monotonic()
            outcome = isolate(tests[name])
            outcome.groups, outcome.seconds = groups.value, time.monotonic() - start
            pipe.send(outcome)
        request = pipe.recv()
    return request


def load(file: File) -> dict[str, unittest.TestCase]:
    from torch.testing._internal.common_distributed import MultiThreadedTestCase

    def leaves(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
        for it in suite:
            yield from leaves(it) if isinstance(it, unittest.TestSuite) else [it]

    os.environ.update(file.variables)
    sys.path.insert(0, str(file.path.parent))
    if file.is_for_gpus:
        from without_gpus import import_for_cpus

        module = import_for_cpus(file.path)
    else:
        module = importlib.import_module(file.path.stem)
    tests = {}
    for test in leaves(unittest.defaultTestLoader.loadTestsFromModule(module)):
        name = f"{type(test).__name__}.{test._testMethodName}"
        # Ranks that are threads have a backend of their own.
        if not isinstance(test, MultiThreadedTestCase) and file.wants(name):
            tests[name] = test
    return tests


def isolate(test: unittest.TestCase) -> Outcome:
    """Runs it in a session and a folder of its own, and leaves no process behind."""
    back, forth = FORK.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        if (child := os.fork()) == 0:
            os.setsid()
            os.chdir(folder)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            run_to_exit(lambda: forth.send(run(test)))
        forth.close()
        outcome = Outcome("timed out", f"it took over {LIMIT_SECONDS} s\n")
        try:
            outcome = back.recv() if back.poll(LIMIT_SECONDS) else outcome
        except EOFError:
            outcome = Outcome("crashed", "its process died\n")
        os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)
        if outcome.status not in ("passed", "skipped") and "Traceback" not in outcome.text:
            log.seek(0)
            outcome.text += log.read()[-4000:].decode(errors="replace")
    return outcome


def run(test: unittest.TestCase) -> Outcome:
    result = unittest.TestResult()
    unittest.TestSuite([test]).run(result)
    if result.skipped:
        return Outcome("skipped", result.skipped[0][1])
    errors = "".join(text for _, text in result.errors + result.failures)
    return Outcome("passed") if result.wasSuccessful() else Outcome("failed", errors)
