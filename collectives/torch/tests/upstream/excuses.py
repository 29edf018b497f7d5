"""PyTorch's tests that pass on Gloo and not on rankwise. Each must fail, and with its text."""

import re
from typing import NamedTuple


class Excuse(NamedTuple):
    # A pattern for all of `file::Class.name`.
    tests: str
    reason: str
    text: str


def wording(tests: str, theirs: str, ours: str) -> Excuse:
    return Excuse(tests, f'it wants the words "{theirs}"', ours)


MONITORED = "installed::Test.test_monitored_barrier"
GLOO = "test_c10d_gloo::ProcessGroupGlooTest.test"
EXCUSES = [
    Excuse(
        "installed::Test.test_ddp_logging_data_cpu",
        "it wants DDP's log to count two threads of Gloo's",
        "Expected 2 but got 0",
    ),
    wording(
        f"{MONITORED}_failure_order",
        "Rank 1 successfully reached monitoredBarrier",
        "ranks 2-7 are alive but haven't made the call",
    ),
    wording(
        f"{MONITORED}_wait_all_ranks",
        "Ranks 1, 2, 3, 4, 5, 6, 7 failed to pass monitoredBarrier",
        "ranks 1-7 are alive but haven't made the call",
    ),
    wording(
        f"{MONITORED}_gloo(_subgroup)?",
        "Rank 1 failed to pass monitoredBarrier",
        "rank 1 is alive but hasn't made the call",
    ),
    wording(
        f"{MONITORED}_gloo_rank_0_timeout",
        "Rank 0 timed out in monitoredBarrier",
        "no progress for 1.0ms",
    ),
    Excuse(
        f"{GLOO}_(allgather|allgather_coalesced|allreduce|sparse_allreduce)_checks",
        "it wants Gloo's words for a bad list, which rankwise refuses in its own",
        'does not match "all_',
    ),
    wording(
        f"{GLOO}_(broadcast|gather|reduce|scatter)_checks",
        "invalid root rank",
        "root -1 is out of range",
    ),
    Excuse(
        f"{GLOO}_allreduce_coalesced_checks",
        "it wants an empty list and mixed dtypes refused, which rankwise takes",
        "RuntimeError not raised",
    ),
    Excuse(
        r"test_c10d_gloo::\w+DispatchedCollectivesTests.test_all_to_all_single",
        "it wants a transposed input refused, which rankwise takes",
        "ValueError not raised",
    ),
    wording(
        "test_pg_wrapper::ProcessGroupGlooWrapperTest.test_collective_hang",
        "Ranks 1 failed to pass monitoredBarrier",
        "rank 1 ",
    ),
]


def excuse(file: str, name: str) -> Excuse | None:
    return next((it for it in EXCUSES if re.fullmatch(it.tests, f"{file}::{name}")), None)
