"""torchft's own tests for its group over Gloo, which its wheel has, with ours in that place."""

import unittest
from collections.abc import Iterator

import pytest
from parameterized import parameterized
from rankwise.torchft import ProcessGroupRankwise
from torchft import process_group_test as upstream

# Some tests expect Gloo's wording of an error. These are our words for the same events.
WORDING = {
    "Connection closed by peer": r"rank \d left",
    "Timed out waiting": "the timeout has passed",
    "timeout after 10ms": r"rank 1 of 2",
}


@pytest.fixture(autouse=True, scope="module")
def in_place_of_gloo() -> Iterator[None]:
    expect = unittest.TestCase.assertRaisesRegex

    def reworded(test: unittest.TestCase, kind: type, pattern: str) -> object:
        for gloos, ours in WORDING.items():
            pattern = pattern.replace(gloos, ours)
        return expect(test, kind, pattern)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(upstream, "ProcessGroupGloo", ProcessGroupRankwise)
        patch.setattr(unittest.TestCase, "assertRaisesRegex", reworded)
        yield


class TestOneRank(unittest.TestCase):
    test_apis = upstream.ProcessGroupTest.test_gloo_apis_0_cpu
    test_timeout = upstream.ProcessGroupTest.test_gloo_timeout
    test_functional_collectives = upstream.ProcessGroupTest.test_functional_collectives


class TestThreeRanks(upstream.MultiPgBaseTest):
    """Also the three collectives that are skipped for Gloo."""

    WORLD_SIZE = 3

    @classmethod
    def _create_pg(cls, backend: str) -> ProcessGroupRankwise:
        """Gloo's gets a second, which is too little for a busy machine."""
        return ProcessGroupRankwise()

    @parameterized.expand(upstream._ALL_COLLECTIVES)
    def test_collective(self, collective: str) -> None:
        self._run_parallel(collective)

    @parameterized.expand(upstream._ALL_COLLECTIVES)
    def test_collective_with_resiliency(self, collective: str) -> None:
        self._run_with_resiliency(collective)
