"""`RANKWISE_WATCH` on several ranks, and under a loss scaler."""

import contextlib
import os
import socket
import uuid

import pytest
import rankwise
import rankwise.optim
import torch
import torch.distributed as dist
from harness import run, same
from rankwise import _watch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from watching import (
    HAS_LINES,
    NAN,
    Net,
    all_find,
    alone,
    batch,
    fault,
    finds,
    train,
    watch,
    weights,
)


def wrapped(net, way):
    if way == "fsdp":
        for it in *net.blocks, net:
            fully_shard(it, mesh=init_device_mesh("cpu", (2,)))
    if way == "optim":
        return net, rankwise.optim.AdamW(net)
    model = DistributedDataParallel(net) if way == "ddp" else net
    return model, torch.optim.AdamW(model.parameters())


@pytest.mark.parametrize("name", ["log", "sqrt"])
@pytest.mark.parametrize("way", ["ddp", "fsdp", "optim"])
def test_all_ranks_stop_for_the_one_at_fault_before_any_update(way, name):
    def body(rank):
        watch()
        net, before = Net(), []
        model, optimizer = wrapped(net, way)

        def plant(x):
            if way != "fsdp":
                before.extend(weights(net))
                if rank == 0:
                    with torch.no_grad():
                        net(x)
            fault(net, name, rank == 1)(x)

        with all_find(rank, 1, "blocks.1 (", step=3, node="blocks.1"):
            train(model, optimizer, plant=plant, rank=rank)
        if before:
            same(weights(net), before)

    run(2, body)


@pytest.mark.parametrize("way", ["ddp", "fsdp", "optim"])
def test_a_watch_changes_no_bit(way):
    def body(rank, text):
        if text:
            watch(text)
        net = Net()
        net.blocks[0].fc, net.blocks[0].out = nn.Linear(8, 1 << 13), nn.Linear(1 << 13, 8)
        train(*wrapped(net, way), rank=rank)
        return [it.to_local() if way == "fsdp" else it for it in weights(net)]

    plain = run(2, lambda rank: body(rank, ""))
    for text in ["nan"] + ["overflow, max>1e9, change_too_large=1e9"] * (way != "fsdp"):
        same(run(2, lambda rank, text=text: body(rank, text)), plain)


def test_the_rank_with_the_spoilt_shard_is_named():
    def body(rank):
        watch()
        net = Net()
        model, optimizer = wrapped(net, "fsdp")
        shard = net.blocks[1].fc.weight.to_local().data

        def plant(x):
            if rank:
                shard.fill_(NAN)
                # It puts this rank's count of places ahead.
                nn.Identity()(x)

        with all_find(rank, 1, "held a NaN", step=3, node="blocks.1.fc.weight"):
            train(model, optimizer, plant=plant, rank=rank)

    run(2, body)


class Parallel(nn.Linear):
    def forward(self, x):
        part = super().forward(x)
        if self.is_faulty:
            part = part.log()  # @part
        dist.all_reduce(part.data)
        return part


def test_a_nan_is_followed_back_through_an_all_reduce_in_a_module():
    def body(rank):
        watch()
        layer = Parallel(4, 4)
        layer.is_faulty = rank == 2
        with finds("a NaN", "part" if HAS_LINES else None, rank=2, node="Parallel"):
            layer(batch(1))

    run(3, body)


def test_a_nan_is_followed_back_through_an_all_reduce_of_all_gradients():
    def body(rank):
        watch()
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=1)
        net(batch(1)).sum().backward()
        flat = torch.cat([it.grad.flatten() for it in net.parameters()])
        flat[-1] = NAN if rank == 1 else 0
        dist.all_reduce(flat)  # @sum
        net.head.bias.grad.copy_(flat[-2:])
        with finds("reached the gradient of head.bias", "sum", rank=1):
            optimizer.step()

    run(2, body)


def train_scaled(net, model, optimizer, steps, scale=2.0**24):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    for step in range(steps):
        optimizer.zero_grad()
        for part in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = model(batch(step, part)).float().square().mean()
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("variable", ["RANKWISE_WATCH=overflow", "RANKWISE_CHECK_FINITE=1"])
def test_a_scaler_may_overflow_until_its_scale_has_collapsed(variable, fused, monkeypatch):
    monkeypatch.setenv(*variable.split("="))

    def body(rank):
        _watch.install()
        net = Net()
        model, before = DistributedDataParallel(net), weights(net)
        optimizer = torch.optim.Adam(net.parameters(), fused=fused)
        assert 1 < train_scaled(net, model, optimizer, 14) < 2.0**20
        assert not torch.equal(weights(net)[0], before[0])
        net.blocks[1].fault = "sqrt" if rank == 1 else None
        words = "step 27: blocks.1 .* even with the loss scaled" if "WATCH" in variable else "fed "
        with pytest.raises(RuntimeError, match=words):
            train_scaled(net, model, optimizer, 14, scale=2.0)

    run(2, body)


def test_a_scaler_excuses_nothing_in_the_forward_pass():
    def body():
        net = Net()
        net.blocks[1].fault = "exp"
        with finds("forward pass", step=1, node="blocks.1"):
            train_scaled(net, net, torch.optim.Adam(net.parameters()), 2)

    alone(body)


def test_a_finding_ends_an_elastic_job_and_tells_its_launcher_so():
    launcher, name = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), uuid.uuid4().hex
    launcher.bind(f"\0{name}")

    def body(rank):
        watch()
        if rank == 2:
            os.environ["RANKWISE_LAUNCHER"] = f"{name}:1:2:3"
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        data = torch.utils.data.TensorDataset(torch.randn(60, 4))
        with (
            all_find(rank, 2, "blocks.1 (Block", step=3, node="blocks.1"),
            rankwise.Elastic(data, 6, [net, optimizer]) as job,
        ):
            while job.step < 5:
                optimizer.zero_grad()
                net.blocks[1].fault = "log" if (rank, job.step) == (2, 2) else None
                for (x,) in job.batches():
                    net(x).square().mean().backward()
                optimizer.step()

    with launcher:
        run(3, body)
        launcher.setblocking(False)
        reports = []
        with contextlib.suppress(BlockingIOError):
            while True:
                # They start with a secret, a version and a rank.
                reports.append(launcher.recv(1 << 16)[28:])
    is_elastic, finished = 3, 1
    assert [it for it in reports if it[0] == is_elastic][-1] == bytes([is_elastic, finished])
