"""Each way of training in parallel gives what it gives on Gloo."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import TIMEOUT, fork, run
from rankwise import _backend
from torch import Tensor, nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint as recompute

STEPS = 4


def network() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 7))


def batch(seed: int, step: int) -> Tensor:
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(100 * step + seed))


def weights(model: nn.Module) -> list[Tensor]:
    values = model.state_dict().values()
    return [it.full_tensor() if isinstance(it, DTensor) else it.clone() for it in values]


def train(
    model: nn.Module, seed: int, optimizer: torch.optim.Optimizer | None = None, steps: int = STEPS
) -> list[Tensor]:
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(seed, step)).square().mean().backward()
        optimizer.step()
    return weights(model)


def as_on_gloo(size: int, body: Callable[[int], object], tolerance: float = 1e-5) -> None:
    ours, theirs = run(size, body), run(size, body, "gloo")
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


class Branches(nn.Module):
    def __init__(self, used: int, reentrant: bool = False) -> None:
        super().__init__()
        self.first, self.norm = network(), nn.BatchNorm1d(7)
        self.heads = nn.ModuleList(nn.Linear(7, 2) for _ in range(3))
        self.used, self.reentrant = used, reentrant

    def forward(self, data: Tensor) -> Tensor:
        hidden, head = self.norm(self.first(data)), self.heads[self.used]
        return recompute(head, hidden, use_reentrant=True) if self.reentrant else head(hidden)


@pytest.mark.parametrize(
    "options",
    [{}, {"bucket_cap_mb": 1e-5}, {"gradient_as_bucket_view": True}, {"static_graph": True}],
    ids=str,
)
def test_ddp(options: dict[str, object]) -> None:
    as_on_gloo(3, lambda rank: train(DistributedDataParallel(network(), **options), rank))


def test_ddp_may_take_the_backend_for_gloos_own_class() -> None:
    def body(rank: int, folder: Path) -> int:
        # As vLLM and RANKWISE_REPLACE_GLOO make a group.
        store, kind = dist.HashStore(), dist.ProcessGroup.BackendType.GLOO
        backend = _backend.join(store, 0, [0], TIMEOUT, "0", None, "gloo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        group = dist.ProcessGroup(store, 0, 1)
        group._set_default_backend(kind)
        group._register_backend(torch.device("cpu"), kind, backend)
        model = DistributedDataParallel(network(), process_group=group)
        return model._get_ddp_logging_data()["gloo_num_threads"]

    assert fork(1, body) == [0]


def test_ddp_with_buffers_and_unused_parameters() -> None:
    def body(rank: int) -> object:
        recomputing = DistributedDataParallel(Branches(0, reentrant=True), static_graph=True)
        branching = DistributedDataParallel(Branches(rank), find_unused_parameters=True)
        return train(recomputing, rank), train(branching, rank)

    as_on_gloo(2, body)


@pytest.mark.parametrize("hook", ["allreduce", "fp16", "bf16", "power_sgd", "built_in"])
def test_ddp_hooks(hook: str) -> None:
    def body(rank: int) -> object:
        model = DistributedDataParallel(network())
        if hook == "built_in":
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
        elif hook == "power_sgd":
            state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        else:
            # Through a lambda, as DDP keeps a hook that is named for bf16 to NCCL.
            name = "allreduce_hook" if hook == "allreduce" else f"{hook}_compress_hook"
            model.register_comm_hook(
                None, lambda state, bucket: getattr(default_hooks, name)(state, bucket)
            )
        return train(model, rank)

    as_on_gloo(2, body)


def test_ddp_with_accumulation_and_uneven_inputs() -> None:
    def body(rank: int) -> object:
        model = DistributedDataParallel(network())
        for step in range(3):
            with model.no_sync() if step < 2 else contextlib.nullcontext():
                model(batch(rank, step)).sum().backward()
        gradients = [it.grad.clone() for it in model.parameters()]
        with model.join():
            train(model, rank, steps=2 + rank)
        return gradients, weights(model)

    as_on_gloo(3, body)


def test_ddp_with_sparse_gradients() -> None:
    def body(rank: int) -> object:
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Embedding(9, 3, sparse=True))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(STEPS):
            optimizer.zero_grad()
            model(torch.tensor([rank, step, step])).square().sum().backward()
            optimizer.step()
        return weights(model)

    as_on_gloo(3, body)


@pytest.mark.parametrize("as_views", [False, True])
def test_zero(as_views: bool) -> None:
    def body(rank: int) -> object:
        model = DistributedDataParallel(network())
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.Adam, parameters_as_bucket_view=as_views, lr=0.01
        )
        trained = train(model, rank, optimizer)
        optimizer.consolidate_state_dict()
        return trained, optimizer.state_dict()["state"] if rank == 0 else {}

    as_on_gloo(3, body)


def sharded(shape: tuple[int, ...], **options: object) -> nn.Module:
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
def test_fsdp2(shape: tuple[int, ...]) -> None:
    def body(rank: int) -> object:
        model = sharded(shape)
        return train(model, rank), nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor()

    as_on_gloo(math.prod(shape), body)


def test_fsdp2_in_mixed_precision() -> None:
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    as_on_gloo(2, lambda rank: train(sharded((2,), mp_policy=policy), rank), tolerance=1e-2)


def test_tensor_parallelism() -> None:
    def body(rank: int) -> object:
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return train(parallelize_module(network(), init_device_mesh("cpu", (2,)), plan), seed=0)

    as_on_gloo(2, body)


@pytest.mark.parametrize("in_background", [False, True])
def test_checkpoints(in_background: bool) -> None:
    def body(rank: int) -> object:
        model, restored = sharded((2,)), sharded((2,))
        trained = train(model, rank)
        if in_background:
            checkpoint.async_save(model.state_dict(), checkpoint_id="saved").result()
        else:
            checkpoint.save(model.state_dict(), checkpoint_id="saved")
        checkpoint.load(restored.state_dict(), checkpoint_id="saved")
        torch.testing.assert_close(weights(restored), trained, rtol=0, atol=0)
        return trained

    as_on_gloo(2, body)


def test_a_pipeline() -> None:
    def body(rank: int) -> object:
        part = network()[:2] if rank == 0 else network()[2:]
        stage = PipelineStage(part, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=nn.functional.mse_loss)
        schedule.step(batch(0, 0)) if rank == 0 else schedule.step(target=torch.ones(4, 7))
        return [it.grad for it in part.parameters()]

    as_on_gloo(2, body)
