"""Ranks that wait, hang, die or are refused."""

import os
import re
import signal

import pytest
from conftest import PATIENCE, Debugger
from playwright.sync_api import expect


def test_a_rank_hangs_and_is_killed_and_a_second_job_is_refused(debugger: Debugger) -> None:
    page, notices = debugger.page, debugger.page.locator("#notices")
    job = debugger.start("overflow", ranks=2)
    debugger.step(2, to=2)
    second = debugger.launch("deep", "--steps", "1", ranks=1, variables=debugger.variables)
    assert second.wait(PATIENCE) == 0
    expect(notices).to_contain_text(re.compile("Refused .*deep at 127.0.0.1 .* another job is"))
    debugger.press("Dismiss refusals")
    expect(notices).to_be_empty()

    culprit = debugger.pid(1)
    os.kill(culprit, signal.SIGSTOP)
    try:
        debugger.press("Step")
        expect(page.locator("#ranks button").first).to_contain_text("waiting in all_reduce")
        page.locator("#health summary").click()
        wait = re.compile(r"Rank 0 waits for rank 1 in all_reduce.* at .*job\.rs:\d+, for \d+ s")
        expect(page.locator("#health-waits")).to_contain_text(wait)
        expect(page.locator(".plot.awaited b")).to_have_text(["rank 1"])
        expect(page.locator(".plot").first).to_have_accessible_name(re.compile("latest 100%"))
        debugger.photograph("hang")
    finally:
        os.kill(culprit, signal.SIGKILL)
    assert job.wait(PATIENCE) != 0
    debugger.says("The job failed: rank 1 was lost in step 2")
    expect(page.locator("#status")).to_have_attribute("data-tone", "failed")
    expect(notices).to_contain_text(re.compile(rf"Rank 1 \(pid {culprit}.*\) was killed"))


def straggling(rank: int, slow: int) -> dict[str, object]:
    """What the server says of a rank that waits for a slow one, for ever more of the time."""
    percentages = [2] * 60 if rank == slow else list(range(10, 70))
    wait = {"call": "all_reduce", "site": "train.py:42", "waiting": 2.5, "waitsFor": [slow]}
    idle = {"call": "", "site": "", "waiting": 0, "waitsFor": []}
    return {
        "rank": rank,
        "now": (idle if rank == slow else wait) | {"unlisted": 0},
        "percentages": percentages,
        "percentage": round(sum(percentages) / 60),
        "mostAwaited": None if rank == slow else slow,
    }


@pytest.mark.firefox
def test_the_health_of_64_ranks_fits_and_is_read_by_keyboard(debugger: Debugger) -> None:
    page, plots = debugger.page, debugger.page.locator(".plot")
    answer = [straggling(rank, slow=17) for rank in range(64)]
    page.route("**/api/health", lambda route: route.fulfill(json=answer))
    debugger.start("deep")
    summary = page.locator("#health summary")
    expect(summary).to_have_text("Health Ranks 0–16, 18–63 wait for rank 17.")
    summary.press("Enter")
    expect(page.locator("#health-waits li")).to_have_text(
        [
            "Ranks 0–16, 18–63 wait for rank 17 in all_reduce at train.py:42, for 3 s so far.",
            "Ranks 0–16, 18–63 waited for 40% of the time, mostly for rank 17.",
        ]
    )
    expect(page.locator(".plot.awaited b")).to_have_text(["rank 17"])
    for plot in (plots.first, plots.last):
        expect(plot).to_be_in_viewport(ratio=0.99)
    for key in ["Tab", "ArrowRight"]:
        page.keyboard.press(key)
    expect(page.locator(":focus")).to_have_accessible_name(
        "Rank 1 waited for 40% of its last 60 s, most often for rank 17. Peak 69%, latest 69%"
    )
    expect(page.locator("#health-plots [tabindex='0']")).to_have_count(1)

    # The plot is 10% high at its left, and 69% at its right.
    is_filled = """(area, [x, y]) => {
      const { left, bottom, width, height } = area.getBoundingClientRect();
      return document.elementFromPoint(left + x * width, bottom - y * height) === area;
    }"""
    area = plots.first.locator(".area span")
    points = [(0.05, 0.4), (0.95, 0.4), (0.95, 0.9)]
    assert [area.evaluate(is_filled, it) for it in points] == [False, True, False]
