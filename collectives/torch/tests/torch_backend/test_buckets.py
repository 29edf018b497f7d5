"""DDP's gradients are summed where they lie, and nobody can tell.

Bits must equal those of DDP with plain buckets: on Gloo for two ranks, and else on rankwise, since
the two add in different orders.
"""

import contextlib
import copy
import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import fork, join, ranks, run, same
from rankwise import _buckets
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

WIDTH = 400
MIB = 1 << 20
Wrap = Callable[..., DistributedDataParallel]


class Network(nn.Module):
    """Its weights are long enough to stay out of the buckets, and two fill one."""

    def __init__(self, skipped: int | None = None, reentrant: bool = False) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.skipped, self.reentrant = skipped, reentrant

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            if index != self.skipped:
                is_recomputed = self.reentrant and index % 2 == 1
                x = (checkpoint(layer, x, use_reentrant=True) if is_recomputed else layer(x)).tanh()
        return x


def lazy(module: nn.Module, **options: object) -> DistributedDataParallel:
    return DistributedDataParallel(module, **{"bucket_cap_mb": 1.1} | options)


def plain(module: nn.Module, **options: object) -> DistributedDataParallel:
    with mock.patch.object(_buckets, "_suits", return_value=False):
        return lazy(module, **options)


def backward(model: nn.Module, step: int, on_input: Callable[[], object] | None = None) -> None:
    """`on_input` runs late in the pass, when the input has its gradient."""
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    x = torch.randn(3, WIDTH, generator=generator).to(next(model.parameters()).dtype)
    if on_input:
        x.requires_grad_().register_hook(lambda _: (on_input(), None)[1])
    model(x).abs().sum().backward()


def gradients(model: nn.Module) -> list[Tensor | None]:
    return [None if it.grad is None else it.grad.clone() for it in model.parameters()]


def train(model: nn.Module, steps: int = 3, keep: bool = False, **options: object) -> list[object]:
    found = []
    for step in range(steps):
        model.zero_grad(set_to_none=not keep)
        backward(model, step, **options)
        found.append(gradients(model))
    return found


def is_watched(tensor: Tensor) -> bool:
    return "DeferredInit" in repr(torch._C._dispatch_keys(tensor))


