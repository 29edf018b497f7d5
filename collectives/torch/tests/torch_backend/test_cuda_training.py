"""DDP, FSDP2, `Elastic` and the watches with CUDA tensors, against plain PyTorch on the CPU.

These run on a card, and on the model in `xtask/peers/cuda`.
"""

import itertools
import os
import signal
import time
from collections.abc import Iterable

import pytest
import rankwise
import torch
import torch.distributed as dist
from gpus import CARRIERS, full, on_2_and_4_gpus, run_on_gpus
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset
from waiting import await_peer, signal_peers
from watching import all_find, watch

SAMPLES, STEPS = 12, 4


class Log(nn.Module):
    """It gives NaN once its `shift` is negative enough."""

    shift = 2.0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.log(x.tanh() + self.shift)


def network() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 10), Log(), nn.Linear(10, 3)).double()


def samples() -> torch.Tensor:
    return torch.arange(SAMPLES * 6.0, dtype=torch.float64).sin().view(SAMPLES, 6)


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor, steps: Iterable[int]
) -> None:
    for _ in steps:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


def share() -> torch.Tensor:
    return samples().chunk(dist.get_world_size())[dist.get_rank()].cuda()


def assert_trained(weights: Iterable[torch.Tensor]) -> None:
    train(model := network(), sgd(model), samples(), range(STEPS))
    found, expected = ([it.detach().cpu() for it in each] for each in (weights, model.parameters()))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def sharded(model: nn.Sequential) -> nn.Module:
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    for it in model[0], model[2], model:
        fully_shard(it, mesh=mesh)
    return model


@on_2_and_4_gpus
def test_ddp_trains_as_one_process_does(rank: int, size: int) -> None:
    model = DistributedDataParallel(network().cuda(), gradient_as_bucket_view=True)
    train(model, sgd(model), share(), range(STEPS))
    assert_trained(model.parameters())


@on_2_and_4_gpus
def test_fsdp2_trains_as_one_process_does(rank: int, size: int) -> None:
    model = sharded(network().cuda())
    train(model, sgd(model), share(), range(STEPS))
    assert_trained(it.full_tensor() for it in model.parameters())


@pytest.mark.parametrize("carrier", CARRIERS)
def test_elastic_trains_as_one_process_does_though_a_rank_is_killed(carrier: str) -> None:
    def body(rank: int) -> None:
        optimizer = sgd(model := network().cuda())
        with rankwise.Elastic(TensorDataset(samples()), SAMPLES, [model, optimizer]) as job:
            while job.step < STEPS:
                optimizer.zero_grad()
                for (inputs,) in job.batches():
                    if (rank, job.step) == (1, 2):
                        os.kill(os.getpid(), signal.SIGKILL)
                    model(inputs.cuda()).square().mean().backward()
                optimizer.step()
            dist.all_reduce(count := full(1, 1))
            dist.all_gather(parts := [full(1, 0) for _ in range(3)], full(1, rank))
            assert (count.item(), torch.cat(parts).tolist()) == (3, [0, 2, 3])
        assert_trained(model.parameters())

    run_on_gpus(4, carrier, body, dying=[1])


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("async_op", [False, True])
def test_in_an_elastic_job_no_stream_goes_on_with_bad_data(carrier: str, async_op: bool) -> None:
    """The job gets over the death by itself, so no later call would tell the program."""

    def gather(size: int) -> None:
        parts = [full(1, 0) for _ in range(size)]
        if work := dist.all_gather(parts, full(1, 1), async_op=async_op):
            work.wait()

    def body(rank: int) -> None:
        model = network().cuda()
        with rankwise.Elastic(TensorDataset(samples()), SAMPLES, [model]) as job:
            gather(3)
            if rank == 2:
                await_peer("calling")
                time.sleep(0.3)
                os._exit(1)
            signal_peers("calling")
            with pytest.raises(dist.DistBackendError, match="rank 2 died"):
                gather(3)
            for (inputs,) in job.batches():
                model(inputs.cuda()).sum().backward()
            gather(2)

    run_on_gpus(3, carrier, body, dying=[2])


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded])
def test_all_ranks_learn_who_has_made_a_nan(carrier: str, wrap: type[nn.Module]) -> None:
    def body(rank: int) -> None:
        watch("nan")
        optimizer = sgd(model := wrap(net := network().cuda()))
        train(model, optimizer, share(), range(2))
        net[1].shift -= 4 * rank
        with all_find(rank, 1, "module 1 (Log, at", step=3, node="1"):
            train(model, optimizer, share(), itertools.count())

    run_on_gpus(2, carrier, body)


@pytest.mark.parametrize("carrier", CARRIERS)
def test_all_ranks_learn_whose_weights_have_drifted(carrier: str) -> None:
    def body(rank: int) -> None:
        watch("drift")
        optimizer = sgd(model := DistributedDataParallel(net := network().cuda()))
        train(model, optimizer, share(), range(3))
        if rank == 2:
            net[0].weight.data[-1, -1] += 1e-9
        with all_find(rank, 2, "0.weight", step=4):
            train(model, optimizer, share(), itertools.count())

    run_on_gpus(3, carrier, body)
