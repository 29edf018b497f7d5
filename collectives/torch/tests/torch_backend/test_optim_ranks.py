"""`rankwise.optim` on ranks that differ, leave or die."""

import gc
import os
import weakref

import pytest
import rankwise
import torch
import torch.distributed as dist
from harness import fork, join, ranks, run, same
from rankwise import optim
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel
from trainers import (
    Trainer,
    as_under_ddp,
    backward,
    die,
    is_in_shared_memory,
    simple,
)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_ranks_that_would_drift_apart_are_named(transport, monkeypatch):
    monkeypatch.setenv("RANKWISE_TRANSPORT", transport)
    run(3, drift_apart)


def drift_apart(rank):
    def scale(tensor):
        tensor.data.mul_(1.001)

    changes = {
        "lr of group 0: rank 0 has 0.01, and rank 2 has 0.5": lambda it: it.optimizer.param_groups[
            0
        ].update(lr=0.5),
        "rank 2 differs .* gradient of wide.bias": lambda it: scale(it.model.wide.bias.grad),
        "rank 2 differs .* gradient of wide.weight": lambda it: scale(
            it.model.wide.weight.grad[9, 9]
        ),
        "gradient of gain: .* rank 2 has none": lambda it: setattr(it.model.gain, "grad", None),
        "steps so far of gain: .* rank 2 has 0": lambda it: it.optimizer.state.clear(),
        "exp_avg of .* rank 2 has checksum": lambda it: scale(
            it.optimizer.state[it.model.gain]["exp_avg"]
        ),
    }
    for message, change in changes.items():
        trainer = Trainer(True, groups=nn.Module.named_parameters).train(1)
        before = trainer.model.wide.weight.detach().clone()
        with pytest.raises(rankwise.Error, match=message) as raised:
            trainer.train(1, lambda it, change=change: rank == 2 and change(it))
        assert raised.value.ranks == [2]
        same(trainer.model.wide.weight.detach(), before)
    with pytest.raises(rankwise.Error, match="rank 2 differs from rank 0 in the values of gain"):
        trainer = Trainer(True, groups=nn.Module.named_parameters).train(1)
        trainer.train(1, lambda it: rank == 2 and scale(it.model.gain))
    with pytest.raises(rankwise.Error, match=r"float32 \[1, 1\], and rank 1 has float32 \[2, 1\]"):
        optim.SGD(nn.Linear(1, 1 + rank).parameters())

    # As clipping does on different CPUs.
    rounded = Trainer(True).train(2, lambda it: it.model.gain.grad.mul_(1 + 4e-16 * rank))
    same(rounded.result(), Trainer(True).train(2).result())


@ranks(3)
def test_a_rank_that_skips_backward_is_named(rank):
    trainer = Trainer(True).train(1)
    with pytest.raises(
        rankwise.GroupFailedError, match=r"rank 1.*optimizer_step.*backward|backward.*rank 1"
    ) as raised:
        if rank != 1:
            trainer.loss().backward()
        trainer.optimizer.step()
    assert list(raised.value.ranks) == [1]


@ranks(2)
def test_an_optimiser_may_be_collected_at_any_time_on_each_rank(rank):
    def script(is_ours):
        trainer = Trainer(is_ours).train(1)
        lingering = trainer.optimizer if rank else None
        trainer.optimizer = trainer.make(trainer.model.parameters())
        trainer.train(2)
        del lingering
        gc.collect()
        return trainer.train(2)

    as_under_ddp(script)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_ranks_stop_averaging_together_when_one_collects_its_last_optimiser(transport, monkeypatch):
    monkeypatch.setenv("RANKWISE_TRANSPORT", transport)

    def body(rank):
        weight, optimizer = simple()
        for _ in range(3):
            optimizer.zero_grad()
            backward(weight)
            optimizer.step()
        if rank == 0:
            del optimizer
            gc.collect()
        for _ in range(1 + rank):
            weight.grad = None
            backward(weight)
            assert weight.grad.eq(rank + 1).all()
        dist.barrier()

        weight, optimizer = simple()
        backward(weight)
        left = weakref.ref(weight)
        del weight, optimizer
        gc.collect()
        assert left() is None

    run(2, body)


def test_optimisers_that_were_dropped_in_an_earlier_group():
    def body(rank, folder):
        alone = simple() if rank else None
        del alone
        join(rank, 2, folder)
        weight, optimizer = simple()
        backward(weight)
        assert weight.grad.eq(1.5).all()
        del optimizer
        gc.collect()
        dist.destroy_process_group()
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        weight.sum().backward()
        assert weight.grad.eq(2.5).all()

    fork(2, body)


@ranks(2)
def test_close_ends_the_averaging_at_once(rank):
    weight, optimizer = simple(momentum=0.5)
    backward(weight)
    optimizer.step()
    optimizer.close()
    assert weight.grad.eq(1.5).all()
    assert optimizer.state[weight]["momentum_buffer"].eq(1.5).all()
    optimizer.zero_grad()
    if rank == 0:
        backward(weight)
        assert weight.grad.eq(1).all() and not is_in_shared_memory(weight.grad)
    with pytest.raises(rankwise.Error, match="has been closed"):
        optimizer.step()
    as_under_ddp(lambda is_ours: Trainer(is_ours).train())


