"""An error names the user's line, whatever in PyTorch has made the call."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import ranks
from torch.distributed import DistBackendError
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from waiting import await_peer, signal_peers


def replicated(group, hook=None, state=None):
    model = DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group)
    if hook:
        model.register_comm_hook(state or group, hook)
    return model


def sharded(group):
    return fully_shard(torch.nn.Linear(4, 4), mesh=DeviceMesh.from_group(group, "cpu"))


def loss_of(model):
    loss = model(torch.ones(2, 4)).sum()
    # Its hooks go with it.
    loss.model = model
    return loss


def compiled(group):
    reduce = torch.compile(functional.all_reduce, backend="aot_eager", fullgraph=True)
    reduce(torch.ones(3), "sum", group).sum()
    return group, reduce


def same(group):
    return group


# What both ranks prepare, and the call that rank 1 then makes by itself.
CASES = [
    (same, lambda group: dist.all_reduce(torch.ones(3), group=group)),
    (same, lambda group: dist.all_reduce(torch.ones(3), group=group, async_op=True).wait()),
    (same, lambda group: dist.all_gather_object([None] * 2, "a", group=group)),
    (same, lambda group: functional.all_reduce(torch.ones(3), "sum", group).sum()),
    (same, lambda group: DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group)),
    (lambda it: loss_of(replicated(it)), lambda loss: loss.backward()),
    (lambda it: loss_of(replicated(it, default_hooks.allreduce_hook)), lambda it: it.backward()),
    (sharded, lambda model: model(torch.ones(2, 4))),
    (lambda it: loss_of(sharded(it)), lambda loss: loss.backward()),
    (compiled, lambda it: it[1](torch.ones(3), "sum", it[0]).sum()),
]


def sides_of(group):
    """PyTorch may have wrapped the group's first error, so this gets another."""
    with pytest.raises(DistBackendError) as caught:
        dist.barrier(group)
    assert all(
        f"\n  rank {it.ranks[0]} at {it.file}:" in str(caught.value) for it in caught.value.calls
    )
    return [(it.ranks, it.file, it.line) for it in caught.value.calls]


def usual(group):
    dist.all_reduce(torch.ones(77), group=group)


@ranks(2)
def test_a_mismatch_names_the_users_lines(rank):
    ours = ([0], __file__, usual.__code__.co_firstlineno + 1)
    for prepare, call in CASES:
        group = dist.new_group()
        prepared = prepare(group)
        dist.barrier()
        with pytest.raises(RuntimeError, match=f"{__file__}:{ours[2]}: operation"):
            call(prepared) if rank else usual(group)
        assert sides_of(group) == [ours, ([1], __file__, call.__code__.co_firstlineno)]
        dist.barrier()


def train(model):
    loss_of(model).backward()


@ranks(2)
def test_a_call_from_a_callbacks_thread_is_credited_to_the_main_threads_line(rank):
    group = dist.new_group()
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=0.1)
    model = replicated(group, powerSGD_hook.powerSGD_hook, state)
    for _ in range(3):
        train(model)
    signal_peers(f"trained {rank}")
    if rank == 1:
        return await_peer("told")
    await_peer("trained 1")
    group._get_backend(torch.device("cpu")).set_timeout(timedelta(seconds=0.2))
    with pytest.raises(DistBackendError):
        dist.barrier(group)
    signal_peers("told")
    assert ([1], __file__, train.__code__.co_firstlineno + 1) in sides_of(group)


class Stuck:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        await_peer("told")
        return os.getpid()


def load(batches):
    return signal_peers("loading") or next(batches)


@ranks(2)
def test_a_rank_that_waits_for_its_data_loader_gives_its_stack(rank):
    group = dist.new_group()
    if rank == 1:
        assert load(iter(DataLoader(Stuck(), num_workers=1))) != os.getpid()
    else:
        await_peer("loading")
        group._get_backend(torch.device("cpu")).set_timeout(timedelta(seconds=0.5))
    with pytest.raises(DistBackendError, match="rank 1 is alive") as caught:
        # The late rank's first may succeed, as the other has made the call.
        while True:
            dist.barrier(group)
    signal_peers("told")
    frame = f'File "{__file__}", line {load.__code__.co_firstlineno + 1}, in load\n'
    assert frame in caught.value.stacks[1] and frame in str(caught.value)
    assert "dataloader.py" in caught.value.stacks[1].split(frame)[1]
