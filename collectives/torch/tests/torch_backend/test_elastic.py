"""`rankwise.Elastic`, against plain PyTorch on one process."""

import copy
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rankwise
import torch
import torch.distributed as dist
from harness import fork, join, same
from torch import nn
from torch.utils.data import TensorDataset
from waiting import await_peer, signal_peers

BATCH = 12


def samples(dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(50, 6, generator=generator, dtype=dtype)
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin(), torch.arange(50))


class Program:
    """A model with an unused and a frozen layer, and all that trains it."""

    def __init__(self, *layers, seed=0, optim=torch.optim):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(6, 8), *layers, nn.Tanh(), nn.Linear(8, 1)).double()
        self.model[0].unused = nn.Linear(2, 2)
        self.model[0].bias.requires_grad_(False)
        self.optimizer = optim.AdamW(self.model.parameters(), lr=0.05)
        # Its rates are NumPy's scalars.
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda it: np.cos(it / 9)
        )
        self.state = [self.model, self.optimizer, self.scheduler]

    def start(self, dataset=None, **options):
        self.job = rankwise.Elastic(dataset or samples(), BATCH, self.state, **options)
        return self

    def step(self, batches, during=lambda: None):
        self.optimizer.zero_grad()
        seen = []
        for inputs, targets, indices in batches:
            during()
            nn.functional.mse_loss(self.model(inputs), targets).backward()
            seen += indices.tolist()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.scheduler.step()
        return seen

    def train(self, steps, during=lambda: None):
        """Returns the weights, and this rank's samples of each step."""
        seen = {}
        while self.job.step < steps:
            indices = self.step(self.job.batches(), during)
            seen[self.job.step - 1] = indices
        return copy.deepcopy(self.model.state_dict()), seen


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def on_ranks(size, body, dying=(), founders=None):
    """The ranks from `founders` on have no group, and join at rank 0."""
    founders = founders or size

    def main(rank, folder):
        os.chdir(folder)
        os.environ["RANKWISE_TOKEN"] = "secret"
        if rank < founders:
            join(rank, founders, folder)
        else:
            await_peer("started")
            os.environ["RANKWISE_JOIN"] = Path("address").read_text()
        return body(rank)

    return fork(size, main, dying)


def alone(body):
    return fork(1, lambda rank, folder: body())[0]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("workers", "optim"), [(0, rankwise.optim), (1, torch.optim)])
def test_deaths_change_nothing_against_plain_pytorch(workers, optim):
    def body(rank):
        program = Program(seed=rank, optim=optim).start(num_workers=workers)
        dist.barrier()
        strikes = lambda: (rank, program.job.step) in [(0, 2), (2, 5)] and die()  # noqa: E731
        with program.job:
            result = program.train(7, strikes)
            assert (dist.get_rank(), dist.get_world_size()) == (rank // 2, 2)
            assert program.model[0].unused.weight.grad is None
            assert program.job.epoch == 1
        return result

    _, (weights, first), _, (others, second) = on_ranks(4, body, dying=[0, 2])
    _, order = alone(lambda: Program().start().train(7))
    same(weights, others)
    for step in 5, 6:
        assert sorted(first[step] + second[step]) == sorted(order[step])
    assert sorted([index for step in order.values() for index in step][:50]) == list(range(50))

    def plain():
        program = Program()
        for indices in order.values():
            program.step([samples()[torch.tensor(indices)]])
        return program.model.state_dict()

    assert_close(weights, alone(plain))


class Noisy(TensorDataset):
    def __getitem__(self, index):
        inputs, target, index = super().__getitem__(index)
        return inputs + torch.randn(6) * random.random() * np.random.rand(), target, index


def test_micro_batches_make_dropout_batch_norm_and_noise_the_same_on_any_ranks():
    def body(rank, **options):
        program = Program(nn.BatchNorm1d(8), nn.Dropout())
        program.start(Noisy(*samples().tensors), micro_batch_size=5, **options)
        dist.barrier()
        with program.job:
            return program.train(5, lambda: (rank, program.job.step) == (1, 2) and die())[0]

    results = on_ranks(4, lambda rank: body(rank, num_workers=rank % 2), dying=[1])
    same(results[0], results[2])
    same(results[0], results[3])
    assert results[0]["1.num_batches_tracked"] == 5
    assert_close(results[0], alone(lambda: body(0)))


def test_a_running_mean_is_that_of_the_whole_step():
    def body(rank):
        model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1)).double()
        model.register_buffer("least", torch.tensor([torch.inf, -torch.inf]))
        with rankwise.Elastic(samples(), 7, [model], shuffle=False) as job:
            model[0].running_var += rank
            for inputs, _, _ in job.batches():
                model(inputs).sum().backward()
                model.least[0] = 3
        return model.state_dict()

    states = on_ranks(3, body)
    for state in states:
        same(state, states[0])
        assert_close(state["0.running_mean"], 0.1 * samples().tensors[0][:7].mean(0))
        torch.testing.assert_close(state["least"], torch.tensor([3, -torch.inf]))


