"""Making groups, and ending them."""

import os
from datetime import timedelta
from pathlib import Path

import pytest
import rankwise
import torch
import torch.distributed as dist
from harness import fork, join, ranks, run, same
from torch.distributed import DistBackendError
from waiting import await_peer, signal_peers, until


def members(group: dist.ProcessGroup | None = None) -> list[int]:
    found = [torch.tensor(-1) for _ in range(dist.get_world_size(group))]
    dist.all_gather(found, torch.tensor(dist.get_rank()), group)
    return [it.item() for it in found]


@pytest.mark.parametrize("backend", ["rankwise", "cpu:rankwise", "gloo"])
def test_subgroups(backend: str) -> None:
    def body(rank: int) -> None:
        for chosen in ([0, 2, 3], [1], [0, 2, 3], [0, 1, 2, 3]):
            group = dist.new_group(chosen, backend="rankwise")
            if rank in chosen:
                assert members(group) == chosen
                dist.destroy_process_group(group)
        assert members(dist.new_group(backend="gloo")) == [0, 1, 2, 3]
        if rank >= 2:
            alone = dist.new_group([2, 3], backend="rankwise", use_local_synchronization=True)
            assert members(alone) == [2, 3]

    run(4, body, backend)


@ranks(1)
def test_a_group_of_one(rank: int) -> None:
    assert members() == members(dist.new_group()) == [0]


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_one_store_serves_group_after_group(kind: str) -> None:
    def body(rank: int, folder: Path) -> None:
        store = dist.FileStore(str(folder / "store"), 3)
        if kind == "tcp" and rank == 0:
            server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            store.set("port", str(server.port))
        shared = dist.TCPStore("localhost", int(store.get("port"))) if kind == "tcp" else store
        descriptors = []
        for _ in range(4):
            dist.init_process_group("rankwise", store=shared, rank=rank, world_size=3)
            assert members(dist.new_group()) == [0, 1, 2]
            old = dist.group.WORLD
            old.allreduce(torch.ones(2, 2).t()).get_future().wait()
            dist.destroy_process_group()
            with pytest.raises(DistBackendError, match="the group was closed"):
                old.barrier()
            descriptors.append(len(os.listdir("/proc/self/fd")))
        # The server's count goes with its clients, and the others wait for it to say so.
        assert rank == 0 or len(set(descriptors)) == 1
        store.set(f"counted {rank}", "")
        store.wait([f"counted {peer}" for peer in range(3)])

    fork(3, body)


@ranks(4)
def test_a_group_can_be_split_and_merged(rank: int) -> None:
    def gather(group: dist.ProcessGroup) -> list[int]:
        group.allgather(found := list(torch.zeros(group.size())), torch.tensor(rank + 0.0)).wait()
        return [int(it) for it in found]

    world = dist.group.WORLD
    assert world.split_group([(rank + 1) % 4]) is None
    half = world.split_group([rank % 2, rank % 2 + 2], timedelta(seconds=77))
    assert gather(half) == [rank % 2, rank % 2 + 2]
    assert gather(half.split_group([rank // 2])) == [rank]
    merged = half.merge_remote_group(dist.FileStore("merge"), 4, timedelta(seconds=60))
    assert sorted(gather(merged)) == [0, 1, 2, 3]


def test_a_device_can_be_bound() -> None:
    def body(rank: int, folder: Path) -> None:
        # Only from 2.16 does `init_process_group` take a CPU for `device_id`.
        device = torch.device("cpu", 0)
        join(rank, 3, folder, **({"device_id": device} if torch.__version__ >= (2, 16) else {}))
        dist.group.WORLD.bound_device_id = device
        if torch.__version__ >= (2, 16):
            pair = dist.new_group([0, 2])
            assert rank == 1 or members(pair) == [0, 2]
            part = dist.split_group(split_ranks=[[0], [1, 2]])
            assert members(part) == ([1, 2] if rank else [0])
        else:
            assert dist.distributed_c10d._get_split_source(dist.group.WORLD) is None
        dist.destroy_process_group()

    fork(3, body)


@pytest.mark.parametrize("backend", ["cpu:rankwise,cuda:gloo", "cuda:gloo,cpu:rankwise"])
def test_another_backend_can_serve_the_gpus(backend: str) -> None:
    def body(rank: int, folder: Path) -> None:
        join(rank, 2, folder, backend)
        assert members() == members(dist.new_group([0, 1])) == [0, 1]
        data = torch.full((3,), rank + 1.0)
        same(dist.all_reduce(data, async_op=True).get_future().wait(), [torch.full((3,), 3.0)])
        dist.barrier()
        same(rankwise.empty(2), torch.zeros(2))
        if rank == 0:
            assert dist.recv(data) == 1
        else:
            until(dist.isend(data, 0).is_completed)
        with pytest.raises(DistBackendError, match=r"rank 1 called all_reduce\(sum, f32 x 2\)"):
            dist.all_reduce(torch.ones(1 + rank))
        dist.destroy_process_group()

    fork(2, body)


def test_a_rank_that_never_joins_is_named() -> None:
    def body(rank: int, folder: Path) -> None:
        os.environ["RANKWISE_TIMEOUT"] = "0.3"
        with pytest.raises(DistBackendError, match="rank 1"):
            join(rank, 2, folder, timeout=None)

    fork(1, body)


@ranks(3)
def test_a_rank_that_never_joins_a_subgroup_is_named(rank: int) -> None:
    if rank == 0:
        with pytest.raises(DistBackendError, match="rank 2 is alive but hasn't made the call"):
            dist.new_group([0, 2], timeout=timedelta(seconds=0.3))
        signal_peers("gave up")
    await_peer("gave up")
    assert members() == [0, 1, 2]


@ranks(2)
def test_a_forked_child_leaves_the_group_alone(rank: int) -> None:
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3]
    if (child := os.fork()) == 0:
        try:
            dist.barrier()
        except DistBackendError as error:
            dist.destroy_process_group()
            os._exit(0 if "forked child" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert members() == [0, 1]


def test_detailed_debugging_can_be_on() -> None:
    def body(rank: int, folder: Path) -> None:
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        join(rank, 2, folder)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        for _ in range(2):
            model(torch.tensor([[float(rank)]])).backward()
        same(model.module.weight.grad, torch.ones(1, 1))
        dist.destroy_process_group()

    fork(2, body)


def test_an_old_pytorch_is_refused() -> None:
    def body(rank: int, folder: Path) -> None:
        torch.__version__ = "2.9.1+cpu"
        with pytest.raises(DistBackendError, match=r"needs PyTorch 2\.11 or later, not 2\.9\.1"):
            join(rank, 1, folder)

    fork(1, body)
