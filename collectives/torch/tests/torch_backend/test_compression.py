"""Compression under DDP, FSDP2 and `rankwise.optim`. With `tcp`, each rank counts as a host."""

import copy
import gc
import math
import pickle
import warnings
import weakref
from pathlib import Path

import pytest
import rankwise
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import ranks, run, same
from ledgers import Layer, Ledger, Model, gradients
from rankwise import optim
from rankwise._compression.residuals import Residual
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from trainers import die
from waiting import await_peer, signal_peers, until

SAMPLE = Path(__file__).with_name("samples") / "compressor-version-1.pt"


@pytest.fixture(autouse=True)
def apart(monkeypatch):
    monkeypatch.setenv("RANKWISE_TRANSPORT", "tcp")


def ddp(model=None, **options):
    model = model or Model().to(memory_format=torch.channels_last)
    model = DistributedDataParallel(model, bucket_cap_mb=0.001, **options)
    return model, rankwise.compress(model, "int4")


def fsdp(*shape, **options):
    names = ("replicas", "shards")[-len(shape) :]
    model, mesh = Model(), init_device_mesh("cpu", shape, mesh_dim_names=names)
    fully_shard(model.large, mesh=mesh, **options)
    columns = Shard(2) if shape[-1] == 2 else None
    fully_shard(model.image, mesh=mesh, shard_placement_fn=lambda _: columns, **options)
    return fully_shard(model, mesh=mesh, **options), rankwise.compress(model, "int4")


def optimised():
    model = Model().to(memory_format=torch.channels_last)
    model.optimizer = optim.SGD(model, lr=0.1, compress="int4")
    return model, model.optimizer.compressor


def refused(text):
    return pytest.raises(rankwise.ArgumentError, match=text)


@ranks(3)
def test_what_gradients_lack_is_in_the_residuals_however_they_are_bucketed(rank):
    options = [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}]
    for model, compressor in [*(ddp(**it) for it in options), optimised()]:
        ledger = Ledger().train(model, 4)
        with getattr(model, "optimizer", model).no_sync():
            ledger.loss(model).backward()
        ledger.loss(model).backward()
        ours = [it.grad for it in model.parameters()]
        dist.all_gather_object(every := [None] * 3, ours)
        same(every, [ours] * 3)
        ledger.credit(model)
        ledger.check(compressor)
        ledger.train(model, 1).check(compressor)


@ranks(4)
def test_sharded_gradients_lack_only_what_is_in_the_residuals(rank):
    for shape in (4,), (2, 2), (4, 1):
        model, compressor = fsdp(*shape)
        ledger = Ledger().train(model, 2)
        model.takes_rare = False
        ledger.train(model, 1).check(compressor)
        model.takes_rare, ledger.divisor = True, 8
        for it in model, model.large, model.image:
            it.set_gradient_divide_factor(8)
        model.set_requires_all_reduce(False)
        ledger.loss(model).backward()
        model.set_requires_all_reduce(True)
        ledger.train(model, 1).check(compressor)
    # Half precision is divided both before and after the sums, and rounded on the way.
    model, compressor = fsdp(2, 2, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float16))
    Ledger().train(model).check(compressor, tolerance=5e-3)


def test_a_checkpoint_loads_on_other_ranks_and_under_another_wrapper(tmp_path):
    def save(rank):
        model, compressor = fsdp(2, 2)
        ledger = Ledger().train(model)
        dcp.save({"compressor": compressor}, checkpoint_id=tmp_path)
        return ledger

    def load(rank):
        for model, compressor in fsdp(3), optimised(), ddp():
            dcp.load({"compressor": compressor}, checkpoint_id=tmp_path)
            state = (resumed := copy.deepcopy(ledger)).train(model).check(compressor)
        # A run that is resumed has the bits of the one that went on.
        other, others = ddp()
        Ledger().train(other, 2)
        torch.save(state, f"state-{rank}")
        others.load_state_dict(torch.load(f"state-{rank}"))
        same(copy.deepcopy(resumed).train(other).debt, copy.deepcopy(resumed).train(model).debt)
        Model().load_state_dict(model.module.state_dict())
        sharded, compressor = fsdp(3)
        compressor.load_state_dict(state)
        torch.save(resumed.train(sharded).check(compressor), tmp_path / f"shard-{rank}")
        dist.barrier()
        compressor.load_state_dict(torch.load(tmp_path / f"shard-{rank}"))
        with refused("only another rank's shard"):
            compressor.load_state_dict(torch.load(tmp_path / f"shard-{(rank + 1) % 3}"))

    ledger = run(4, save)[0]
    run(3, load)


