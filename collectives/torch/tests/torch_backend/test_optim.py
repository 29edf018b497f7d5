"""`rankwise.optim`, against `torch.optim` under DDP."""

import contextlib
import copy
import gc
import io
import os
import pickle
import signal
import weakref
from pathlib import Path

import pytest
import rankwise
import torch
import torch.distributed as dist
from harness import fork, join, ranks, run, same
from rankwise import optim
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack
from waiting import await_peer, signal_peers


class Network(nn.Module):
    """It has tied, frozen, unused and empty parameters, and one that only some calls use.

    Two weights are large enough to be deferred.
    """

    def __init__(self, seed, width=1400):
        super().__init__()
        torch.manual_seed(seed)
        self.convolution = nn.Conv2d(2, 3, 2)
        self.first, self.again = nn.Linear(12, 12), nn.Linear(12, 12)
        self.again.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.wide, self.rare, self.unused = (
            nn.Linear(12, width),
            nn.Linear(12, 1400),
            nn.Linear(1, 1),
        )
        self.gain, self.empty = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.zeros(0))

    def forward(self, inputs, takes_rare=False):
        x = self.convolution(inputs.to(self.gain.dtype)).flatten(1)
        x = self.again(self.first(x).tanh())
        x = x + self.rare(x).mean() if takes_rare else x
        return (self.wide(x) * self.gain).square().mean() + self.empty.sum()


class Trainer:
    """Ours, or with `is_ours=False` what it must equal. Ranks begin with different weights."""

    def __init__(self, is_ours, kind="AdamW", model=None, groups=None, **settings):
        self.model = self.wrapped = model or Network(dist.get_rank()).double()
        if not is_ours:
            self.wrapped = DistributedDataParallel(self.model, find_unused_parameters=True)
        parameters = groups(self.model) if groups else self.model.parameters()
        self.make = getattr(optim if is_ours else torch.optim, kind)
        self.optimizer = self.make(parameters, **{"lr": 0.01} | settings)
        self.no_sync = (self.optimizer if is_ours else self.wrapped).no_sync
        self.passes = 0

    def loss(self):
        self.passes += 1
        generator = torch.Generator().manual_seed(100 * self.passes + dist.get_rank())
        takes_rare = self.passes % 4 == 2 and dist.get_rank() == 1
        return self.wrapped(torch.randn(4, 2, 3, 3, generator=generator), takes_rare)

    def train(self, steps=4, before_step=lambda trainer: None, set_to_none=True):
        for _ in range(steps):
            self.optimizer.zero_grad(set_to_none)
            self.loss().backward()
            before_step(self)
            self.optimizer.step()
        return self

    def result(self):
        gradients = [it.grad for it in self.model.parameters()]
        return self.model.state_dict(), self.optimizer.state_dict()["state"], gradients


def close(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def as_under_ddp(script, tolerance=1e-9):
    """`script(is_ours)` returns a `Trainer`, or what to compare."""
    results = [script(is_ours) for is_ours in (True, False)]
    close(*(it.result() if isinstance(it, Trainer) else it for it in results), tolerance)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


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


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_gradients_are_those_of_ddp_whatever_is_done_with_them(transport, monkeypatch):
    monkeypatch.setenv("RANKWISE_TRANSPORT", transport)

    def accumulated(is_ours):
        trainer = Trainer(is_ours)
        for step in range(4):
            trainer.optimizer.zero_grad(set_to_none=step < 2)
            for is_local in True, False, False, True, False:
                with trainer.no_sync() if is_local else contextlib.nullcontext():
                    trainer.loss().backward()
            trainer.optimizer.step()
        return trainer

    def clipped(is_ours):
        norms = []

        def clip(trainer):
            if dist.get_rank() == 0:
                norms.append(trainer.model.wide.weight.grad.norm())
            norms.append(nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.01))
            trainer.model.gain.grad.data.mul_(3)
            trainer.model.wide.weight.grad = trainer.model.wide.weight.grad.t().contiguous().t()
            trainer.model.wide.bias.grad = None

        return Trainer(is_ours, "SGD").train(4, clip).result(), norms

    def kept(is_ours):
        history = []

        def keep(trainer):
            if trainer.passes % 3 != dist.get_rank():
                history.append(trainer.model.wide.weight.grad.numpy()[1:])
            if trainer.passes == 4:
                history.clear()

        return Trainer(is_ours).train(9, keep).result(), history

    def in_own_memory(is_ours):
        trainer, flat = Trainer(is_ours), torch.zeros(20_000, dtype=torch.float64)
        trainer.model.wide.weight.grad = flat[3:16_803].view(1400, 12)
        return trainer.train(set_to_none=False).result(), flat

    def hooked(is_ours):
        trainer = Trainer(is_ours, "SGD")
        trainer.model.wide.weight.register_post_accumulate_grad_hook(
            lambda it: it.grad.clamp_(min=0).sum() * 0 or None
        )
        return trainer.train(6)

    def aliased(is_ours):
        trainer, aliases = Trainer(is_ours, "SGD"), []
        trainer.model.wide.weight.register_hook(lambda it: aliases.append(it.detach()))
        return trainer.train(3, lambda _: aliases.pop().clamp_(min=0))

    def scaled(is_ours):
        trainer, scaler = Trainer(is_ours), torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(5):
            trainer.optimizer.zero_grad()
            overflow = torch.inf if (step, dist.get_rank()) == (1, 1) else 1
            scaler.scale(trainer.loss() * overflow).backward()
            scaler.step(trainer.optimizer)
            scaler.update()
        return trainer.result(), scaler.get_scale()

    def body(rank):
        for script in accumulated, clipped, kept, in_own_memory, hooked, aliased, scaled:
            as_under_ddp(script)

    run(2, body)


