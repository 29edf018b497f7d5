"""Programs that ask for Gloo while RANKWISE_REPLACE_GLOO is set."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Collection
from datetime import timedelta
from pathlib import Path

import pytest
import rankwise
import rankwise_autoload
import torch
import torch.distributed as dist
from harness import LIMIT_SECONDS, TIMEOUT, fork, join, same
from torch._C import _distributed_c10d as c10d
from torch.distributed import DistBackendError, distributed_c10d
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed import fake_pg  # noqa: F401
from waiting import await_peer, signal_peers

VARIABLE = "RANKWISE_REPLACE_GLOO"
CPU = torch.device("cpu")


def replaced(
    size: int, body: Callable[[int, Path], object], value: str = "1", dying: Collection[int] = ()
) -> list[object]:
    """Runs `body` in ranks which are as if the variable had been set when PyTorch was imported."""

    def main(rank: int, folder: Path) -> object:
        os.chdir(folder)
        os.environ[VARIABLE] = value
        rankwise_autoload.run()
        result = body(rank, folder)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    return fork(size, main, dying)


def is_ours(group: dist.ProcessGroup | None = None) -> bool:
    backend = (group or dist.group.WORLD)._get_backend(CPU)
    return type(getattr(backend, "wrapped_pg", backend)) is c10d.Backend


def total(group: dist.ProcessGroup | None = None) -> int:
    dist.all_reduce(it := torch.tensor(dist.get_rank() + 1), group=group)
    return it.item()


# "fake" takes NCCL's part, which needs a GPU.
@pytest.mark.parametrize("backend", ["gloo", "GLOO", "cpu:gloo", "cpu:gloo,cuda:fake", None])
def test_every_way_to_ask_for_gloo(backend: str | None) -> None:
    def body(rank: int, folder: Path) -> object:
        join(rank, 3, folder, backend)
        assert total() == 6
        pair = dist.new_group([0, 2])
        assert rank == 1 or (total(pair), is_ours(pair)) == (4, is_ours())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([3.0 * rank])).backward()
        same(model.module.weight.grad, torch.tensor([[3.0]]))
        inner = dist.group.WORLD._get_backend(CPU)
        assert isinstance(inner, dist.ProcessGroupGloo)
        dist.barrier()
        return is_ours(), dist.get_backend(), dist.group.WORLD.name(), inner.name()

    (was_ours, *on_gloo), (ours, *names) = (replaced(3, body, value)[0] for value in "01")
    assert (was_ours, ours, names) == (False, True, on_gloo)


@pytest.mark.skipif(torch.cuda.device_count() < 1, reason="needs a PyTorch with CUDA, and a GPU")
@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:nccl", "nccl"])
def test_nccl_is_left_alone(backend: str) -> None:
    def body(rank: int, folder: Path) -> None:
        gpu = torch.device("cuda", 0)
        join(rank, 1, folder, backend, device_id=gpu)
        assert dist.group.WORLD._get_backend(gpu).name().startswith("nccl")
        dist.all_reduce(torch.ones(1, device=gpu))
        group = dist.new_group(backend="gloo")
        assert is_ours(group) and total(group) == 1

    replaced(1, body)


@pytest.mark.parametrize("world", ["gloo", "rankwise", "fake"])
def test_a_dead_rank_of_a_subgroup_has_its_number_in_the_job(world: str) -> None:
    def body(rank: int, folder: Path) -> None:
        join(rank, 3, folder, world)
        group = dist.new_group([1, 2], backend="gloo")
        if rank == 0:
            return await_peer("done")
        assert (dist.get_backend(group), total(group)) == ("gloo", 5)
        if rank == 2:
            await_peer("summed")
            os.kill(os.getpid(), signal.SIGKILL)
        signal_peers("summed")
        with pytest.raises(DistBackendError, match="died") as caught:
            total(group)
        signal_peers("done")
        assert caught.value.rank == 2

    replaced(3, body, dying=[2])


def test_rankwise_can_still_be_asked_for_by_name() -> None:
    def body(rank: int, folder: Path) -> None:
        join(rank, 2, folder, "gloo")
        group = dist.new_group(backend="rankwise")
        assert (dist.get_backend(group), total(group)) == ("rankwise", 3)
        assert not isinstance(group._get_backend(CPU), dist.ProcessGroupGloo)
        assert rankwise.empty(4).shape == (4,)

    replaced(2, body)


def test_options_timeouts_and_the_monitored_barrier() -> None:
    def body(rank: int, folder: Path) -> None:
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
        join(rank, 2, folder, "gloo", pg_options=options)
        group = dist.new_group(pg_options=options, timeout=timedelta(seconds=50))
        assert is_ours(group)
        assert group._get_backend(CPU).options._timeout == timedelta(seconds=50)
        set_timeout = getattr(dist, "set_timeout", None) or distributed_c10d._set_pg_timeout
        set_timeout(timedelta(seconds=40), group)
        assert group._get_backend(CPU).options._timeout == timedelta(seconds=40)
        dist.monitored_barrier(group, wait_all_ranks=True)
        dist.barrier()
        if rank == 1:
            return await_peer("done")
        with pytest.raises(DistBackendError, match="rank 1 is alive but hasn't made the call"):
            dist.monitored_barrier(group, timedelta(seconds=0.2))
        signal_peers("done")

    replaced(2, body)


def test_a_device_mesh() -> None:
    def body(rank: int, folder: Path) -> None:
        join(rank, 4, folder, "gloo")
        groups = init_device_mesh("cpu", (2, 2)).get_all_groups()
        assert all(map(is_ours, groups))
        assert [total(it) for it in groups] == [[4, 3], [6, 3], [4, 7], [6, 7]][rank]
        half = dist.group.WORLD.split_group([0, 1] if rank < 2 else [2, 3], group_name="half")
        half.allreduce(it := torch.tensor(rank)).wait()
        assert is_ours(half) and it == (1 if rank < 2 else 5)

    replaced(4, body)


def test_pytorchs_own_checks_of_each_call() -> None:
    def body(rank: int, folder: Path) -> None:
        os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
        dist.set_debug_level_from_env()
        join(rank, 2, folder, "gloo")
        assert isinstance(dist.group.WORLD._get_backend(CPU), c10d._ProcessGroupWrapper)
        group = dist.new_group()
        assert is_ours() and is_ours(group) and total() == total(group) == 3
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            dist.all_reduce(torch.ones(1 + rank))

    replaced(2, body)


@pytest.mark.skipif(not hasattr(c10d, "FlightRecorderHook"), reason="it has no place for others")
def test_the_flight_recorder() -> None:
    def body(rank: int, folder: Path) -> None:
        os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
        join(rank, 2, folder, "gloo")
        total(), total(dist.new_group())
        entries = pickle.loads(c10d._dump_fr_trace())["entries"]
        assert [it["process_group"][0] for it in entries] == ["0", "1"]

    replaced(2, body)


def test_a_backend_that_the_program_constructs_and_registers() -> None:
    """As vLLM does, for groups that are unknown to `torch.distributed`."""

    def body(rank: int, folder: Path) -> None:
        from torch.distributed.distributed_c10d import ProcessGroupGloo

        # The default group has other ranks, and must be left out of it.
        join(1 - rank, 2, folder, "gloo")
        store = dist.PrefixStore("bare", dist.FileStore(str(folder / "other"), 2))
        group = dist.ProcessGroup(store, rank, 2)
        backend = ProcessGroupGloo(store, rank, 2, timeout=[TIMEOUT, 60.0][rank])
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        backend._set_sequence_number_for_group()
        group._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, backend)
        assert is_ours(group) and isinstance(backend, ProcessGroupGloo)
        assert not isinstance(group, ProcessGroupGloo)
        assert total(group) == 3
        group.broadcast(it := torch.tensor(rank), 1).wait()
        assert it == 1
        group.shutdown()

    replaced(2, body)


def test_the_other_forms_of_the_constructor() -> None:
    def body(rank: int, folder: Path) -> None:
        os.environ.pop("RANKWISE_TIMEOUT", None)
        gloo, store = c10d.ProcessGroupGloo, dist.FileStore(str(folder / "store"), 2)
        assert gloo is dist.ProcessGroupGloo is pickle.loads(pickle.dumps(gloo))
        options = gloo._Options()
        options._timeout = timedelta(seconds=45)
        for backend, seconds in [
            (gloo(store, rank, 2), 1800),
            (gloo(store, rank, 2, TIMEOUT), 60),
            (gloo(store, rank, 2, options), 45),
            (gloo(store=store, rank=rank, size=2, options=options), 45),
        ]:
            backend.allreduce([it := torch.ones(1)]).wait()
            assert type(backend) is c10d.Backend and it == 2
            assert backend.options._timeout.total_seconds() == seconds
        with pytest.raises(DistBackendError, match="no members until a call of reconfigure"):
            gloo(store, rank, 2, enable_reconfigure=True).allreduce([torch.ones(1)])
        with pytest.raises(DistBackendError, match=f"{VARIABLE} is set.*Mine is a subclass"):
            type("Mine", (gloo,), {})(store, rank, 2)

    replaced(2, body)


def test_an_interface_that_does_not_exist_is_named() -> None:
    def body(rank: int, folder: Path) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "nowhere0,lo"
        with pytest.raises(DistBackendError, match='GLOO_SOCKET_IFNAME is "nowhere0,lo", but'):
            join(rank, 1, folder, "gloo")

    replaced(1, body)


def makes_ours(rank: int, folder: Path) -> bool:
    join(rank, 1, folder, "gloo")
    return is_ours()


def test_it_is_spelt_like_any_switch() -> None:
    for value in ["true", " Yes\r", '"ON"', "' 1 '"]:
        assert replaced(1, makes_ours, value) == [True], value
    for value in ["", " ", "''", "0", "False", "no", "OFF", "none"]:
        assert replaced(1, makes_ours, value) == [False], value


@pytest.mark.parametrize("value", ["2", "rankwise", '"1'])
def test_a_senseless_value_is_named_when_a_group_is_made(value: str) -> None:
    def body(rank: int, folder: Path) -> None:
        with pytest.raises(DistBackendError, match=f'{VARIABLE} is "{value}", but must be 1 or 0'):
            makes_ours(rank, folder)

    replaced(1, body, value)


PROGRAM = """
import sys, torch, torch.distributed as dist
print(*sorted(it for it in sys.modules if it.startswith("rankwise")))
print(dist.ProcessGroupGloo.__base__.__name__, hasattr(dist.Backend, "RANKWISE"))
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(type(dist.new_group()._get_backend(torch.device("cpu"))).__name__)
dist.destroy_process_group()
"""


def interpret(program: str = PROGRAM, **variables: str) -> tuple[list[str], str]:
    """What a new interpreter prints, and its errors."""
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=LIMIT_SECONDS,
        check=False,
    )
    return done.stdout.splitlines(), done.stderr


def test_without_the_variable_pytorch_is_untouched() -> None:
    assert interpret() == (["rankwise_autoload", "Backend False", "ProcessGroupGloo"], "")


def test_with_it_no_import_is_needed_and_one_line_says_so() -> None:
    printed, errors = interpret(RANKWISE_REPLACE_GLOO="1")
    assert (printed[0], printed[2]) == ("rankwise_autoload rankwise_autoload.gloo", "Backend")
    assert errors == f"rankwise: version {rankwise.__version__} stands in for Gloo ({VARIABLE})\n"


def test_a_group_without_the_jobs_first_rank_says_so_too(capfd: pytest.CaptureFixture) -> None:
    def body(rank: int, folder: Path) -> None:
        join(rank, 3, folder, "fake")
        pair = dist.new_group([1, 2], backend="gloo")
        assert rank == 0 or total(pair) == 5

    replaced(3, body)
    assert capfd.readouterr().err.count("stands in for Gloo") == 1


def test_a_ready_backend_that_does_not_load_is_compiled(tmp_path: Path) -> None:
    (tmp_path / f"torch-{torch.__version__.split('+')[0]}.so").write_text("not a library")
    start = (
        f"import pathlib, rankwise._library as it; it.PREBUILT = pathlib.Path({str(tmp_path)!r})"
    )
    printed, errors = interpret(start + PROGRAM, RANKWISE_REPLACE_GLOO="1")
    assert printed[2:] == ["Backend"], errors


def assert_only_the_group_fails(reason: str, **variables: str) -> None:
    printed, errors = interpret(RANKWISE_REPLACE_GLOO="1", **variables)
    assert len(printed) == 2, errors
    last = errors[errors.rindex("\ntorch.distributed.DistBackendError") :]
    assert f"{VARIABLE} is set, but rankwise can't take Gloo's place" in last and reason in last


def test_a_broken_installation(tmp_path: Path) -> None:
    (tmp_path / "rankwise.py").write_text("raise OSError('file too short')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert_only_the_group_fails("OSError: file too short", PYTHONPATH=path)


@pytest.mark.skipif(
    any(Path(rankwise.__file__).parent.glob("c10d/prebuilt/*")), reason="it needs no compiler"
)
def test_no_compiler() -> None:
    assert_only_the_group_fails("needs a compiler", CXX="no-such-c++", RANKWISE_JIT_CACHE="off")


def test_a_fault_of_the_entry_point_is_printed_and_not_raised(capfd: pytest.CaptureFixture) -> None:
    def body(rank: int, folder: Path) -> None:
        os.environ[VARIABLE] = "1"
        sys.modules["rankwise_autoload.gloo"] = sys.modules["rankwise._backend"] = None
        rankwise_autoload.run()

    fork(1, body)
    errors = capfd.readouterr().err
    assert "Gloo can't be replaced" in errors and "the backend can't be registered" in errors
