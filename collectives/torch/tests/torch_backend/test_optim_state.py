"""The weights and the state of `rankwise.optim`, as programs read, change and inherit them."""

import contextlib
import copy
import gc
import io
import os
import weakref

import pytest
import rankwise
import torch
import torch.distributed as dist
from harness import ranks, run, same
from rankwise import optim
from torch import nn
from trainers import (
    Network,
    Trainer,
    as_under_ddp,
    backward,
    close,
    die,
    is_in_shared_memory,
    simple,
)
from waiting import await_peer, signal_peers


def test_state_is_read_on_one_rank_and_loads_in_either_direction(tmp_path):
    def save(rank):
        for is_ours in True, False:
            trainer = Trainer(is_ours, amsgrad=True).train(3)
            if rank == 1:
                saved = trainer.model.state_dict(), trainer.optimizer.state_dict()
                torch.save(saved, tmp_path / f"{is_ours}.pt")
                copy.deepcopy((trainer.model, trainer.optimizer))
            trainer.train(1)

    def resume(is_ours, was_ours):
        trainer = Trainer(is_ours).train(1)
        weights, state = torch.load(tmp_path / f"{was_ours}.pt")
        trainer.model.load_state_dict(weights)
        trainer.optimizer.load_state_dict(state)
        return trainer.train(3)

    run(3, save)
    run(2, lambda rank: as_under_ddp(lambda is_ours: resume(is_ours, not is_ours)))


@ranks(2)
def test_changes_to_weights_and_state_count_once(rank):
    def script(is_ours):
        trainer = Trainer(is_ours).train(2)
        model, optimizer = trainer.model, trainer.optimizer
        alias = model.wide.bias.detach()
        model.gain.data.mul_(0.5)
        old, model.wide.weight.data = model.wide.weight.data, model.wide.weight.data * 2
        model.rare.weight.data = own = model.rare.weight.detach().clone()
        optimizer.state[model.wide.weight]["exp_avg"].mul_(0.5)
        del optimizer.state[model.gain]
        return trainer.train(4).result(), alias, old, own

    as_under_ddp(script)

    def converted(is_early):
        model = Network(0).double() if is_early else Network(0)
        trainer = Trainer(True, model=model)
        model.double().to(memory_format=torch.channels_last)
        trainer.train(2)
        if not is_early:
            file = io.BytesIO()
            torch.save((model, trainer.optimizer), file)
            file.seek(0)
            trainer.model, trainer.optimizer = torch.load(file, weights_only=False)
            trainer.wrapped = trainer.model
        return trainer.train(2).result()

    same(converted(False), converted(True))


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_parameter_may_be_replaced_in_its_group(transport, monkeypatch):
    monkeypatch.setenv("RANKWISE_TRANSPORT", transport)

    def train(module, ranks):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(1 << 16, dtype=torch.float64)) for _ in range(2)]
        optimizer, gone = module.Adam(weights, 0.1), []
        for step in range(12):
            if step in (3, 6, 9):
                gone.append(weakref.ref(weights[0]))
                state = optimizer.state.pop(weights[0])
                weights[0] = nn.Parameter(weights[0].detach() * 2)
                optimizer.param_groups[0]["params"][0] = weights[0]
                optimizer.state[weights[0]] = state
                del state
            # At step 6 the optimiser first sees the new one after its backward pass.
            (nn.ParameterList(weights) if step == 6 else optimizer).zero_grad()
            # At step 9 only one rank uses it.
            losses = [
                sum((it * (rank + 1)).sin().sum() for it in weights[step == 9 and rank :])
                for rank in ranks
            ]
            (sum(losses) / len(ranks)).backward()
            optimizer.step()
        del losses
        gc.collect()
        assert [it() for it in gone] == [None] * 3
        return weights, optimizer.state_dict()["state"]

    run(2, lambda rank: close(train(optim, [rank]), train(torch.optim, [0, 1])))


