"""`RANKWISE_WATCH` in one process, with faults planted in small models."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import textwrap

import pytest
import rankwise
import rankwise.optim
import torch
import torch.nn.functional as F
from harness import fork, same
from torch import nn
from watching import (
    HAS_LINES,
    HAS_SCRIPT,
    INF,
    NAN,
    Net,
    alone,
    batch,
    dumped,
    fault,
    finds,
    needs_lines,
    train,
    watch,
    weights,
)


@pytest.mark.parametrize(
    ("name", "mark", "phase", "words"),
    [
        ("log", "log", "intermediate", "made a NaN from finite inputs in the forward pass"),
        ("exp", "exp", "intermediate", "an infinity from finite inputs in the forward pass, which"),
        ("in place", "in-place", "intermediate", "made a NaN"),
        ("sqrt", "sqrt", "backward", "from finite inputs in the backward pass"),
    ],
)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_code_between_modules_is_named_with_its_line(name, mark, phase, words, reentrant):
    def body():
        net = Net()
        net.reentrant = reentrant
        with finds(
            words, mark if HAS_LINES else None, rank=0, step=3, node="blocks.1", phase=phase
        ):
            train(net, plant=fault(net, name))
        assert all(it.isfinite().all() for it in net.parameters())

    alone(body)


def test_an_input_is_named_and_dumped():
    def body():
        with finds("was fed a NaN, which reached embed", "model", step=3, phase="input") as caught:
            train(Net(), plant=lambda x: x[2].fill_(NAN))
        assert caught.value.node == "input 0 of Net"
        assert "loss = model(x).square().mean()" in str(caught.value)
        (saved,) = dumped(caught.value).values()
        assert saved[2].isnan().all() and torch.equal(saved[0], batch(3)[0])

    alone(body)


def test_a_module_that_overflows_is_named_and_its_input_dumped():
    def body():
        net = Net()
        with finds(
            "made ", "embed", step=3, node="embed", kind="Linear", phase="forward"
        ) as caught:
            train(net, plant=lambda x: (x.fill_(3e38), net.embed.weight.data.fill_(1)))
        (saved,) = dumped(caught.value).values()
        same(saved, torch.full((6, 4), 3e38))

    alone(body)


def test_a_parameter_is_named_even_if_it_was_changed_by_stealth():
    def body():
        net = Net()
        with finds("held a NaN", step=3, node="blocks.0.out.bias", phase="parameter"):
            train(net, plant=lambda _: net.blocks[0].out.bias.data.fill_(NAN))

    alone(body)


def test_a_buffer_is_named():
    def body():
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
        with finds("held a NaN", step=3, node="1.running_var", phase="buffer"):
            train(net, plant=lambda _: net[1].running_var.fill_(NAN))

    alone(body)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}])
def test_an_optimiser_is_named(options):
    def body():
        net = nn.Sequential(nn.Linear(4, 2), nn.ReLU())
        net[0].bias.data[0] = -100
        words = "was given a NaN by the optimiser"
        with finds(words, "step", step=1, node="0.weight", kind="Adam", phase="update") as caught:
            train(net, torch.optim.Adam(net.parameters(), eps=0, **options))
        same(dumped(caught.value)["gradients/0.weight"], net[0].weight.grad)

    alone(body)


@pytest.mark.parametrize("package", [torch.optim, rankwise.optim], ids=["torch", "rankwise"])
def test_adam_is_named_at_once_whatever_has_made_it_unsafe(package):
    def body():
        for cause in "state", "rate", "gradient":
            net = nn.Linear(4, 512)
            optimizer = package.AdamW(net.parameters())

            def plant(_, net=net, optimizer=optimizer, cause=cause):
                if cause == "state":
                    optimizer.state[net.weight]["exp_avg"][-1] = NAN
                elif cause == "rate":
                    optimizer.param_groups[0]["lr"] = INF

            with finds(phase="gradient" if cause == "gradient" else "update") as caught:
                train(net, optimizer, steps=3, plant=plant)
                net.weight.grad.data.mul_(NAN)
                optimizer.step()
            assert caught.value.node.endswith("weight")

    alone(body)


def test_a_gradient_that_the_loop_spoils_changes_no_parameter():
    def body():
        net = Net()
        optimizer, before = torch.optim.SGD(net.parameters(), lr=1), weights(net)
        net(batch(1)).sum().backward()
        net.head.bias.grad.div_(0)
        with finds("in its gradient that no module made", step=1, node="head.bias"):
            optimizer.step()
        same(weights(net), before)

    alone(body)


@pytest.mark.parametrize("is_backward", [False, True])
def test_the_loss_is_named_with_its_line(is_backward):
    def body():
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        for step in 1, 2:
            out = net(batch(step))
            loss = out.square().mean()
            if step == 2 and is_backward:
                loss = loss + (out - out.detach()).square().sum().sqrt()  # @distance
            elif step == 2:
                loss = loss + out.log().mean()  # @entropy
            loss = loss / 2
            loss.backward()
            optimizer.step()

    def checked():
        mark = ("distance" if is_backward else "entropy") if HAS_LINES else None
        with finds("backward pass" if is_backward else "a NaN", mark, step=2):
            body()

    alone(checked)


@needs_lines
def test_a_label_is_named():
    def body():
        net, label = Net(), torch.zeros(6, 2)
        for value in 0, NAN:
            label[0] = value
            loss = F.mse_loss(net(batch(1)), label)  # @label
            loss.backward()

    def checked():
        with finds("was fed a NaN, which reached the loss", "label", node="label", step=2):
            body()

    alone(checked)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    extra: dict


class Attention(nn.Module):
    """All that looks wrong here is meant."""

    def __init__(self):
        super().__init__()
        self.qk, self.norm = nn.Linear(4, 4), nn.Identity()
        self.register_buffer("mask", torch.full((6, 6), -INF).triu(1))
        self.barred = nn.Parameter(torch.tensor([0, 0, 0, -INF]))

    def forward(self, x, padding=None):
        x = torch.nan_to_num(x)
        scores = self.norm(self.qk(x) @ self.qk(x).T + self.mask)
        if padding is not None:
            scores = scores.masked_fill(padding, float("-inf"))
        mixed = scores.softmax(-1) @ x  # @softmax
        ratio = mixed / mixed.abs().floor()
        ratio = ratio.detach().nan_to_num(0, 0, 0)
        root = mixed.relu().sqrt()
        return Output(root + ratio + self.barred, {"scores": scores})


@pytest.mark.parametrize("text", ["nan", "nan, max>1e30@qk"])
def test_masks_and_missing_values_are_meant_until_a_row_is_all_masked(text):
    def body():
        net, padding = Attention(), torch.zeros(6, 6, dtype=torch.bool)
        optimizer = torch.optim.SGD(net.parameters(), lr=1e-3)
        for step in range(6):
            x = batch(step)
            x[step, 0], padding[:, 5] = NAN, step > 2
            F.cross_entropy(net(x, padding=padding).logits, torch.zeros(6).long()).backward()
            optimizer.step()
        padding[1] = True
        mark = "softmax" if HAS_LINES else None
        with finds("made a NaN in the forward pass from the infinities of", mark, node="Attention"):
            net(batch(0), padding=padding)

    alone(body, text)


class Spoiler(nn.Linear):
    def forward(self, x):
        return self.bias * (1 if x is None else NAN)


def test_every_kind_of_tensor_is_read_or_passed_over():
    def body():
        identity, bad = nn.Identity(), torch.tensor([[1.0, NAN], [0, 2]])
        spoiler = Spoiler(1, 1)
        spoilt = [
            *(bad.to(it) for it in (torch.half, torch.bfloat16, torch.double, torch.cfloat)),
            *(bad.T, bad[:, 1], bad.expand(3, 2, 2), bad.view([1] * 13 + [4])),
            *(bad.to_sparse(), bad.to_sparse_csr(), bad.to(torch.float8_e4m3fn)),
            torch.nested.nested_tensor([bad, bad[:1]]),
            nn.Parameter(bad),
            torch.cat([torch.zeros(3 << 20), bad[0]]),
            {"a": [Output(torch.ones(1), {"b": bad})]},
        ]
        torch.set_num_threads(2)
        for it in spoilt:
            with finds("was fed a NaN", phase="input"):
                spoiler(it)
        freed = torch.ones(8)[4:]
        freed.untyped_storage().resize_(0)
        for it in bad[:, 0], bad.to("meta"), bad[:0], freed, torch.arange(3), "text", None:
            assert identity(it) is it
        with torch._subclasses.FakeTensorMode():
            nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        with torch.inference_mode(), finds(node="Net.blocks.1"):
            net = Net()
            net.blocks[1].fault = "log"
            net(batch(1))

    alone(body)


def test_transforms_and_tracers_work_as_before():
    def results():
        net, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), batch(1)
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
        with torch.no_grad():
            fast = layer(x[None])
        (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return [
            *(fast, net[0].weight.grad, torch.func.vmap(torch.func.jacrev(net))(x)),
            torch.autograd.functional.jacobian(net, x[0], vectorize=True),
            *((torch.jit.script(net)(x), torch.jit.trace(net, x)(x)) if HAS_SCRIPT else ()),
            torch.fx.symbolic_trace(net)(x),
            torch.export.export(net, (x,)).module()(x),
        ]

    def body(rank, folder):
        if rank:
            watch()
        torch.manual_seed(0)
        return [it.detach() for it in results()]

    same(*fork(2, body))


def test_a_compiled_model_has_the_same_graphs_and_is_named_as_a_whole():
    def body(rank, folder):
        os.chdir(folder)
        if rank:
            watch()
        graphs, net = [], Net()

        def backend(graph, inputs):
            graphs.append([str(it.target) for it in graph.graph.nodes if it.op != "placeholder"])
            return graph

        train(torch.compile(net, backend=backend, fullgraph=True))
        for block in net.blocks:
            block.compile(backend=backend)
        train(net)
        torch.compile(train, backend=backend)(Net(), steps=2)
        if rank:
            net = Net()
            net.blocks[1].compile(backend="aot_eager")
            net.blocks[1].fault = "sqrt"
            with finds("backward pass", kind="CompiledFunctionBackward") as caught:
                train(net)
            assert caught.value.node.endswith("blocks.1")
        return graphs

    plain, watched = fork(2, body)
    assert plain == watched


@pytest.mark.parametrize(
    ("text", "step", "node", "phase"),
    [
        ("max>100", 3, "input 0 of Net", "input"),
        ("max>100@blocks.1", 3, "blocks.1.fc", "forward"),
        ("max>100@module.blocks.1.out", 3, "blocks.1.out", "forward"),
        ("max>100@gradients/blocks.0", 3, "blocks.0", "backward"),
        ("abs_mean>100@gradients/head.weight", 3, "head.weight", "gradient"),
        ("change_too_large=10@head.weight", 3, "head.weight", "update"),
        ("not_changed", 1, "unused.weight", "update"),
        ("initialization", 1, "head.bias", "parameter"),
    ],
)
def test_other_watches_take_module_names(text, step, node, phase):
    def body():
        net = Net()
        net.unused = nn.Linear(1, 1)
        nn.init.zeros_(net.head.bias)
        with finds(f"watches for {text}", step=step, node=node, phase=phase):
            train(net, plant=lambda x: x.mul_(1e5))

    alone(body, text)


def test_a_scope_narrows_the_watch_and_a_wrong_one_is_warned_of(capfd):
    def body():
        net = Net()
        net.blocks[1].fault = "log"
        with torch.no_grad():
            for step in range(3):
                assert net(batch(step)).isnan().any()
            net.blocks[0].fault = "log"
            with finds(step=4, node="blocks.0"):
                net(batch(0))

    alone(body, "nan@blocks.0, nan@block.7")
    assert capfd.readouterr().err.count("covers no module or parameter") == 1


def test_parts_that_the_program_calls_itself_and_further_models_have_names():
    def body():
        first, second = Net(), Net()
        optimizers = [torch.optim.SGD(it.parameters(), lr=0.1) for it in (first, second)]
        for name in None, None, "log":
            second.blocks[0].fault = name
            with finds(step=3, node="Net~2.blocks.0") if name else contextlib.nullcontext():
                second.blocks[0](first.embed(batch(1))).mean().backward()
                for it in optimizers:
                    it.step()

    alone(body)


def test_a_mistake_in_the_variable_is_named():
    def body():
        with pytest.raises(rankwise.ArgumentError, match='"nna" is no condition'):
            Net()(batch(1))

    alone(body, "nna")


def test_a_script_needs_only_the_variable(tmp_path):
    script = tmp_path / "train.py"
    text = """
        import sys, torch
        assert ("rankwise._watch" in sys.modules) == (len(sys.argv) > 1)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
        optimizer = torch.optim.SGD(model.parameters())
        model = torch.compile(model, backend="eager", fullgraph=True)
        for x in torch.utils.data.DataLoader([1.0, 1.0, 1.0, float("nan")], 2, num_workers=1):
            model(x.float()).sum().backward()
            optimizer.step()
    """
    script.write_text(textwrap.dedent(text))
    environment = os.environ | {"RANKWISE_WATCH": " NaN "}
    command = [sys.executable, script, "watched"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, check=False)
    error = done.stderr.decode()
    assert f"rank 0, step 2: input 0 of Sequential (input, at {script}:8) was fed a NaN" in error
    assert "has not attached" not in error and "Warning" not in error, error
    assert (tmp_path / "rankwise-watch/step-2-rank-0/report.json").exists()


def test_nothing_is_installed_without_a_variable():
    assert "rankwise._watch.scaling" not in sys.modules
    assert nn.Module.__call__ is nn.Module._wrapped_call_impl