def test_a_stored_state_opens_and_a_wrong_one_changes_nothing():
    def body(rank):
        optimizer = optim.SGD(Layer(2, 2), lr=1, compress="int8")
        optimizer.compressor.load_state_dict(torch.load(SAMPLE))
        for text, change in {
            "version 2, not 1": {"version": 2},
            "residual of bias, which the model lacks": {"residuals": {"bias": torch.ones(1)}},
            r"shape \[2, 2\], but its residual has \[4\]": {"residuals": {"weight": torch.ones(4)}},
            "not finite": {"residuals": {"weight": torch.full((2, 2), math.inf)}},
        }.items():
            with refused(text):
                optimizer.compressor.load_state_dict(torch.load(SAMPLE) | change)
        owed = optimizer.compressor.state_dict()["residuals"]
        same(owed, {"weight": torch.tensor([[0.5, -0.25], [0, 2]])})
        copied = pickle.loads(pickle.dumps(optimizer))
        assert copied.compressor.compression == "int8"
        assert [*copied.compressor.state_dict()["residuals"]] == ["weight"]

    run(2, body)


@ranks(2)
def test_residuals_follow_the_loss_scale_and_a_skipped_step_leaves_none(rank):
    def step(spike=None):
        loss = ledger.loss(model)
        scaler.scale(loss if spike is None else spike(loss)).backward()
        scaler.step(optimizer)
        scaler.update()
        ledger.credit(model)

    def overflow(loss):
        return 1e6 * loss

    for model, compressor in ddp(), optimised():
        scaler, ledger = torch.amp.GradScaler("cpu", growth_interval=1), Ledger()
        inner = getattr(model, "module", model)
        optimizer = getattr(model, "optimizer", None) or torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            step()
        ledger.check(compressor)
        step()
        assert scaler.get_scale() == 2**20
        ledger.check(compressor)
        # One rank's infinity reaches all, while the finite gradients beside it are huge.
        with inner.small.weight.register_hook(lambda it: it * math.inf if rank else it):
            step(overflow)
        assert scaler.get_scale() == 2**19
        ledger = Ledger()
        step()
        ledger.check(compressor)
        # Nor does a scaled residual reach gradients that are not scaled.
        step()
        Ledger().train(model).check(compressor)


@ranks(2)
def test_a_spike_that_was_skipped_or_clipped_does_not_come_back(rank):
    for model, compressor in ddp(), optimised(), fsdp(2), fsdp(2, 1):
        # The last has huge gradients beside infinite ones.
        for factor, is_saved in (1e4, False), (1e4, True), (1.5e38, False):
            (Ledger().loss(model) * (factor if rank else 1)).backward()
            model.zero_grad()
            if is_saved:
                compressor.load_state_dict(compressor.state_dict())
            # What is left is at most the size of an ordinary gradient.
            ledger = Ledger().train(model, 1)
            assert max(it.abs().max() for it in ledger.debt.values()) < 10


@ranks(2)
def test_residuals_that_the_host_has_no_room_for_are_refused(rank):
    with torch.device("meta"):
        model = Layer(2**20, 2**20)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    with refused("would take 8192.0 GiB of this host's .* feedback=False"):
        rankwise.compress(model, "int8")
    rankwise.compress(model, "int8", feedback=False)


@ranks(3, dying=[2])
def test_the_survivors_keep_their_residuals(rank):
    (model, compressor), (other, others) = ddp(), optimised()
    ledgers = Ledger().train(model), Ledger().train(other)
    # This spreads the debt evenly, so a third of it dies.
    ledgers[0].check(compressor), ledgers[1].check(others)
    spare, _ = ddp()
    signal_peers(f"checked-{rank}")
    if rank == 2:
        await_peer("checked-0"), await_peer("checked-1")
        die()
    with pytest.raises(dist.DistBackendError, match="rank 2 died") as raised:
        Ledger().train(spare)
    dist.shrink_group(raised.value.ranks)
    old, (model, again) = weakref.ref(model), ddp(model.module)
    gc.collect()
    assert again is compressor and old() is None
    for ledger, (it, compressor) in zip(ledgers, [(model, again), (other, others)], strict=True):
        ledger.debt = {name: debt * 2 / 3 for name, debt in ledger.debt.items()}
        ledger.train(it).check(compressor)


@ranks(2)
def test_a_sum_runs_while_the_backward_pass_goes_on(rank):
    model, _ = ddp()
    Ledger().train(model, 2)
    group = rankwise._groups.find_group(None, "the test")

    def sums():
        return sum("int4" in it for it in group.history()[-1:])

    def wait_for_a_sum(_):
        # Rank 1 sends nothing until rank 0 is here, so a hook that waited would never return.
        signal_peers("here")
        until(sums)

    dist.barrier()
    loss = model(gradients(0, rank))
    model.module.large.weight.register_hook(wait_for_a_sum)
    if rank == 1:
        await_peer("here")
    loss.backward()


