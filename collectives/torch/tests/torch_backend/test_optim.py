"""`rankwise.optim`, against `torch.optim` under DDP."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from harness import fork, join, ranks, run, same
from rankwise import optim
from torch import nn
from trainers import (
    Network,
    Trainer,
    as_under_ddp,
    close,
)

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "foreach": True}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.4, 0.5)}),
    ("Adam", {"maximize": True, "eps": 0.01, "lr": torch.tensor(0.02, dtype=torch.float64)}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"fused": True}),
]


@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (3, "auto"), (2, "tcp")])
def test_every_setting_gives_what_ddp_gives(size, transport, monkeypatch):
    monkeypatch.setenv("RANKWISE_TRANSPORT", transport)

    def body(rank):
        for kind, settings in SETTINGS:
            as_under_ddp(lambda it, k=kind, s=settings: Trainer(it, k, **s).train(7))
        return Trainer(True).train().model.state_dict()

    first, *others = run(size, body)
    same(others, [first] * len(others))


@pytest.mark.parametrize("threads", [1, 3])
@ranks(2)
def test_a_large_model_in_channels_last(rank, threads):
    torch.set_num_threads(threads)

    def script(is_ours):
        model = Network(rank, 150_001).to(memory_format=torch.channels_last)
        return Trainer(is_ours, "SGD", model, momentum=0.9, weight_decay=0.5).train(3)

    as_under_ddp(script, 1e-5)


@ranks(2)
def test_groups_schedulers_and_thawing(rank):
    def script(is_ours):
        def groups(model):
            slow = {"params": model.wide.named_parameters(), "lr": 0.001, "weight_decay": 0.0}
            return [slow, {"params": model.convolution.named_parameters()}]

        model = Network(0).double()
        model.first.bias.requires_grad_(not is_ours)
        trainer = Trainer(is_ours, "AdamW", model, groups)
        optimizer = trainer.optimizer
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        for _ in range(3):
            trainer.train(1)
            scheduler.step()
        model.zero_grad()
        optimizer.add_param_group({"params": model.first.named_parameters("first")})
        model.first.bias.requires_grad_(True)
        return trainer.train().result()[:2]

    as_under_ddp(script)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@ranks(2)
def test_narrow_weights_follow_their_masters(rank, dtype):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(70_001).to(dtype))
    master = nn.Parameter(weight.detach().float())
    ours, theirs = optim.AdamW([weight], 1e-4), torch.optim.AdamW([master], 1e-4)
    scaler = torch.amp.GradScaler("cpu", 8.0)
    for step in range(8):
        if step == 3:
            saved = copy.deepcopy(ours.state_dict())
            ours = optim.AdamW([weight], 1e-4)
            ours.load_state_dict(saved)
        if step == 5:
            weight.data[:9] = master.data[:9] = 7
        ours.zero_grad()
        overflow = torch.inf if (step, rank) == (1, 0) else 1
        loss = (weight.float() * torch.randn(70_001) * (rank + 1)).sum() * overflow
        scaler.scale(loss).backward()
        master.grad = weight.grad.float() / scaler.get_scale()
        scaler.step(ours)
        scaler.update()
        if step != 1:
            theirs.step()
    state = ours.state[weight]
    same(weight.detach(), state["master"].to(dtype))
    close(state.pop("master"), master.detach(), 1e-6)
    close(state, theirs.state[master], 1e-6)


def test_what_cannot_work_is_refused(monkeypatch):
    def body(rank, folder):
        with pytest.raises(
            ValueError, match="is on meta, and rankwise.optim works only on the CPU"
        ):
            optim.SGD(nn.Linear(1, 1, device="meta"))
        with pytest.raises(ValueError, match="no differentiable"):
            optim.SGD(nn.Linear(1, 1), differentiable=True)
        model = nn.Linear(1, 1)
        model.bias.data = model.weight.data[0]
        optimizer = optim.SGD(model)
        model(torch.ones(1)).backward()
        with pytest.raises(ValueError, match="lie in the same memory"):
            optimizer.step()
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        with pytest.raises(ValueError, match="one of 2 ranks, but there is no default group"):
            model(torch.ones(1)).backward()
        join(rank, 2, folder, "gloo")
        with pytest.raises(ValueError, match='not "gloo"'):
            optim.SGD(model)
        dist.barrier()

    fork(2, body)
