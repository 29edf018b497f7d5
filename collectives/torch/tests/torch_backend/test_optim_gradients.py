"""The gradients that `rankwise.optim` averages, whatever a program does with them."""

import contextlib
import copy
import pickle

import pytest
import rankwise
import torch
import torch.distributed as dist
from harness import ranks, run, same
from rankwise import optim
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack
from trainers import (
    Network,
    Trainer,
    as_under_ddp,
    backward,
    close,
    is_in_shared_memory,
    simple,
)
from waiting import await_peer, signal_peers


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


@ranks(2)
def test_an_unaveraged_gradient_that_was_changed_is_an_error(rank):
    _, optimizer = simple()
    optimizer.param_groups[0]["params"] = [weight := nn.Parameter(torch.zeros(4))]
    backward(weight)
    weight.grad.clamp_(max=1.2)
    with pytest.raises(rankwise.Error, match="differs from rank 0 in the gradient"):
        optimizer.step()


@pytest.mark.parametrize("is_read", [False, True])
@ranks(2)
def test_means_keep_denormals_where_the_program_flushes_them(rank, is_read):
    weight, optimizer = simple()
    tiny = torch.full_like(weight, 2.0**-140)
    for step in range(1, 4):
        optimizer.zero_grad()
        weight.backward(tiny.clone())
        assert torch.set_flush_denormal(True)
        mean = weight.grad.view(torch.int32).clone() if is_read else None
        optimizer.step()
        torch.set_flush_denormal(False)
        assert mean is None or mean.equal(tiny.view(torch.int32))
        same(weight.detach(), -step * tiny)