@pytest.mark.parametrize("optim", [torch.optim, rankwise.optim])
def test_a_newcomer_starts_at_the_current_step_with_all_of_the_state(optim):
    def body(rank):
        program = Program(nn.BatchNorm1d(8), seed=rank, optim=optim).start(micro_batch_size=3)
        first, job, has_come = program.job.step, program.job, False
        if rank == 2:
            dist.barrier()
            with pytest.raises(rankwise.OutsideError, match="after its first step"):
                dist.all_reduce(torch.ones(1))
        with job:
            while not has_come:
                if job.step == 2:
                    program.model[0].bias.requires_grad_(True)
                    if rank == 0:
                        Path("address").write_text(job.address)
                        signal_peers("started")
                had_batch = torch.tensor(bool(program.step(job.batches())) and rank == 2)
                dist.all_reduce(had_batch)
                has_come = had_batch.item()
            assert dist.get_rank() == rank
            assert (first > 2) == (rank == 2)
            return job.step + 2, program.train(job.step + 2)[0]

    results = on_ranks(3, body, founders=2)
    same(results[0], results[1])
    same(results[0], results[2])

    def undisturbed():
        program = Program(nn.BatchNorm1d(8)).start(micro_batch_size=3)
        program.train(2)
        program.model[0].bias.requires_grad_(True)
        return program.train(results[0][0])[0]

    torch.testing.assert_close(results[0][1], alone(undisturbed), rtol=0, atol=1e-7)


def test_the_programs_own_collectives_follow_the_members():
    def body(rank):
        program = Program().start()
        with program.job:
            program.train(1)
            signal_peers(f"stepped-{rank}")
            if rank == 0:
                [await_peer(f"stepped-{other}") for other in range(3)]
                die()
            sums = torch.full((2, 3), rank).t()
            dist.all_reduce(sums, async_op=True).wait()
            same(sums, torch.full((3, 2), 3))
            dist.reduce(sums, dst=1)
            same(sums, torch.full((3, 2), 3 * rank))
            names = [f"from {rank}"]
            with pytest.raises(rankwise.RootLostError):
                dist.broadcast_object_list(names)
            program.train(2)
            dist.broadcast_object_list(names, src=1)
            gathered = [None] * dist.get_world_size()
            dist.all_gather_object(gathered, names[0])
            assert gathered == ["from 2"] * 2
            for _ in program.job.batches():
                with pytest.raises(rankwise.ArgumentError, match="must come after"):
                    dist.barrier()
        dist.destroy_process_group()

    on_ranks(3, body, dying=[0])


def test_after_the_end_there_is_a_rank_0_and_a_group_that_works():
    def body(rank):
        program = Program().start()
        with program.job:
            program.train(1)
            if rank == 0:
                die()
        gathered = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, dist.get_rank())
        assert gathered == [0, 1]
        dist.barrier()

    on_ranks(3, body, dying=[0])