@ranks(2)
def test_uneven_inputs_other_dtypes_and_no_feedback(rank):
    model, _ = ddp(static_graph=True)
    Ledger().train(model).check(rankwise.compress(model, "int8"))
    model, _ = ddp()
    with model.join():
        for step in range(2 + rank):
            model(gradients(step, rank)).backward()
    copy.deepcopy(model), pickle.dumps(model)

    model, compressor = ddp(Model().bfloat16())
    Ledger().train(model, 5).check(compressor, tolerance=0.04)
    model, _ = ddp(Model().double())
    assert Ledger().train(model).debt["large.weight"].abs().max() < 1e-6
    sparse = DistributedDataParallel(torch.nn.Embedding(2, 1, sparse=True))
    rankwise.compress(sparse, "int8")
    sparse(torch.tensor([rank])).sum().backward()
    same(sparse.module.weight.grad.to_dense(), torch.full((2, 1), 0.5))

    model, compressor = ddp()
    assert rankwise.compress(model, "INT8", feedback=False).state_dict()["residuals"] == {}
    assert 1e-3 < Ledger().train(model, 1).debt["large.weight"].abs().max() < 0.05


@ranks(2)
def test_feedback_outlives_a_gradient_that_comes_twice_in_each_pass(rank):
    layer, gradient = Layer(1000), torch.randn(1000, generator=torch.manual_seed(0))
    optimizer = optim.SGD(layer, lr=1, compress="int4")
    for step in range(25):
        if step == 5:
            before = optimizer.compressor.state_dict()["residuals"]["weight"] - layer.weight.data
        optimizer.zero_grad()
        inputs = gradient.clone().requires_grad_()
        sum(checkpoint(layer, inputs, use_reentrant=True) for _ in "ab").add(
            layer(inputs)
        ).backward()
        optimizer.step()
    after = optimizer.compressor.state_dict()["residuals"]["weight"] - layer.weight.data
    torch.testing.assert_close(after - before, 60 * gradient, rtol=0, atol=1e-3)


def test_one_host_sums_exactly(monkeypatch):
    def body(rank):
        warnings.filterwarnings("error", "Work::result")
        for model, compressor in ddp(), fsdp(2), fsdp(2, 1), optimised():
            assert Ledger().train(model).debt["large.weight"].abs().max() < 1e-6
            compressor.state_dict()
            assert not any(type(it) is Residual for it in gc.get_objects())

    monkeypatch.delenv("RANKWISE_TRANSPORT")
    run(2, body)


@ranks(2)
def test_misuse_is_named(rank):
    with refused("this Model is under neither DDP nor fully_shard"):
        rankwise.compress(Model(), "int8")
    with refused("must be 'bf16', 'int8' or 'int4', not 'fp8'"):
        rankwise.compress(DistributedDataParallel(Model()), "fp8")
    with refused('compression needs the backend "rankwise", not "gloo"'):
        ddp(process_group=dist.new_group(backend="gloo"))
    (hooked := DistributedDataParallel(Model())).register_comm_hook(
        None, default_hooks.fp16_compress_hook
    )
    with refused("one communication hook, and has fp16_compress_hook"):
        rankwise.compress(hooked, "int8")
    with pytest.raises(rankwise.Error, match="compress: rank 0 has None, and rank 1 has int8"):
        optim.SGD(Model(), lr=1, compress="int8" if rank else None)
    model, _ = ddp()
    with refused("needs divide_by_initial_world_size=True"):
        model.join(divide_by_initial_world_size=False)
        Ledger().train(model)


@ranks(1)
def test_an_elastic_job_refuses_an_optimiser_that_would_not_compress(rank):
    model, _ = optimised()
    job = rankwise.Elastic(range(4), batch_size=2, state=[model, model.optimizer])
    with job, refused("give `compress=` to rankwise.Elastic"):
        model.optimizer.step()


@pytest.mark.parametrize("make", [ddp, lambda: fsdp(2), lambda: fsdp(2, 1)])
@ranks(2)
def test_ranks_with_different_forms_are_a_mismatch(rank, make):
    model, _ = make()
    if rank == 1:
        rankwise.compress(model, "int8")
    with pytest.raises(dist.DistBackendError, match=r"(?s)int[48].*int[48]") as raised:
        Ledger().train(model)
    assert raised.value.cause == "mismatch"