def as_if_plain(body: Callable[[int, Wrap], object], size: int = 3) -> None:
    """Also when only some ranks have lazy buckets."""

    expected = run(size, lambda rank: body(rank, plain), "gloo" if size == 2 else "rankwise")

    def compare(rank: int) -> None:
        same(body(rank, lazy), expected[rank])
        same(body(rank, lazy if rank % 2 else plain), expected[rank])

    run(size, compare)


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}], ids=str)
@ranks(2)
def test_buckets_take_no_memory_and_leave_none_behind(rank: int, options: dict[str, bool]) -> None:
    # Blocks of over 32 MiB are always mapped afresh, so only what is written counts.
    module = nn.Linear(WIDTH, 40 * MIB // 4 // WIDTH, bias=False)
    train(lazy(Network()))
    before = resident()
    for wrap, copies in (lazy, 1), (plain, 2), (lazy, 1):
        model = wrap(module, **options)
        for step in range(3):
            model.zero_grad()
            backward(model, step)
        assert round((resident() - before) / (40 * MIB)) == copies
        del model
        module.zero_grad()
        gc.collect()
        assert resident() - before < 20 * MIB


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_dtypes(dtype: torch.dtype) -> None:
    as_if_plain(lambda rank, wrap: train(wrap(Network().to(dtype)), steps=2))


def test_one_rank() -> None:
    as_if_plain(lambda rank, wrap: train(wrap(Network())), size=1)


def test_options() -> None:
    def body(rank: int, wrap: Wrap) -> object:
        sparing = {"find_unused_parameters": True}
        return [
            train(wrap(Network()), keep=True),
            train(wrap(Network(), bucket_cap_mb=25)),
            train(wrap(Network(), gradient_as_bucket_view=rank == 0)),
            train(wrap(Network(skipped=2, reentrant=True), static_graph=True)),
            train(wrap(Network(reentrant=True))),
            train(wrap(Network(skipped=rank), **sparing)),
            train(wrap(Network(skipped=rank), **sparing), keep=True),
        ]

    as_if_plain(body, size=2)


def test_a_gradient_that_no_rank_has_added_to_stays_as_it_is() -> None:
    def body(rank: int, wrap: Wrap) -> object:
        model = wrap(Network(skipped=1), find_unused_parameters=True)
        weight = model.module.layers[1].weight
        weight.grad = torch.full_like(weight, rank)
        backward(model, 0)
        assert weight.grad.eq(rank).all()
        return gradients(model)

    as_if_plain(body, size=2)


def test_accumulation_and_uneven_inputs() -> None:
    def body(rank: int, wrap: Wrap) -> object:
        model = wrap(Network())
        for step in range(4):
            with contextlib.nullcontext() if step % 2 else model.no_sync():
                backward(model, step)
        accumulated = gradients(model)
        with model.join(divide_by_initial_world_size=False):
            return accumulated, train(model, steps=1 + rank)

    as_if_plain(body)


def test_other_layouts_and_complex_weights() -> None:
    class Mixed(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            torch.manual_seed(0)
            self.transposed = nn.Parameter(torch.randn(WIDTH, WIDTH).t())
            self.gapped = nn.Parameter(torch.randn(WIDTH, 2 * WIDTH)[:, ::2])
            self.complex = nn.Parameter(torch.randn(WIDTH, WIDTH, dtype=torch.complex64))
            # Autograd gives these two gradients on the same memory.
            self.twins = nn.ParameterList(torch.randn(WIDTH * WIDTH) for _ in range(2))

        def forward(self, x: Tensor) -> Tensor:
            twins = sum(it.view(WIDTH, WIDTH) for it in self.twins)
            return (x @ self.transposed @ self.gapped @ twins + 0j) @ self.complex

    as_if_plain(lambda rank, wrap: train(wrap(Mixed())))


def test_what_a_hook_does_to_a_gradient_that_ddp_has_read() -> None:
    def body(rank: int, wrap: Wrap) -> object:
        model, seen = wrap(Network()), []
        weight = model.module.layers[3].weight

        def replace() -> None:
            seen.append(weight.grad)
            weight.grad = torch.ones_like(weight)

        actions = [
            lambda: seen.append(weight.grad.clone()),
            lambda: weight.grad.zero_(),
            lambda: weight.grad.data.add_(1),
            lambda: weight.grad.numpy().fill(2),
            lambda: torch._foreach_zero_([weight.grad]),
            lambda: setattr(weight, "grad", None),
            lambda: setattr(weight.grad, "data", torch.ones_like(weight)),
            replace,
        ]
        train(model, steps=1, on_input=lambda: seen.append(is_watched(weight.grad)))
        assert seen.pop() == (wrap is lazy)
        found = [train(model, steps=1, on_input=action) for action in actions]
        assert not any(is_watched(it.grad) for it in model.parameters())
        return found, seen

    as_if_plain(body, size=2)


def test_views_and_addresses_of_gradients_stay_good() -> None:
    def body(rank: int, wrap: Wrap) -> object:
        model = wrap(Network())
        backward(model, 0)
        earlier = [it.grad for it in model.parameters()]
        model.zero_grad()
        backward(model, 1)
        kept = [it.grad for it in model.parameters()]
        addresses = [it.data_ptr() for it in kept]
        array, capsule = kept[8].numpy(), torch.from_dlpack(kept[6])
        found = train(model, keep=True, on_input=lambda: array.fill(1))
        assert [it.grad.data_ptr() for it in model.parameters()] == addresses
        same([torch.from_numpy(array), capsule], [kept[8], kept[6]])
        return earlier, found

    as_if_plain(body, size=2)


def test_a_write_through_an_earlier_alias_is_discarded_as_ever() -> None:
    def body(rank: int, wrap: Wrap) -> object:
        model, aliases = wrap(Network()), []
        weight = model.module.layers[3].weight

        def write() -> None:
            aliases.pop().fill_(rank)

        backward(model, 0)
        aliases.append(weight.grad.data)
        backward(model, 1, on_input=write)
        found = [gradients(model)]
        for register, hook in [
            (weight.register_hook, lambda it: aliases.append(it.detach())),
            (weight.register_hook, lambda it: aliases.append(it._base)),
            (weight.register_post_accumulate_grad_hook, lambda it: aliases.append(it.grad[0])),
        ]:
            with register(hook):
                found.append(train(model, steps=1, on_input=write))
        return found

    as_if_plain(body, size=2)


@ranks(1)
def test_a_gradient_that_waits_for_its_sum_cannot_be_freed(rank: int) -> None:
    model = lazy(Network())
    weight = model.module.layers[3].weight
    backward(model, 0)
    assert weight.grad.untyped_storage().resizable()
    model.zero_grad()
    with pytest.raises(RuntimeError, match="not resizable"):
        backward(model, 1, on_input=lambda: weight.grad.untyped_storage().resize_(0))


@ranks(2)
def test_another_thread_may_use_another_group_meanwhile(rank: int) -> None:
    group, is_over = dist.new_group(), threading.Event()

    def talk() -> None:
        votes = torch.zeros(1)
        while votes < 2:
            dist.all_reduce(votes.fill_(is_over.is_set()), group=group)

    expected = train(plain(Network()), steps=10)
    (thread := threading.Thread(target=talk)).start()
    found = train(lazy(Network()), steps=10)
    is_over.set()
    thread.join()
    same(found, expected)


@ranks(2)
def test_another_thread_may_use_the_same_group_once_the_last_bucket_is_full(rank: int) -> None:
    """Rank 0's thread calls while its first sum waits for rank 1, or else a little before that."""
    store = dist.group.WORLD.get_group_store()
    # The first layer puts the input's gradient behind all of DDP's.
    reference, model = (nn.Sequential(nn.Tanh(), wrap(Network())) for wrap in (plain, lazy))
    expected = train(reference, steps=4)
    for step in range(4):
        total = torch.ones(1)

        def talk(step: int = step, total: Tensor = total) -> None:
            time.sleep(0.05)
            store.set(f"calling-{step}", "")
            dist.all_reduce(total)

        def wait_and_talk(step: int = step, total: Tensor = total) -> None:
            store.wait([f"calling-{step}"])
            time.sleep(0.02)
            dist.all_reduce(total)

        thread = threading.Thread(target=talk)
        model.zero_grad()
        backward(model, step, on_input=wait_and_talk if rank else thread.start)
        if rank == 0:
            thread.join()
        same([gradients(model), total.item()], [expected[step], 2.0])


@ranks(2)
def test_compiled_models_give_gloos_bits(rank: int) -> None:
    expected = train(lazy(Network(), process_group=dist.new_group(backend="gloo")))
    same(train(torch.compile(lazy(Network()), backend="aot_eager")), expected)


def test_other_collectives_and_models_in_the_same_pass() -> None:
    def body(rank: int, wrap: Wrap) -> object:
        count = torch.ones(1)
        first, second, inner = wrap(Network()), wrap(Network()), wrap(Network())
        return [
            train(first, on_input=lambda: dist.all_reduce(count)),
            train(nn.Sequential(first, second)),
            train(wrap(inner)),
            count,
        ]

    as_if_plain(body, size=2)


def test_hooks_on_some_ranks_or_from_some_step_on() -> None:
    def hook(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        assert not is_watched(bucket.buffer())
        return default_hooks.allreduce_hook(state, bucket)

    def body(rank: int, wrap: Wrap) -> object:
        model, other = wrap(Network()), wrap(Network())
        before = train(model)
        if rank == 1:
            model.register_comm_hook(None, hook)
            other._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
        return before, train(model), train(other)

    as_if_plain(body, size=2)


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(1)


def test_observers_copies_and_other_groups() -> None:
    class Sums(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.c10d.allreduce_.default:
                self.seen.append(torch.tensor(args[0][0].numpy()))
            return op(*args, **kwargs or {})

    def body(rank: int, wrap: Wrap) -> object:
        model, mode = wrap(Network()), Sums()
        found, mode.seen = [train(model), train(copy.deepcopy(model))], []
        with mode:
            found += [train(model, steps=1), mode.seen]
        with torch.profiler.profile() as profile:
            found.append(train(model, steps=1))
        assert any(it.name == f"{dist.get_backend()}:all_reduce" for it in profile.events())
        with threads(1 + rank):
            train(model, steps=1)
        model._update_process_group(dist.new_group(backend="gloo"))
        return found, train(model)

    as_if_plain(body, size=2)


@ranks(2)
def test_a_rank_whose_pass_raises_after_its_last_bucket_keeps_nobody_waiting(rank: int) -> None:
    class Failing(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            raise ArithmeticError

    model, x = lazy(Network()), torch.ones(1, WIDTH, requires_grad=True)
    store = dist.group.WORLD.get_group_store()
    if rank == 0:
        with pytest.raises(ArithmeticError):
            model(Failing.apply(x)).sum().backward()
        store.wait(["done"])
    else:
        model(x).sum().backward()
        store.set("done", "")


@ranks(3, dying=[1])
def test_a_death_is_named_and_the_survivors_go_on(rank: int) -> None:
    model = lazy(Network())
    train(model, steps=2)
    with pytest.raises(dist.DistBackendError) as caught:
        backward(model, 0, on_input=lambda: rank == 1 and os._exit(1))
    assert (caught.value.rank, caught.value.cause) == (1, "died")
    dist.shrink_group([1])
    module = model.module
    del model, caught
    gc.collect()
    same(train(lazy(module)), train(plain(Network())))


@ranks(2)
def test_a_forked_child_has_gradients_of_its_own(rank: int) -> None:
    model = lazy(Network())
    expected = train(model)[-1]
    if not (child := os.fork()):
        model.zero_grad(set_to_none=False)
        del model
        gc.collect()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    same(gradients(model), expected)


def test_loader_workers_that_are_forked_in_the_middle_of_a_pass() -> None:
    def body(rank: int, wrap: Wrap) -> object:
        model, sums = wrap(Network()), []
        loader = DataLoader(torch.arange(4), num_workers=1, multiprocessing_context="fork")
        return train(model, steps=2, on_input=lambda: sums.append(sum(loader))), sums

    as_if_plain(body, size=2)


def test_buckets_that_cross_links_are_left_alone() -> None:
    def body(rank: int, folder: Path) -> list[bool]:
        os.environ["RANKWISE_TRANSPORT"] = "tcp"
        join(rank, 2, folder)
        model, seen = lazy(Network()), []
        train(model, on_input=lambda: seen.append(is_watched(model.module.layers[3].weight.grad)))
        dist.destroy_process_group()
        return seen

    assert fork(2, body) == [[False] * 3] * 2
