"""`RANKWISE_WATCH=drift`. A rank is told some steps later, so a faulty job's loop has no end.

Each job is healthy at first, in a way that might look like drift.
"""

import copy
import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import rankwise
import torch
import torch.distributed as dist
from harness import run
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from watching import all_find, watch

FLIP = 21


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 160), nn.BatchNorm1d(160), nn.Linear(160, 2))
    torch.manual_seed(1 + dist.get_rank())
    return model


def flip(parameter):
    local = getattr(parameter, "_local_tensor", parameter).data
    local.view(torch.int32).view(-1)[-1] ^= 1 << 8


def train(model, optimizer, steps, before_step=lambda: None):
    for _ in steps:
        optimizer.zero_grad()
        model(torch.randn(4, 64)).square().mean().backward()
        before_step()
        optimizer.step()


def drifts(rank, culprit, model, optimizer, parameter, words, before_step=lambda: None, **fields):
    train(model, optimizer, range(FLIP - 1), before_step)
    if rank == culprit:
        flip(parameter)
    with all_find(rank, culprit, words, **fields) as caught:
        train(model, optimizer, itertools.count(), before_step)
    return caught.value


@pytest.mark.parametrize("kind", ["plain", "frozen"])
def test_one_bit_under_ddp(kind):
    def body(rank):
        watch("drift")
        model = network()
        model[0].requires_grad_(kind != "frozen")
        wrapped = DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        if kind == "frozen":
            # Between its update and its broadcast, the ranks differ.
            optimizer = ZeroRedundancyOptimizer(model[1:].parameters(), torch.optim.SGD, lr=0.01)
        words = "differs within [150:160] from the same on ranks 1-2"
        error = drifts(rank, 0, wrapped, optimizer, model[0].weight, words, step=60)
        if rank == 0:
            assert error.node == "0.weight" and error.location.startswith(f"{__file__}:")
            assert "optimizer.step()" in str(error)
            (file,) = Path(error.folder).glob("*.npy")
            assert np.array_equal(np.load(file), model[0].weight.detach())

    run(3, body)


def test_twin_models_and_uneven_inputs():
    def body(rank):
        watch("nan,drift")
        other, model = (DistributedDataParallel(network()) for _ in range(2))
        train(other, torch.optim.Adam(other.parameters()), range(9))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with Join([model]):
            train(model, optimizer, range(3 + 4 * rank))
        bias = model.module[2].bias
        drifts(rank, 1, model, optimizer, bias, "2.bias (parameter", step=7 + 24)

    run(2, body)


def test_optimisers_that_come_and_go_or_that_one_rank_has():
    def body(rank):
        watch("drift")
        if rank == 0:
            train(unrelated := nn.Linear(64, 1), torch.optim.SGD(unrelated.parameters()), range(2))
        model = DistributedDataParallel(network())
        if rank == 0:
            saved = copy.deepcopy(model.state_dict())
            with model.no_sync():
                train(model.module, torch.optim.SGD(model.parameters(), 0.1), range(3))
            model.load_state_dict(saved)
        for _ in range(8):
            train(model, optimizer := torch.optim.SGD(model.parameters(), 0.01), range(8))
        drifts(rank, 1, model, optimizer, model.module[2].bias, "2.bias (", step=64 + 24)

    run(2, body)


def test_a_loop_that_bypasses_ddp():
    def body(rank):
        watch("drift")
        model = DistributedDataParallel(network())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with all_find(rank, 1, "0.weight (parameter", step=2):
            train(model.module, optimizer, itertools.count(), dist.barrier)

    run(2, body)


def test_local_sgd_keeps_only_its_subgroups_equal():
    def body(rank):
        watch("drift")
        model, (pair, _) = DistributedDataParallel(network()), dist.new_subgroups(2)
        state = post_localSGD_hook.PostLocalSGDState(None, pair, start_localSGD_iter=2)
        model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
        optimizer, bias = torch.optim.SGD(model.parameters(), 0.01), model.module[2].bias
        drifts(rank, 3, model, optimizer, bias, "on rank 2 (", dist.barrier, step=24)

    run(4, body)


def test_gradients_that_the_program_averages(capfd):
    def body(rank):
        watch("drift")
        model = network()

        steps = itertools.count()

        def average():
            # The first layer is each rank's own, but for a while only decays.
            for it in model[0].parameters() if next(steps) < 6 else ():
                it.grad.zero_()
            for it in model[1:].parameters():
                dist.all_reduce(it.grad, dist.ReduceOp.AVG)

        optimizer = torch.optim.AdamW(model.parameters())
        drifts(rank, 1, model, optimizer, model[2].bias, "2.bias (", average, step=24)

    run(2, body)
    assert capfd.readouterr().err.count("differs between ranks 0 and 1 after its first") == 1


def test_the_replicas_of_a_shard():
    def body(rank):
        watch("drift")
        model = network()
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard")))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        drifts(rank, 3, model, optimizer, model[2].bias, "from the same on rank 1 (", step=24)

    run(4, body)


def test_an_elastic_job_after_a_death():
    def body(rank):
        watch("drift")
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        job = rankwise.Elastic(torch.randn(96, 64), 12, [model, optimizer])
        with all_find(rank, 2, "from the same on ranks 1,3", step=24), job:
            while True:
                optimizer.zero_grad()
                for batch in job.batches():
                    if rank == 0 and job.step == 7:
                        os._exit(9)
                    model(batch).square().mean().backward()
                if rank == 2 and job.step == FLIP:
                    flip(model[2].bias)
                optimizer.step()

    run(4, body, dying=[0])


@pytest.mark.parametrize(("size", "words"), [(1, "has no peer"), (2, "covers no tensor that")])
def test_a_job_with_nothing_to_compare_is_told(size, words, capfd):
    def body(rank):
        watch("drift")
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (size,)))
        train(model, torch.optim.SGD(model.parameters(), 0.01), range(5))

    run(size, body)
    assert capfd.readouterr().err.count(words) == size