@ranks(3)
def test_a_subgroup_and_a_whole_model(rank):
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ValueError, match="with this rank in it"):
            optim.SGD(nn.Linear(1, 1), process_group=group)
        return
    model = nn.BatchNorm1d(1)
    model.running_mean.fill_(rank)
    optimizer = optim.SGD(model, 1.0, process_group=group)
    assert model.running_mean == 1
    (model.bias * rank).sum().backward()
    optimizer.step()
    assert model.bias == -1.5


def layers(seed):
    """The first is frozen, and the last has a buffer that depends on the seed."""
    torch.manual_seed(seed)
    inner = nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128))
    model = nn.Sequential(nn.Linear(128, 128).requires_grad_(False), inner, nn.Linear(128, 128))
    model[2].register_buffer("noise", torch.randn(3))
    return model.double()


def fit(model, *optimizers, steps=3):
    torch.manual_seed(10 + dist.get_rank())
    for _ in range(steps):
        for optimizer in optimizers:
            optimizer.zero_grad()
        model(torch.randn(4, 128, dtype=torch.float64)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_all_of_a_given_model_is_broadcast_and_averaged(transport, monkeypatch):
    monkeypatch.setenv("RANKWISE_TRANSPORT", transport)

    def script(is_ours, is_second_ours):
        model = layers(dist.get_rank())
        wrapped = model if is_ours else DistributedDataParallel(model, broadcast_buffers=False)
        if not is_ours:
            dist.broadcast(model[2].noise, 0)
        module, named = (optim, {"model": model}) if is_ours else (torch.optim, {})
        first = module.SGD([{"params": model[2].parameters()}], 0.1, **named)
        if is_second_ours:
            second = module.SGD(model[1].parameters(), 0.1, **named)
        else:
            second = torch.optim.RMSprop(model[1].parameters(), eps=0.1)
        fit(wrapped, first, second, steps=4)
        if is_ours and not is_second_ours and transport == "auto":
            # Reading the other optimiser's gradients hasn't ended the deferring of our own.
            assert type(model[2].weight.grad) is not torch.Tensor
        return model.state_dict()

    def body(rank):
        for is_second_ours in False, True:
            as_under_ddp(lambda it, second=is_second_ours: script(it, second))

    run(2, body)


@ranks(2)
def test_ranks_that_differ_outside_the_optimiser_are_told(rank):
    def trainable(model):
        return [it for it in model.parameters() if it.requires_grad]

    def told(name):
        return pytest.raises(rankwise.Error, match=f"rank 1 differs .* in {name} of Seq.*`model=`")

    model = layers(rank)
    with told(r"0\.bias"):
        fit(model, optim.SGD(trainable(model)), steps=1)
    fit(model, optim.SGD(trainable(model), model=[]))
    fit(model, optim.SGD(trainable(model), model=[model[1], model[2]]))

    model = layers(rank)
    with told(r"2\.noise"):
        fit(model, optim.SGD([{"params": model.parameters()}]), steps=1)

    model = layers(0)
    ours, other = optim.SGD(model[1].parameters()), torch.optim.SGD(model[2].parameters(), 0.0)
    fit(model, ours, other, steps=2)
    other.param_groups[0]["lr"] = 0.1
    with told(r"2\.bias"):
        fit(model, ours, other, steps=2)

    # Batch statistics, a module that one rank has, and a layer that nothing updates are in order.
    model = layers(0)
    model.register_buffer("empty", torch.zeros(0))
    _own = nn.Sequential(nn.Linear(1, 1), model[1]) if rank else None
    for _ in range(2):
        fit(model, optim.SGD(model[1].parameters()))
    with pytest.raises(ValueError, match="must be a module or modules, not a Parameter"):
        optim.SGD(model.parameters(), model=model.parameters())


def test_an_optimiser_made_before_the_group_works_only_with_equal_weights():
    def body(rank, folder):
        equal, unequal = layers(0), layers(rank)
        first, second = optim.SGD(equal), optim.SGD(unequal)
        join(rank, 2, folder)
        fit(equal, first)
        with pytest.raises(rankwise.Error, match="made before the process group"):
            fit(unequal, second, steps=1)
        dist.barrier()
        return list(equal.parameters())

    same(*fork(2, body))


@ranks(1)
def test_join_is_refused(rank):
    with pytest.raises(ValueError, match="doesn't work with Join.*same number of batches"):
        Join([simple()[1]])


@ranks(4, dying=[0, 2])
def test_survivors_shrink_the_group_and_keep_their_optimiser(rank):
    weight, optimizer = simple()
    # The second to die is rank 1 by then. The others learn of it in `step`.
    for dying, number, call in (0, 0, lambda: backward(weight)), (2, 1, optimizer.step):
        optimizer.zero_grad()
        backward(weight)
        optimizer.step()
        dist.barrier()
        if rank == dying:
            die()
        with pytest.raises(dist.DistBackendError) as raised:
            call()
        assert (raised.value.ranks, raised.value.cause) == ([number], "died")
        dist.shrink_group(raised.value.ranks)
    optimizer.zero_grad()
    backward(weight)
    optimizer.step()
    assert weight.eq(-2.5 - 2 - 1.5).all()
