"""A DDP job of two ranks and `rankwise debug`, which is worked through its page's own requests.

PROGRAMS is cargo's folder with the command.
"""

import io
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest

JOB = Path(__file__).with_name("job.py")
# Only a hang takes this long.
PATIENCE = 120


def line(mark):
    lines = JOB.read_text().splitlines()
    return next(i for i, it in enumerate(lines, 1) if it.endswith(f"# @{mark}"))


class Debugger:
    def __init__(self):
        self.command = Path(os.environ["PROGRAMS"], "rankwise")
        serve = [self.command, "debug", "--port=0", "--http-port=0"]
        self.processes = [server := subprocess.Popen(serve, stdout=subprocess.PIPE, text=True)]
        self.address, token = server.stdout.readline().split()[1].split("/#")
        self.token = token.removeprefix("token=")
        self.variables = dict(it.split("=") for it in server.stdout.readline().split()[1:])
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def launch(self, *arguments, program=("--", sys.executable, JOB), **variables):
        command = [self.command, "run", "-n", "2", *program, *arguments]
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
        job = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        self.processes.append(job)
        return job

    def start(self, *arguments):
        job = self.launch(*arguments, **self.variables)
        self.stops(1)
        return job

    def post(self, call, body):
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        url, data = f"{self.address}/api/{call}", json.dumps(body).encode()
        try:
            with self.opener.open(urllib.request.Request(url, data, headers), None, PATIENCE) as it:
                return it.read()
        except urllib.error.HTTPError as error:
            raise LookupError(error.read().decode()) from None

    def ask(self, call, body):
        return json.loads(self.post(call, body))

    def until(self, is_so, call="state"):
        deadline = time.monotonic() + PATIENCE
        while not is_so(answer := self.ask(call, {})):
            assert time.monotonic() < deadline, answer
            time.sleep(0.02)
        return answer

    def all_are(self, **fields):
        def is_so(state):
            return [fields.items() <= it.items() for it in state["ranks"]] == [True, True]

        return self.until(is_so)

    def stops(self, step, node=""):
        return self.all_are(presence="stopped", step=step, node=node)

    def go(self, order, step, node=""):
        self.ask("order", order)
        return self.stops(step, node)

    def watch(self, condition, target="all", **parameters):
        wish = {"condition": condition, "target": target, "parameters": parameters, "pauses": True}
        return self.ask("watch", wish)

    def graph(self, rank=0):
        (found,) = (it for it in self.ask("state", {})["graphs"] if rank in it["ranks"])
        nodes = self.ask("graph", {"id": found["id"]})
        return {
            it["name"]: it | {"reads": {nodes[i]["name"] for i in it["inputs"]}} for it in nodes
        }

    def value(self, node, rank=0, **wish):
        held = self.ask("view", {"rank": rank, "node": node} | wish)
        return np.load(io.BytesIO(self.post("npy", {"id": held["id"]})))


@pytest.fixture
def debugger():
    yield (debugger := Debugger())
    for process in reversed(debugger.processes):
        process.terminate()
        process.communicate(timeout=PATIENCE)


def losses(job):
    lines = job.communicate(timeout=PATIENCE)[0].splitlines()
    return sorted(it[it.index("rank") :] for it in lines if " loss " in it)