def is_in_shared_memory(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(it, 16) for it in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "memfd" in line


@ranks(3)
def test_means_are_deferred_until_read_and_have_the_same_bits(rank):
    def train(is_read):
        kinds = []

        def look(trainer):
            weight = trainer.model.wide.weight
            kinds.append(type(weight.grad) is not torch.Tensor)
            if rank == 1 and is_read(trainer.passes):
                assert weight.grad.norm() > 0
                # Autograd has put it there.
                assert kinds[-1] or is_in_shared_memory(weight.grad)

        trainer = Trainer(True, model=Network(0))
        del trainer.optimizer, trainer.no_sync
        trainer.optimizer = optim.AdamW(trainer.model)
        trainer.train(1).train(7, look)
        assert is_in_shared_memory(trainer.model.wide.weight)
        return kinds, trainer.result()

    (deferred, unread), (by_turns, read) = train(lambda _: False), train(lambda it: it < 6)
    assert deferred == [True] * 7
    assert by_turns == [True, False, True, False, False, True, True]
    same(read, unread)


@ranks(2)
def test_no_large_gradient_is_copied_and_other_models_keep_out_of_the_pool(rank):
    ours, other = (nn.Sequential(*(nn.Linear(128, 128) for _ in range(3))) for _ in range(2))
    optimizer, found = optim.SGD(ours), []
    for layer in *ours, *other:
        layer.weight.register_hook(lambda it: found.append(is_in_shared_memory(it)))
    for _ in range(3):
        optimizer.zero_grad()
        ours(torch.ones(2, 128)).sum().backward()
        assert all(type(it.weight.grad) is not torch.Tensor for it in ours)
        optimizer.step()
        other(torch.ones(2, 128)).sum().backward()
    assert found == ([True] * 3 + [False] * 3) * 3


@pytest.mark.parametrize("threads", [(1, 1), (1, 2)])
@ranks(2)
def test_ddp_may_share_the_pass_or_the_model(rank, threads):
    torch.set_num_threads(threads[rank])

    def script(is_ours, is_wrapped):
        trainer, other = Trainer(is_ours), Trainer(False)
        if is_ours and is_wrapped:
            trainer.wrapped = DistributedDataParallel(trainer.model, find_unused_parameters=True)
        for _ in range(4):
            for it in trainer, other:
                it.optimizer.zero_grad()
            (other.loss() + trainer.loss()).backward()
            for it in trainer, other:
                it.optimizer.step()
        return trainer.result(), other.result()

    for is_wrapped in False, True:
        as_under_ddp(lambda it, is_wrapped=is_wrapped: script(it, is_wrapped))


USES = [
    lambda it: it.data,
    lambda it: torch.from_numpy(it.numpy()),
    lambda it: torch.from_dlpack(it),
    lambda it: torch.cat([it]),
    lambda it: torch.tensor(it.tolist(), dtype=it.dtype),
    lambda it: pickle.loads(pickle.dumps(it)),
    lambda it: torch._foreach_mul([it], 2)[0],
    lambda it: torch.zeros(1400, 12, dtype=torch.float64).add_(other=it),
    lambda it: dist.all_reduce(it) or it,
    copy.deepcopy,
]


@ranks(2)
def test_a_deferred_mean_serves_any_use_at_any_time(rank):
    def script(is_ours):
        found = []
        for use in USES:
            trainer = Trainer(is_ours).train(2)
            kept = trainer.model.wide.weight.grad
            found.append(use(kept))
        trainer.train(3)
        kept = trainer.model.wide.weight.grad
        if rank == 1:
            await_peer(f"ahead-{is_ours}")
            found.append(kept.clone())
        # The other rank is as far ahead as it can get.
        trainer.model.register_forward_hook(
            lambda *_: None if rank else signal_peers(f"ahead-{is_ours}")
        )
        trainer.train(3)
        return found, kept

    as_under_ddp(script)


@ranks(2)
def test_what_takes_the_memory_of_a_deferred_mean_gets_an_error(rank):
    def as_data(gradient):
        other = torch.zeros(1 << 16)
        other.data = gradient
        return other

    for take in as_data, lambda it: torch.from_dlpack(to_dlpack(it)), nn.Parameter:
        weight, optimizer = simple()
        for _ in range(2):
            optimizer.zero_grad()
            backward(weight)
        assert type(weight.grad) is not torch.Tensor
        for read in torch.sum, torch.clone, torch.Tensor.numpy, torch.Tensor.tolist:
            with pytest.raises((RuntimeError, rankwise.Error), match=r"Take `.grad.detach\(\)`"):
                read(take(weight.grad))
        assert take(weight.grad.detach()).eq(1.5).all()
        optimizer.close()


@ranks(2)
def test_calls_keep_their_order_when_only_some_ranks_have_lazy_buckets(rank):
    """The pass reaches a paused optimiser, then DDP, and then an optimiser that averages."""
    (first, averaging), (last, paused) = simple(), simple()
    layer = nn.Linear(256, 256, bias=False)
    wrapped = DistributedDataParallel(layer, gradient_as_bucket_view=rank == 0)
    for _ in range(3):
        for it in averaging, paused, layer:
            it.zero_grad()
        with paused.no_sync():
            x = wrapped((first + rank).view(256, 256)) * (last + 1).view(256, 256)
            x.sum().backward()
        assert layer.weight.grad.eq(128).all()
        close(first.grad.view(256, 256)[0], layer.weight.detach().sum(0), 1e-5)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_unusual_passes(transport, monkeypatch):
    """Two optimisers, a weight in several nested passes, sparse and complex ones, and a failure."""
    monkeypatch.setenv("RANKWISE_TRANSPORT", transport)

    class Failing(torch.autograd.Function):
        forward = staticmethod(lambda _, it: it.clone())
        backward = staticmethod(lambda *_: 1 / 0)

    def train(module, rank, sizes):
        torch.manual_seed(0)
        table, layer = nn.Embedding(9, 4, sparse=True).double(), nn.Linear(4, 4).double()
        phase = nn.Parameter(torch.randn(4, dtype=torch.complex128))
        gaps = nn.Parameter(torch.randn(4, 2, dtype=torch.float64)[:, 0])
        optimizers = [
            module.SGD(table.parameters(), 0.1),
            module.Adam([*layer.parameters(), phase, gaps], 0.1, weight_decay=0.1),
        ]

        def loss(step, rank, fails=False):
            x = table(torch.tensor([step, rank])) if step != 5 or rank else table.weight.detach()
            x = Failing.apply(x) if fails else x * gaps
            x = checkpoint(layer, layer(x).tanh(), use_reentrant=True)
            return (x * phase).abs().mean()

        for step in range(7):
            if step == 3:
                with pytest.raises(ZeroDivisionError):
                    loss(step, rank, fails=True).backward()
            for optimizer in optimizers:
                optimizer.zero_grad()
            (sum(loss(step, it) for it in sizes) / len(sizes)).backward()
            for optimizer in optimizers:
                optimizer.step()
        return table.weight, layer.state_dict(), phase, gaps

    run(2, lambda rank: close(train(optim, rank, [rank]), train(torch.optim, rank, [0, 1])))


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


def simple(kind=optim.SGD, **settings):
    """A parameter whose gradient is large enough to be deferred, and its optimiser."""
    weight = nn.Parameter(torch.zeros(1 << 16))
    return weight, kind([weight], 1.0, **settings)


def backward(*weights):
    """On two ranks the mean is 1.5."""
    sum((it * (dist.get_rank() + 1)).sum() for it in weights).backward()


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
def test_an_unaveraged_gradient_that_was_changed_is_an_error(rank):
    _, optimizer = simple()
    optimizer.param_groups[0]["params"] = [weight := nn.Parameter(torch.zeros(4))]
    backward(weight)
    weight.grad.clamp_(max=1.2)
    with pytest.raises(rankwise.Error, match="differs from rank 0 in the gradient"):
        optimizer.step()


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