@ranks(2)
def test_references_into_the_state_stay_good_over_steps(rank):
    # Each takes a reference, and returns how to get from there to a tensor.
    ways = [
        lambda it, weight: lambda state=it.state: state[weight]["exp_avg"],
        lambda it, weight: lambda entry=it.state[weight]: entry["exp_avg"],
        lambda it, weight: lambda tensor=it.state[weight]["exp_avg"]: tensor,
        lambda it, weight: lambda view=it.state[weight]["exp_avg_sq"].data[1:]: view,
        lambda it, weight: lambda steps=it.state[weight]["step"]: steps,
    ]

    def script(is_ours):
        found = []
        for way in ways:
            trainer = Trainer(is_ours).train(1)
            reach = way(trainer.optimizer, trainer.model.wide.weight)
            for _ in range(2):
                trainer.train(2)
                found.append(reach().clone())
                reach().data.mul_(2)
            # One rank alone may keep one to read.
            trainer.train(1)
            reach = reach if rank else None
            trainer.train(2)
            found += [reach and reach().clone(), trainer.result()]
        return found

    as_under_ddp(script)


@ranks(2)
def test_the_state_has_no_private_copy_unless_the_program_keeps_one(rank):
    trainer = Trainer(True).train(1)
    optimizer, weight = trainer.optimizer, trainer.model.wide.weight

    def is_common():
        trainer.train(1)
        return is_in_shared_memory(optimizer._entries[weight]["exp_avg"])

    saved = optimizer.state_dict()
    expected = copy.deepcopy(saved)
    assert is_common()
    optimizer.load_state_dict(saved)
    assert is_common()
    same(saved["state"], expected["state"])
    entry = optimizer.state[weight]
    assert not is_common()
    del entry
    assert is_common()


@ranks(2)
def test_a_forked_child_has_weights_of_its_own(rank):
    def script(is_ours):
        trainer = Trainer(is_ours).train(2)
        weights = trainer.model.state_dict()
        expected = copy.deepcopy(weights)
        if not (pid := os.fork()):
            try:
                await_peer(f"trained-{is_ours}-{rank}")
                same(weights, expected)
                weights["wide.weight"].zero_()
                for read in trainer.optimizer.state_dict, trainer.model.wide.weight.grad.sum:
                    with pytest.raises(rankwise.Error) if is_ours else contextlib.nullcontext():
                        read()
                os._exit(0)
            finally:
                os._exit(1)
        weights["gain"].mul_(2)
        trainer.train(2)
        signal_peers(f"trained-{is_ours}-{rank}")
        assert os.waitpid(pid, 0)[1] == 0
        return trainer.train(1).result(), weights

    as_under_ddp(script)


@ranks(2)
def test_a_forked_child_has_its_own_copy_of_what_lies_in_the_pool(rank):
    def in_child(act, meanwhile=lambda: None):
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            try:
                os.read(reader, 1)
                act()
                os._exit(0)
            finally:
                os._exit(1)
        meanwhile()
        os.write(writer, b"1")
        assert os.waitpid(pid, 0)[1] == 0

    def other_gradient():
        optimizer.zero_grad()
        other = torch.ones_like(weight, requires_grad=True)
        return torch.autograd.grad((other * 2).sum(), other)[0]

    def check_and_clear(tensor, value):
        assert tensor.eq(value).all()
        tensor.zero_()

    weight, optimizer = simple()
    # With no block lent, there is nothing to copy.
    in_child(lambda: same(is_in_shared_memory(other_gradient()), False))
    for _ in range(2):
        optimizer.zero_grad()
        backward(weight)
        nn.utils.clip_grad_norm_([weight], 1e9)
    for tensor, value in (weight.grad, 1.5), (other_gradient(), 2):
        assert is_in_shared_memory(tensor)
        for more in range(2):
            in_child(
                lambda it=tensor, now=value + more: check_and_clear(it, now),
                lambda it=tensor: it.add_(1),
            )
        assert tensor.eq(value + 2).all()


@ranks(3, dying=[0])
def test_the_state_outlives_a_death_between_steps(rank):
    trainer = Trainer(True).train(2)
    expected = Trainer(False).train(2).result()[:2]
    dist.barrier()
    if rank == 0:
        die()
    with pytest.raises(rankwise.GroupFailedError, match="rank 0"):
        trainer.train(1)
    close(trainer.result()[:2], expected)


@ranks(2, dying=[1])
def test_half_a_step_is_never_shown_as_state(rank):
    trainer = Trainer(True).train(1)
    saved = trainer.optimizer.state_dict()
    if rank == 1:
        trainer.optimizer._set_count = lambda *_: die()
    with pytest.raises(rankwise.GroupFailedError, match="rank 1"):
        trainer.train(1)
    with pytest.raises(rankwise.Error, match="has not completed"):
        trainer.optimizer.state_dict()
    trainer.optimizer.load_state_dict(saved)
    same(trainer.optimizer.state_dict()["state"], saved["state"])