def test_a_job_is_shown_stepped_and_watched_and_keeps_its_bits(debugger):
    plain, job = debugger.launch("9"), debugger.start("9")
    graph, value = debugger.graph(), debugger.value
    assert graph["body/0/output"]["reads"] == {"inputs/Net:input0", "body/0/weight", "body/0/bias"}
    assert graph["head/output"]["reads"] == {"root/output", "head/weight", "head/bias"}
    assert graph["gradients/root/output"]["reads"] == {"gradients/head/output"}
    assert graph["gradients/head/weight"]["reads"] == {"gradients/head/output"}
    assert graph["optimizer/head/weight"]["reads"] == {"gradients/head/weight", "head/weight"}
    head, (frame,) = graph["head/output"], graph["head/output"]["frames"]
    assert (head["op"], head["outputs"]) == ("Linear", ["f32[5, 1]"])
    assert (frame["file"], frame["line"]) == (str(JOB), line("head"))
    assert frame["code"].startswith("y = self.head(")

    # The values belong together, and the gradient is the mean over both ranks.
    weight, gradient = value("head/weight", previous=True), value("gradients/head/weight")
    expected = value("root/output") @ weight.T + value("head/bias", previous=True)
    np.testing.assert_allclose(value("head/output"), expected, atol=1e-5)
    shares = [value("gradients/head/output", it).T @ value("root/output", it) for it in (0, 1)]
    np.testing.assert_allclose(gradient, np.mean(shares, axis=0), atol=1e-5)
    np.testing.assert_allclose(value("head/weight", 1), weight - 0.1 * gradient, atol=1e-5)

    for node in "body/0/output", "body/1/output", "body/output", "root/output":
        debugger.go({"node": ""}, 2, node)
    with pytest.raises(LookupError, match="step 2 has not come to it"):
        value("loss")
    debugger.go({"node": "gradients/body/0/output"}, 2, "gradients/body/0/output")
    debugger.go({"steps": 1}, 2)

    assert "side/output" not in graph
    debugger.go({"steps": 1}, 3)
    assert debugger.graph()["root/output"]["reads"] == {"body/output", "side/output"}
    assert value("side/output").shape == (5, 8)
    debugger.go({"steps": 1}, 4)
    with pytest.raises(LookupError, match="step 4 did not compute it"):
        value("side/output", 1)
    debugger.go({"node": "head/output"}, 5, "head/output")
    debugger.go({"node": ""}, 5, "decode/output")
    assert value("decode/output").shape == (3, 1)
    debugger.go({"steps": 1}, 5)

    above = debugger.watch("max_gt", {"names": ["side/"]}, param=-1e9)
    debugger.ask("order", "run")
    hit = debugger.until(lambda it: it["pausedBy"])["pausedBy"]
    assert (hit["step"], hit["tensors"][0]["node"]) == (6, "side/output")
    debugger.all_are(presence="stopped")
    debugger.ask("unwatch", {"id": above})

    debugger.watch("non_finite")
    debugger.ask("order", "run")
    origin = debugger.until(lambda it: it["origin"])["origin"]
    name, read = origin["tensors"][0]["node"], [it["node"] for it in origin["tensors"][1:]]
    assert (origin["rank"], origin["step"], origin["source"]["line"]) == (1, 8, line("root"))
    assert name.startswith("root/") and np.isnan(value(name, 1)).all()
    assert any((value(it, 1) < 0).all() for it in read), read
    # Rank 0 may have got as far as the all-reduce.
    debugger.until(lambda it: it["ranks"][1]["presence"] == "stopped")
    assert len(debugger.ask("hits", {"onlyOrigins": True})["hits"]) == 1

    debugger.ask("unwatch", {"id": above + 1})
    debugger.ask("order", "run")
    debugger.all_are(presence="finished")
    assert losses(job) == losses(plain) != []
    assert job.returncode == 0


def test_waits_show_through_a_pause_and_a_hang_and_a_kill_is_no_success(debugger, tmp_path):
    def rank_0_waits(mark, seconds):
        def is_so(health):
            now = health[0]["now"] if health else None
            is_there = now and now["site"].endswith(f"job.py:{line(mark)}")
            return is_there and now["waitsFor"] == [1] and now["waiting"] > seconds

        debugger.until(is_so, "health")

    job = debugger.start("1", tmp_path)
    debugger.ask("order", {"node": "head/output"})
    # That is longer than its timeout.
    rank_0_waits("pause", 4)
    (tmp_path / "1").touch()
    debugger.until(lambda _: not (tmp_path / "1").exists())
    assert debugger.ask("state", {})["ranks"][1]["presence"] == "stopped"

    debugger.ask("order", "run")
    rank_0_waits("hang", 0)
    os.kill(debugger.ask("state", {})["ranks"][1]["pid"], signal.SIGKILL)
    state = debugger.until(lambda it: {"running"}.isdisjoint(it["presence"] for it in it["ranks"]))
    assert state["ranks"][1]["presence"] == "lost" and state["ranks"][0]["presence"] != "finished"
    assert job.wait(PATIENCE) != 0


def test_ctrl_c_reaches_a_rank_that_is_paused_in_its_backward_pass(debugger):
    job = debugger.start("1000000")
    state = debugger.go({"node": "gradients/head/output"}, 2, "gradients/head/output")
    os.kill(state["ranks"][0]["pid"], signal.SIGINT)
    state = debugger.until(lambda it: it["ranks"][0]["presence"] != "stopped")
    assert (state["ranks"][0]["presence"], state["ranks"][0]["trouble"]) == (
        "failed",
        "it was interrupted",
    )
    assert job.wait(PATIENCE) != 0


def test_the_page_ends_a_job(debugger):
    job = debugger.start("1000000")
    debugger.ask("order", "exit")
    debugger.all_are(presence="exited")
    assert job.wait(PATIENCE) != 0


ELASTIC = """
import torch, rankwise
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
data = torch.utils.data.TensorDataset(torch.randn(60, 4))
with rankwise.Elastic(data, 6, [net, optimizer]) as job:
    while True:
        for (x,) in job.batches():
            net(x).square().mean().backward()
        optimizer.step()
"""


def test_the_page_ends_an_elastic_job_for_its_launcher_too(debugger, capfd):
    program = ("--replace", "5", "--", sys.executable, "-c", ELASTIC)
    job = debugger.launch(program=program, **debugger.variables)
    debugger.all_are(presence="stopped")
    debugger.ask("order", "exit")
    assert job.wait(PATIENCE) != 0
    printed = capfd.readouterr().err
    assert "the group's verdict: the job was ended from the debugger" in printed
    assert "replacement" not in printed and "goes on" not in printed