def test_loss_scaling_skips_a_step_on_all_ranks_also_those_with_no_batch():
    def body(rank):
        torch.manual_seed(0)
        model, scaler = nn.Linear(6, 1), torch.amp.GradScaler("cpu", init_scale=8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with rankwise.Elastic(samples(torch.float32), 2, [model, optimizer, scaler]) as job:
            weights = [model.weight.detach().clone()]
            while job.step < 2:
                optimizer.zero_grad()
                for inputs, _, _ in job.batches():
                    factor = torch.inf if (rank, job.step) == (0, 0) else 1
                    scaler.scale(model(inputs).mean() * factor).backward()
                scaler.step(optimizer)
                scaler.update()
                weights.append(model.weight.detach().clone())
        return weights, scaler.get_scale()

    results = on_ranks(3, body)
    same(results[0], results[2])
    (before, skipped, after), scale = results[0]
    assert torch.equal(before, skipped) and scale == 4
    torch.testing.assert_close(after, alone(lambda: body(0))[0][2])
    assert not torch.equal(before, after)


def test_gradients_are_what_backward_would_have_left():
    def gradients(steps):
        torch.manual_seed(0)
        table, image = nn.Embedding(50, 2, sparse=True).double(), nn.Conv2d(2, 2, 2).double()
        model = nn.ModuleList([table, image.to(memory_format=torch.channels_last)])
        loose = nn.Parameter(torch.ones(1, dtype=torch.complex128))
        for batches in steps([model, torch.optim.SGD([loose])]):
            for inputs, _, indices in batches:
                pixels = (inputs[:, None, :4] * table(indices)[:, :, None]).view(-1, 2, 2, 2)
                # Twice, and with no zero_grad between steps.
                image(pixels).square().mean().backward()
                (image.weight.sum() * inputs.mean() * (loose * 1j).imag).sum().backward()
        assert image.weight.grad.stride() == image.weight.stride() and table.weight.grad.is_sparse
        return [it.grad.to_dense() for it in (*model.parameters(), loose)]

    def elastic(state):
        with rankwise.Elastic(samples(), 5, state, shuffle=False) as job:
            yield from (job.batches() for _ in range(3))

    expected = alone(lambda: gradients(lambda _: ([samples()[i : i + 5]] for i in (0, 5, 10))))
    for found in on_ranks(2, lambda rank: gradients(elastic)):
        assert_close(found, expected)


class Tally:
    def __init__(self):
        self.values = {"array": np.zeros(2, np.uint32), "nested": [(torch.zeros(0), "text")]}

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


def resumed(folder, steps):
    program, tally = Program(nn.BatchNorm1d(8)), Tally()
    program.state.append(tally)
    with program.start(checkpoints=folder).job as job:
        first = job.step
        tally.values["array"] += 1
        return first, tally.values["array"].tolist(), program.train(steps)[0]


def test_version_1_of_a_checkpoint_resumes(tmp_path):
    sample = Path(__file__).parent / "samples" / "step-000000003.ckpt"
    shutil.copy(sample, tmp_path)
    assert alone(lambda: resumed(tmp_path, 5))[:2] == (3, [2, 2])
    first, tally, weights = alone(lambda: resumed(tmp_path, 8))
    assert (first, tally) == (5, [3, 3])
    torch.testing.assert_close(weights, alone(lambda: resumed(None, 8))[2], rtol=0, atol=1e-7)


def test_an_optimisers_state_keeps_its_dtypes_and_strides(tmp_path):
    def train(folder, steps):
        torch.manual_seed(0)
        model = nn.Conv2d(2, 2, 2).double().to(memory_format=torch.channels_last)
        optimizer = torch.optim.NAdam(model.parameters())
        with rankwise.Elastic(
            torch.randn(8, 2, 2, 2).double(), 4, [model, optimizer], checkpoints=folder
        ) as job:
            while job.step < steps:
                for batch in job.batches():
                    model(batch).square().mean().backward()
                optimizer.step()
        assert optimizer.state[model.weight]["exp_avg"].stride() == model.weight.stride()
        return model.state_dict(), optimizer.state_dict()["state"]

    alone(lambda: train(tmp_path, 2))
    same(alone(lambda: train(tmp_path, 4)), alone(lambda: train(None, 4)))


def test_added_parameter_groups_and_plain_values_are_resumed(tmp_path):
    def train(folder, steps):
        torch.manual_seed(0)
        model, notes = nn.Linear(6, 1).double(), {"steps": 0}
        model.table = nn.Parameter(torch.arange(2), requires_grad=False)
        optimizer = torch.optim.Adam([model.bias])
        with rankwise.Elastic(samples(), 4, [model, optimizer, notes], checkpoints=folder) as job:
            while job.step < steps:
                for inputs, _, _ in job.batches():
                    model(inputs).square().mean().backward()
                optimizer.step()
                notes["steps"] += 1
                if job.step == 1:
                    optimizer.add_param_group({"params": [model.weight], "lr": 0.1})
        return model.state_dict(), notes

    alone(lambda: train(tmp_path, 2))
    same(alone(lambda: train(tmp_path, 4)), alone(lambda: train(None, 4)))


def test_a_loop_that_ignores_a_jump_is_stopped_and_an_exit_saves_nothing(tmp_path):
    def miscount():
        program = Program(nn.BatchNorm1d(8))
        program.state.append(Tally())
        job = program.start(checkpoints=tmp_path, checkpoint_interval=1e6).job
        program.step(job.batches())
        with pytest.raises(rankwise.ArgumentError, match="has jumped to step 3"):
            program.step(job.batches())
        with pytest.raises(SystemExit), job:
            sys.exit()

    alone(lambda: resumed(tmp_path, 3))
    alone(miscount)
    assert max(os.listdir(tmp_path)) == "step-000000003.ckpt"


SCRIPT = """
import os, signal, sys, torch, rankwise
model = torch.nn.Linear(1, 1)
job = rankwise.Elastic(torch.ones(9, 1), 3, [model], checkpoints=sys.argv[1], num_workers=1)
print(job.step, torch.distributed.get_world_size())
while job.step < 9:
    for batch in job.batches():
        if job.step == 2:
            os.killpg(0, signal.SIGTERM)
        model(batch).mean().backward()
job.close()
print("the end")
"""


def test_sigterm_to_a_whole_process_group_saves_the_step_and_a_rerun_ends(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    runs = (
        subprocess.run(command, capture_output=True, text=True, start_new_session=True, check=False)
        for _ in range(2)
    )
    assert [(it.returncode, it.stdout, it.stderr) for it in runs] == [
        (143, "0 1\n", "rankwise: this rank has left the job at step 3, as it was asked to\n"),
        (0, "3 1\nthe end\n", "rankwise: resuming from the checkpoint of step 3\n"),
    ]
    assert max(os.listdir(tmp_path)) == "step-000000009.ckpt"


def test_mistakes_are_named():
    def body():
        model = nn.Linear(6, 1)
        for words, arguments, options in [
            ("needs a data set with a length", (iter([1]), 1, [model]), {}),
            ("makes its own DataLoader", (torch.utils.data.DataLoader([1]), 1, [model]), {}),
            ("takes no sampler", ([1], 1, [model]), {"sampler": [0]}),
            ("batch_size must be", ([1], -1, [model]), {}),
            ("the data set is empty", ([], 1, [model]), {}),
            ("objects with a state_dict", ([1], 1, [model.weight]), {}),
            ("must include the model", ([1], 1, []), {}),
        ]:
            with pytest.raises(rankwise.ArgumentError, match=words):
                rankwise.Elastic(*arguments, **options)
        rankwise.Elastic([1], 1, model).close()
        dist.destroy_process_group()
        dist.init_process_group("rankwise", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.raises(rankwise.ArgumentError, match="without DDP"):
            rankwise.Elastic([1], 1, [nn.parallel.DistributedDataParallel(model)])
        optimizer = torch.optim.SGD(model.parameters())
        job = rankwise.Elastic([1], 1, [model, optimizer])
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        with pytest.raises(rankwise.ArgumentError, match="that the model lacked"):
            next(job.batches())
        optimizer.param_groups.pop()
        next(job.batches())
        with pytest.raises(rankwise.ArgumentError, match="after the loop over batches"):
            optimizer.step()
        torch.optim.SGD(nn.Linear(1, 1).parameters()).step()
        with pytest.raises(rankwise.ArgumentError, match="left before its end"):
            next(job.batches())

    alone(body)


@pytest.mark.parametrize(
    ("listed", "lacking"),
    [(1, "the AdamW optimiser"), (2, "the learning-rate scheduler"), (3, None)],
)
def test_an_optimiser_or_a_scheduler_must_be_in_the_state(listed: int, lacking: str | None) -> None:
    def body(_rank: int, _folder: Path) -> str | None:
        model = nn.Linear(1, 1)
        optimizer = torch.optim.AdamW(model.parameters())
        state = [model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)][:listed]
        with rankwise.Elastic(torch.ones(2, 1), 2, state) as job:
            for batch in job.batches():
                model(batch).mean().backward()
            try:
                optimizer.step()
            except rankwise.ArgumentError as error:
                return str(error).partition(" to Elastic's")[0]
        return None

    assert fork(1, body) == [lacking and f"add {lacking}"]
