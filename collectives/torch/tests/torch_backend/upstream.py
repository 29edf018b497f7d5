"""Runs PyTorch's own `distributed_test.py`, from its installed package, against this backend.

Most of its tests run only for a backend named "gloo", so this one takes that name. With
`--real-gloo` it doesn't, which shows what there is to pass.
"""

import argparse
import inspect
import multiprocessing
import os
import re
import sys
import unittest

# The tests that assert Gloo's own name or wording. Each must fail, and with this text.
EXCUSED = {
    "test_ddp_logging_data_cpu": ('it wants the name "gloo"', "'rankwise' != 'gloo'"),
    "test_monitored_barrier_failure_order": (
        'it wants the words "Rank 1 successfully reached monitoredBarrier"',
        "ranks 2-7 are alive but haven't made the call",
    ),
    "test_monitored_barrier_wait_all_ranks": (
        'it wants the words "Ranks 1, 2, 3, 4, 5, 6, 7 failed to pass monitoredBarrier"',
        "ranks 1-7 are alive but haven't made the call",
    ),
    "test_monitored_barrier_gloo": (
        'it wants the words "Rank 1 failed to pass monitoredBarrier"',
        "rank 1 is alive but hasn't made the call",
    ),
    "test_monitored_barrier_gloo_subgroup": (
        'it wants the words "Rank 1 failed to pass monitoredBarrier"',
        "rank 1 is alive but hasn't made the call",
    ),
    "test_monitored_barrier_gloo_rank_0_timeout": (
        'it wants the words "Rank 0 timed out in monitoredBarrier"',
        "no progress for 1.0ms",
    ),
}
# How many run on PyTorch 2.14, by the number of ranks. Fewer means that some went unrun.
RUNNABLE = {2: 90, 4: 3, 8: 21}
SIZE_MARKS = {4: "require_exact_world_size(4)", 8: "skip_if_small_worldsize"}


def load(args: argparse.Namespace) -> list[unittest.TestCase]:
    size = args.ranks
    os.environ.update(
        BACKEND="gloo", WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
    )
    # Imported once here, rather than by each rank of each test.
    import torch._dynamo
    import torch._inductor.config
    from torch.testing._internal import common_utils
    from torch.testing._internal.distributed import distributed_test as upstream

    if not args.real_gloo:
        from rankwise._backend import create, load

        load()
        torch.distributed.Backend.register_backend("gloo", create, True, ["cpu"])
    common_utils.SEED = 0

    class Test(upstream.TestDistBackend, upstream.DistributedTest._DistTestBase):
        def setUp(self) -> None:
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    def is_wanted(name: str) -> bool:
        source = inspect.getsource(getattr(Test, name))
        decorators = source[: source.index("def ")]
        wanted_size = next((it for it, mark in SIZE_MARKS.items() if mark in decorators), 2)
        # The others would skip themselves, but only after starting their ranks.
        can_run = wanted_size == size and not re.search("@skip_if_(no|lt_x)_gpu", decorators)
        return (can_run or args.unfiltered) and bool(re.search(args.pattern, name))

    return [Test(name) for name in dir(Test) if name.startswith("test_") and is_wanted(name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, choices=RUNNABLE)
    parser.add_argument("pattern", nargs="?", default="", help="only tests whose names match")
    parser.add_argument("--real-gloo", action="store_true")
    parser.add_argument("--unfiltered", action="store_true", help="start tests that would skip")
    args = parser.parse_args()

    passed, excused, skipped, failed = 0, 0, 0, []
    for test in load(args):
        name, result = test.id().rsplit(".", 1)[1], unittest.TestResult()
        unittest.TestSuite([test]).run(result)
        errors = "".join(text for _, text in result.errors + result.failures)
        reason, text = ("", "") if args.real_gloo else EXCUSED.get(name, ("", ""))
        if result.skipped:
            skipped += 1
        elif reason and text in errors:
            excused += 1
            print(f"{name} ... excused: {reason}", flush=True)
        elif reason or errors:
            failed.append(name)
            print(f"{name} ... FAILED\n{errors or 'It passed, but is excused.'}", flush=True)
        else:
            passed += 1
            print(f"{name} ... ok", flush=True)
    print(f"{passed} passed, {excused} excused, {skipped} skipped; failed: {failed or 'none'}")
    if failed or (not args.pattern and passed + excused < RUNNABLE[args.ranks]):
        sys.exit(1)


if __name__ == "__main__":
    main()
