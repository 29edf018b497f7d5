"""`rankwise.Elastic` with compression and with local steps."""

import copy
import os
from pathlib import Path

import pytest
import rankwise
import torch
import torch.distributed as dist
from harness import same
from test_elastic import Program as Double
from test_elastic import alone, die, on_ranks, samples
from torch import nn
from waiting import signal_peers


class Program(Double):
    """In single precision."""

    def __init__(self, *layers, **options):
        super().__init__(*layers, **options)
        self.model.float()

    def start(self, **options):
        return super().start(samples(torch.float32), **options)


@pytest.fixture
def between_hosts(monkeypatch):
    monkeypatch.setenv("RANKWISE_TRANSPORT", "tcp")


def test_compressed_gradients_train_alike_on_all_ranks(between_hosts):
    def body(rank):
        found = []
        for compress in None, "int8":
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(6, 200), nn.Tanh(), nn.Linear(200, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            data = samples(torch.float32)
            with rankwise.Elastic(data, 12, [model, optimizer], compress=compress) as job:
                while job.step < 10:
                    optimizer.zero_grad()
                    for inputs, targets, _ in job.batches():
                        nn.functional.mse_loss(model(inputs), targets).backward()
                    optimizer.step()
            found.append(model[0].weight.detach())
        return found

    (exact, rounded), (_, others) = on_ranks(2, body)
    same(rounded, others)
    assert 1e-7 < (exact - rounded).abs().max() < 1e-3


def test_local_steps_are_diloco_in_plain_pytorch():
    options = {"local_steps": 3, "merge_after": 0, "outer_lr": 0.6, "outer_momentum": 0.8}

    def body(rank):
        program = Program().start(**options)
        with program.job:
            _, seen = program.train(8)
        return program.model.state_dict(), seen

    def plain():
        workers, shared = [Program(), Program()], Program().model
        outer = torch.optim.SGD(shared.parameters(), lr=0.6, momentum=0.8, nesterov=True)
        for step in range(8):
            for worker, (_, seen) in zip(workers, results, strict=True):
                worker.step([samples(torch.float32)[torch.tensor(seen[step])]])
            lists = [it.model.parameters() for it in workers]
            means = [(a + b).detach() / 2 for a, b in zip(*lists, strict=True)]
            if step % 3 == 2:
                for parameter, mean in zip(shared.parameters(), means, strict=True):
                    parameter.grad = parameter.detach() - mean
                outer.step()
                for worker in workers:
                    worker.model.load_state_dict(shared.state_dict())
        return means

    results = on_ranks(2, body)
    same(results[0][0], results[1][0])
    for found, expected in zip(results[0][0].values(), alone(plain), strict=True):
        torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=1e-4)


def test_ranks_that_die_join_and_resume_end_with_one_model(between_hosts):
    def start(rank):
        program = Program(nn.BatchNorm1d(8), seed=rank)
        program.model.register_buffer("key", torch.tensor(2**62 + 1))
        return program.start(local_steps=4, compress="int8", checkpoints="saved")

    def body(rank):
        program = start(rank)
        job, has_come = program.job, False
        with job:
            if rank == 0:
                Path("address").write_text(job.address)
                signal_peers("started")
            while not has_come:
                had_batch = torch.tensor(bool(program.step(job.batches())) and rank == 2)
                dist.all_reduce(had_batch)
                has_come = had_batch.item()
            program.train(job.step + 2)
            if rank == 1:
                die()
            program.train(job.step + 9)
        ended = job.step, copy.deepcopy(program.model.state_dict())
        os.environ.pop("RANKWISE_JOIN", None)
        resumed = start(rank + 5)
        same((resumed.job.step, resumed.model.state_dict()), ended)
        resumed.job.close()
        return ended

    first, _, newcomer = on_ranks(3, body, dying=[1], founders=2)
    same(first, newcomer)
    assert first[1]["key"] == 2**62 + 1


def test_what_cannot_work_is_refused():
    def body():
        for options, reason in [
            ({"compress": "int3"}, "compress must be 'bf16', 'int8' or 'int4'"),
            ({"local_steps": -1}, "local_steps"),
            ({"outer_lr": 0.5}, "need local_steps"),
        ]:
            with pytest.raises(rankwise.ArgumentError, match=reason):
                Program().start(**options)
        with pytest.raises(rankwise.ArgumentError, match="double precision"):
            Double().start(local_steps=2)

    alone(body)


def test_local_steps_need_an_end_at_which_ranks_agree():
    def body():
        program = Program().start(local_steps=2)
        with pytest.raises(rankwise.ArgumentError, match="Train inside `with"):
            program.train(1)

    alone(body)


def test_a_parameter_that_thaws_only_within_a_step_is_noticed():
    def body():
        program = Program().start(local_steps=2)
        bias = program.model[0].bias
        with pytest.raises(rankwise.ArgumentError, match="was frozen when the job"), program.job:
            program.train(1)
            for inputs, _, _ in program.job.batches():
                bias.requires_grad_(True)
                program.model(inputs).sum().backward()
                bias.requires_grad_(False)
        assert program.job.step == 2

    alone(body)
