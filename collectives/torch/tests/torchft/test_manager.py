"""Replicas under torchft's Manager and lighthouse, one of which is killed and replaced."""

import multiprocessing
import os
import signal
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # Optimisers import it, which each replica would otherwise do.
import torch.distributed as dist
import torchft
from rankwise import _backend
from rankwise.torchft import ProcessGroupRankwise
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer
from waiting import await_peer, signal_peers

HOST, LIMIT = "127.0.0.1", timedelta(seconds=60)


def lighthouse() -> None:
    server = LighthouseServer(f"{HOST}:0", 2, join_timeout_ms=60_000, heartbeat_timeout_ms=1000)
    Path("port").write_text(server.address().rpartition(":")[2])
    signal_peers("lit")
    await_peer("the end")


def replica(number: int) -> None:
    """Replica 0 dies after a step with 1 and 2. The others end after three steps with 3."""
    torch.manual_seed(number)
    model = torch.nn.Linear(4, 1)
    store = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
    group = ProcessGroupRankwise(LIMIT)
    # Each has a launcher of its own.
    os.environ["RANKWISE_JOB"] = f"launch {number}"
    manager = torchft.Manager(
        group,
        model.load_state_dict,
        model.state_dict,
        min_replica_size=2,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=HOST,
        store_port=store.port,
        lighthouse_addr=f"http://{HOST}:{Path('port').read_text()}",
        replica_id=f"replica_{number}",
        hostname=HOST,
        checkpoint_transport=PGTransport(group, LIMIT, torch.device("cpu")),
    )
    optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.01))
    errors, full_steps = [], 0
    while full_steps < 3:
        step = manager.current_step()
        optimizer.zero_grad()
        if number == 0 and manager.num_participants() == 3 and Path("all were there").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.randn(8, 4)).square().mean().backward()
        present = torch.eye(4)[number]
        for tensor in (present, *(it.grad for it in model.parameters())):
            manager.allreduce(tensor).wait()
        if error := manager.errored():
            errors.append(str(error))
        optimizer.step()
        members = present.nonzero().flatten().tolist() if manager.current_step() > step else []
        if error is None and members == [0, 1, 2] and number == 0:
            signal_peers("all were there")
        if error is None and members == [1, 2] and errors:
            signal_peers("went on")
        full_steps += error is None and members == [1, 2, 3]
    torch.save((model.state_dict(), manager.current_step(), errors), f"result-{number}")
    signal_peers(f"{number} is done")
    await_peer("the end")


def test_training_goes_on_through_a_kill_and_a_join(tmp_path: Path) -> None:
    os.chdir(tmp_path)
    _backend.load()
    context, processes = multiprocessing.get_context("fork"), []

    def start(target: object, *args: object) -> None:
        processes.append(context.Process(target=target, args=args))
        processes[-1].start()

    try:
        start(lighthouse)
        await_peer("lit")
        for number in range(3):
            start(replica, number)
        await_peer("went on")
        start(replica, 3)
        for number in (1, 2, 3):
            await_peer(f"{number} is done")
        assert processes[1].exitcode == -signal.SIGKILL
    finally:
        for process in processes:
            process.kill()
            process.join()
    results = [torch.load(f"result-{number}") for number in (1, 2, 3)]
    for weights, step, _ in results:
        torch.testing.assert_close(weights, results[0][0], rtol=0, atol=0)
        assert step == results[0][1]
    for _, _, errors in results[:2]:
        assert any("rank 0 died" in it for it in errors), errors
