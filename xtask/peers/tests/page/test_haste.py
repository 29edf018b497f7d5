"""Clicks that come twice or quickly, and a tab that shows what has passed."""

import os
import signal
from urllib.parse import urlsplit

import pytest
from conftest import PATIENCE, Debugger
from playwright.sync_api import expect


@pytest.mark.firefox
def test_double_clicks_and_quick_steps(debugger: Debugger) -> None:
    page, watchpoints = debugger.page, debugger.page.locator(".watchpoint")
    debugger.start("deep")
    page.locator("#watch-non-finite").dblclick()
    expect(watchpoints).to_have_count(1)
    debugger.press("Add…")
    page.get_by_label("Condition").select_option(label="Infinity")
    page.get_by_role("button", name="Save").dblclick()
    expect(watchpoints.locator("b")).to_have_text(["NaN or infinity", "Infinity"])

    # The second click comes when the next row has moved up.
    box = page.get_by_label("Delete NaN or infinity").bounding_box()
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    expect(watchpoints).to_have_count(1)
    page.get_by_label("Delete Infinity").dispatch_event("click", {"detail": 2})

    # The rank gets nowhere until all the clicks have been made.
    rank = debugger.pid(0)
    os.kill(rank, signal.SIGSTOP)
    page.locator("#step").click(click_count=5)
    debugger.says("Running step 0, until step 5")
    page.locator("#step").click()
    os.kill(rank, signal.SIGCONT)
    debugger.says("Paused after step 6")
    expect(watchpoints.locator("b")).to_have_text(["Infinity"])


def test_two_tabs_edit_one_watchpoint(debugger: Debugger) -> None:
    first, second = debugger.page, debugger.page.context.new_page()
    second.goto(debugger.link)
    debugger.press("Watch every node for NaN and infinity")
    for tab, condition in [(first, "NaN"), (second, "Infinity")]:
        tab.locator(".watchpoint").click()
        tab.get_by_label("Condition").select_option(label=condition)
    debugger.press("Save")
    expect(second.locator(".watchpoint b")).to_have_text(["NaN"])
    second.get_by_role("button", name="Save").click()
    expect(second.locator("#editor-error")).to_contain_text("changed or deleted in another tab")
    expect(first.locator(".watchpoint b")).to_have_text(["NaN"])


def test_an_old_hit_keeps_its_step_and_goes_with_its_server(unstarted: Debugger) -> None:
    debugger, page, token = unstarted, unstarted.page, "0123456789abcdef"
    debugger.serve(RANKWISE_DEBUGGER_TOKEN=token)
    page.goto(debugger.link)
    job = debugger.start("deep", "--blocks", "1", "--flat")
    debugger.find("output")
    debugger.press("Watch…")
    page.get_by_label("Condition").select_option(label="Maximum above")
    page.get_by_label("threshold").fill("0")
    page.get_by_label("Pause all ranks").uncheck()
    debugger.press("Save")
    expect(page.locator(".watchpoint")).to_have_count(1)
    debugger.step(3, to=3)
    page.locator(".hit").first.click()
    debugger.shows("rank 0, step 1")
    page.locator("#node").get_by_role("button", name="x", exact=True).click()
    debugger.shows("It was not fetched in step 1, and rank 0 is now in step 3.")
    page.locator("#node").get_by_role("button", name="matmul").click()
    expect(page.locator("#node h2")).to_contain_text("matmul")
    debugger.shows("It was not fetched in step 1")
    debugger.press("Show the present value")
    debugger.shows("rank 0, step 3")
    page.locator(".hit").first.click()
    debugger.shows("rank 0, step 1")

    # The tab learns nothing until the new server has a job, which has the number of the old.
    page.route("**/api/state", lambda route: route.abort())
    for process in (job, debugger.server):
        process.terminate()
        process.wait(PATIENCE)
    debugger.serve(port=str(urlsplit(debugger.link).port), RANKWISE_DEBUGGER_TOKEN=token)
    other = Debugger(page.context.new_page())
    other.page.goto(debugger.link)
    debugger.launch("overflow", ranks=2, variables=debugger.variables)
    other.says("Paused before step 1")
    other.run_to_the_overflow()
    page.locator(".hit").nth(1).click()
    debugger.shows("The debugger's server has been restarted.")
    page.unroute_all()
    expect(page.locator("#node h2")).to_have_text("head/scale")
    debugger.shows("f32[16, 1]rank 1, step 7")
