"""`RANKWISE_WATCH` beside what real scripts do: hooks, scalers, missing values, collectives."""

import copy
import dataclasses
import gc
from collections import UserDict
from collections.abc import Mapping

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import run, same
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from watching import (
    HAS_LINES,
    HAS_SCRIPT,
    NAN,
    all_find,
    alone,
    dumped,
    finds,
    needs_lines,
    watch,
    weights,
)


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def holed(*shape):
    tensor = torch.ones(shape)
    tensor[0, 0] = NAN
    return tensor


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Head(nn.Linear):
    """It hands `function` its prediction and the batch."""

    def __init__(self, function):
        super().__init__(8, 1)
        self.function = function

    def forward(self, batch):
        return self.function(super().forward(batch["x"]), batch)


def test_a_scaler_goes_with_penalties_offloading_and_torchscript():
    def train(model, has_penalty):
        optimizer, scaler, kept = sgd(model), torch.amp.GradScaler("cpu", 2.0**18), {}

        def pack(tensor):
            kept[key := object()] = tensor.detach()
            return key

        for _ in range(8):
            optimizer.zero_grad()
            hooks = torch.autograd.graph.saved_tensors_hooks(
                pack, kept.get if has_penalty else kept.pop
            )
            with hooks:
                loss = (model(torch.ones(4, 8)).half().float() - 3).square().mean()
            if has_penalty:
                slopes = torch.autograd.grad(
                    scaler.scale(loss), model.parameters(), create_graph=True
                )
                loss = loss + nn.Tanh()(slopes[0] / scaler.get_scale()).square().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert 2**10 < scaler.get_scale() < 2**18

    def body():
        torch.manual_seed(0)
        train(mlp(), has_penalty=True)
        train(mlp(), has_penalty=False)
        if HAS_SCRIPT:
            train(scripted := torch.jit.script(mlp()), has_penalty=False)
            with finds("was fed a NaN"):
                scripted(holed(2, 8))

    alone(body)


def test_missing_values_and_metrics_stop_nothing_until_a_prediction_is_nan():
    def body():
        batch = {"x": torch.ones(2, 8), "y": holed(2, 1)}
        imputing = nn.Sequential(Apply(lambda x: x / 2), Apply(torch.nan_to_num), mlp())
        passing = Head(lambda p, batch: {**batch, "p": p})
        imputing(holed(2, 8)).sum().backward()
        passing(batch)["p"].sum().backward()
        Head(lambda p, _: (p.sum(), p.detach()[:0].mean()))(batch)[0].backward()
        with torch.no_grad():
            imputing(holed(2, 8))
            errors = nn.MSELoss(reduction="none")(passing(batch)["p"], batch["y"])
            assert errors.nanmean().isfinite()
            with finds("was fed a NaN, which reached", phase="input"):
                mlp()(holed(2, 8))
        with finds("was fed a NaN, which reached", phase="input"):
            mlp().requires_grad_(False)(holed(2, 8))

    alone(body)


def test_containers_are_read_without_their_own_code():
    class Lazy(Mapping):
        __getitem__ = __iter__ = __len__ = None

    class Loading(UserDict):
        __getitem__ = values = items = None

    @dataclasses.dataclass(eq=False)
    class Vertex:
        near: list

    def body():
        # Every path through these would take days.
        vertices = [Vertex([]) for _ in range(200)]
        for it in vertices:
            it.near = [[other] for other in vertices]
        nn.Identity()([Lazy(), vertices[0]])
        with finds("was fed a NaN", phase="input"):
            Head(lambda p, batch: p * batch["y"].data["z"])(
                {"x": torch.ones(8), "y": Loading(z=holed(2, 1))}
            )

    alone(body)


def test_copies_of_a_model_reuse_a_name():
    def body():
        model = mlp()
        model(torch.ones(8))
        for _ in range(2):
            copy.deepcopy(model)(torch.ones(8))
            gc.collect()
        with finds("reached Sequential~2.0,", node="input 0 of Sequential~2"):
            copy.deepcopy(model)(holed(2, 8))
        with finds("reached module 0,"):
            model(holed(2, 8))

    alone(body)


@pytest.mark.parametrize("way", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_gradient_is_judged_after_its_hooks(way):
    def body(rank):
        watch()
        net = nn.Embedding(100, 64)

        def hook(it):
            gradient = it.clone() if way == "register_hook" else it.grad
            gradient.nan_to_num_()
            if (rank, step) == (1, 3):
                gradient[50] = NAN
            return gradient if way == "register_hook" else None

        getattr(net.weight, way)(hook)
        model, optimizer = DistributedDataParallel(net), torch.optim.Adam(net.parameters())
        words = f"weight (gradient hook, at {__file__}:{hook.__code__.co_firstlineno}) made a NaN"
        with all_find(rank, 1, words, step=3):
            for step in range(1, 5):
                before = weights(net)
                optimizer.zero_grad()
                output = model(torch.arange(10))
                # The hook mends the first step's.
                ((output * 0).sqrt() if step == 1 else output).sum().backward()
                optimizer.step()
        same(weights(net), before)

    run(2, body)


@needs_lines
@pytest.mark.parametrize("way", ["list", "async"])
def test_a_nan_is_followed_back_through_an_all_gather(way):
    def gather(part):
        if way == "async":
            call = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
            call(whole := torch.empty(4, 1), part, async_op=True).wait()
            return whole
        dist.all_gather(parts := [torch.empty(2, 1), torch.empty(2, 1)], part)
        return torch.cat(parts)

    def body(rank):
        watch()
        first, second = mlp(), nn.Linear(1, 1)
        second(first(torch.ones(8)))
        # What a receiver's memory held is no origin.
        dist.broadcast(holed(2, 1) if rank else torch.ones(2, 1), 0)
        with finds("(first(torch.ones(2, 8)) * 0 - rank).sqrt()", rank=1, phase="intermediate"):
            part = (first(torch.ones(2, 8)) * 0 - rank).sqrt()
            second(gather(part.detach()))

    run(2, body)


class Scored(nn.Linear):
    def forward(self, x, **options):
        logits = super().forward(x)
        return F.cross_entropy(logits, options["labels"])


def test_a_finding_has_what_the_statement_read_and_no_more():
    def body():
        labels, model = torch.full((2,), -100), Scored(8, 3)
        if HAS_LINES:
            model.best = torch.tensor(NAN)
        with finds(f"Scored (at {__file__}:", node="Scored") as caught:
            model(torch.ones(2, 8), labels=labels, mask=labels > 0)
        saved = dumped(caught.value)
        same(saved["options[labels]" if HAS_LINES else "labels"], labels)
        same(saved["options[mask]" if HAS_LINES else "mask"], labels > 0)

    alone(body)


@needs_lines
def test_a_loss_of_one_statement_is_named_late_in_a_job():
    def train(model, optimizer):
        for step in range(1, 121):
            target = torch.full((4, 1), NAN if step == 120 else 0)
            loss = (model(torch.ones(4, 8)) - target).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def body():
        model = nn.Linear(8, 1)
        with finds("    loss = (model(", step=120, node="target") as caught:
            train(model, sgd(model))
        assert dumped(caught.value)["target"].isnan().all()

    alone(body)
