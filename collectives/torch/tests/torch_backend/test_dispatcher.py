"""What works only because calls pass through PyTorch's dispatcher."""

import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import fork, join, ranks, same
from torch import Tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from waiting import await_peer, signal_peers

C10D = torch._C._distributed_c10d


def doubled_sum(data: Tensor) -> Tensor:
    total = data * 2
    dist.all_reduce(total)
    return total + 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@ranks(2)
def test_a_compiled_ddp_model(rank: int, backend: str) -> None:
    layer = torch.nn.Linear(2, 1)
    model = torch.compile(DistributedDataParallel(layer), backend=backend)
    for _ in range(3):
        layer.zero_grad()
        model(torch.full((1, 2), rank + 1.0)).sum().backward()
        same(layer.weight.grad, torch.full((1, 2), 1.5))


@ranks(2)
def test_a_compiled_function_may_wait_for_a_work(rank: int) -> None:
    def step(data: Tensor) -> Tensor:
        dist.all_reduce(total := data * 2, async_op=True).wait()
        return total + 1

    same(torch.compile(step, backend="eager")(torch.ones(2)), torch.full((2,), 5.0))


@ranks(2)
def test_a_trace_does_not_lose_a_collective(rank: int) -> None:
    same(make_fx(doubled_sum)(torch.zeros(2))(torch.ones(2)), torch.full((2,), 5.0))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
@ranks(2)
def test_jit_trace_refuses_a_collective(rank: int) -> None:
    with pytest.raises(RuntimeError, match="(?i)trac"):
        torch.jit.trace(doubled_sum, torch.zeros(2))


@ranks(2)
def test_wait_tensor_waits(rank: int) -> None:
    if rank == 1:
        await_peer("started")
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(data := torch.ones(4), async_op=True)
        signal_peers("started")
        same(torch.ops._c10d_functional.wait_tensor(data), torch.full((4,), 2.0))
        dist.all_reduce(data, async_op=True).wait()
    assert C10D._get_work_registry_size() == 0


@ranks(2)
def test_a_collective_under_torch_func(rank: int) -> None:
    def loss(weights: Tensor) -> Tensor:
        dist.all_reduce(count := torch.tensor([1.0, 0.0, 3.0])[::2])
        return (weights * weights * count).sum()

    same(torch.func.grad(loss)(torch.ones(2)), torch.tensor([4.0, 12.0]))


@ranks(2)
def test_a_mode_sees_the_call_and_not_its_copies(rank: int) -> None:
    seen, column = [], torch.ones(2, 2)[:, 0]

    class Mode(CommDebugMode):
        def __torch_dispatch__(self, op: object, *rest: object, **named: object) -> object:
            seen.append(str(op))
            return super().__torch_dispatch__(op, *rest, **named)

    with Mode() as mode:
        dist.all_reduce(column)
    assert mode.get_total_counts() == 1 and seen == ["c10d.allreduce_.default"]
    same(column, torch.full((2,), 2.0))


@pytest.mark.skipif(
    torch.__version__ < (2, 14), reason="PyTorch has them only for its own backends"
)
def test_the_flight_recorder_and_the_check_for_nan() -> None:
    def body(rank: int, folder: Path) -> None:
        os.environ.update(TORCH_DIST_NAN_CHECK="1", TORCH_FR_BUFFER_SIZE="100")
        join(rank, 2, folder)
        dist.all_reduce(torch.ones(3))
        dist.broadcast(torch.ones(2), 0, dist.new_group(), async_op=True).wait()
        # From 2.16 each backend has a recorder of its own.
        which = {"backend": "rankwise"} if torch.__version__ >= (2, 16) else {}
        entries = pickle.loads(C10D._dump_fr_trace(**which))["entries"]
        found = [
            (it["process_group"][0], it["profiling_name"], it["input_sizes"]) for it in entries
        ]
        assert [
            (group, name.split(":")[1].replace("_", ""), sizes) for group, name, sizes in found
        ] == [
            ("0", "allreduce", [[3]]),
            ("1", "broadcast", [[2]]),
        ]
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(torch.tensor([float("nan")]))
        dist.destroy_process_group()

    fork(2, body)
