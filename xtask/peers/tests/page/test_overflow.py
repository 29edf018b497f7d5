"""Two ranks train a fused graph on a hosted engine, and rank 1 overflows in step 7."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from conftest import PATIENCE, Debugger
from playwright.sync_api import Route, expect

VERDICT = re.compile(r"Rank 1, step 7: head/scale \(exp\) made \d+ \+inf of 16\.")


@pytest.mark.firefox
def test_the_page_and_the_watch_name_the_origin(debugger: Debugger, tmp_path: Path) -> None:
    page = debugger.page
    expect(page.locator("#welcome")).to_contain_text(debugger.variables["RANKWISE_DEBUGGER"])
    job = debugger.start("overflow", ranks=2)
    debugger.press("Watch every node for NaN and infinity")
    expect(page.locator("#watchpoint-list")).to_contain_text("NaN or infinity")
    debugger.press("Run")
    debugger.says("Paused by a hit in step 7")
    verdict, hits = page.locator("#verdict"), page.locator("#hit-list li")
    expect(verdict).to_contain_text(VERDICT)
    expect(verdict.locator(".source")).to_contain_text(re.compile(r"job\.rs:\d+.*\.exp\(\)"))
    expect(page.locator("#ranks button").nth(0)).to_contain_text(re.compile("paused|waiting in"))
    expect(page.locator("#ranks button").nth(1)).to_contain_text("hit · step 7")
    debugger.shows("rank 1, step 7")
    scale = debugger.download()
    assert scale.shape == (16, 1) and np.isinf(scale).any()
    debugger.photograph("origin")

    page.get_by_label("Compare with").select_option(label="Against rank 0")
    expect(page.locator("#difference")).to_have_text("16 of 16 elements differ.")
    debugger.shows("rank 1, step 7 minus rank 0, step 7")
    difference = debugger.download()
    debugger.photograph("comparison")
    page.get_by_label("Show", exact=True).select_option(label="The other")
    debugger.shows("f32[16, 1]rank 0, step 7")
    assert np.array_equal(difference, scale.astype(float) - debugger.download())
    page.get_by_label("Show", exact=True).select_option(label="This one")

    debugger.step(1, to=7)
    for rank in (0, 1):
        spread = hits.filter(has_text=f"step 7 · rank {rank}").filter(has_text="all_reduce")
        expect(spread.first).to_contain_text("passed on")
    expect(hits.first).to_contain_text(re.compile("step 7 · rank 1.*origin.*head/scale"))
    expect(hits.filter(has_text="rank 0").locator(".badge.origin")).to_have_count(0)

    page.once("dialog", lambda dialog: dialog.accept())
    debugger.press("Exit")
    assert job.wait(PATIENCE) != 0
    page.reload()
    debugger.says("The job was ended, in step 7")
    expect(verdict).to_contain_text(VERDICT)
    debugger.shows("rank 1, step 7")
    assert np.array_equal(debugger.download(), scale)
    page.get_by_label("Compare with").select_option(label="Against rank 0")
    expect(page.locator("#difference")).to_have_text("16 of 16 elements differ.")
    page.get_by_label("Compare with").select_option(label="No comparison")
    page.locator("#node dd button").first.click()
    expect(page.locator("#node")).to_contain_text("Input of")
    debugger.shows("rank 1, step 7")
    exponent = debugger.download()
    assert np.isfinite(exponent).all() and np.array_equal(exponent > 88.73, np.isinf(scale))

    watch = {"RANKWISE_WATCH": "nan", "RANKWISE_WATCH_DIR": str(tmp_path)}
    assert debugger.launch("overflow", ranks=2, variables=watch).wait(PATIENCE) != 0
    [dump] = tmp_path.glob("*/report.json")
    report = json.loads(dump.read_text())
    assert (report["rank"], report["step"], report["node"]) == (1, 7, "head/scale")
    assert np.array_equal(np.load(dump.with_name(report["tensors"][0]["file"])), exponent)


def test_rank_0_is_on_show_even_if_it_attaches_last(debugger: Debugger) -> None:
    page, has_attached = debugger.page, False

    def hide_rank_0(route: Route) -> None:
        state = route.fetch().json()
        state["ranks"] = [it for it in state["ranks"] if it["rank"] or has_attached]
        route.fulfill(json=state)

    page.route("**/api/state", hide_rank_0)
    debugger.launch("overflow", ranks=2, variables=debugger.variables)
    expect(page.locator("#ranks button b")).to_have_text(["rank 1"])
    has_attached = True
    expect(page.locator("#ranks button")).to_have_count(2)
    page.unroute_all(behavior="wait")
    expect(page.locator("#graph-status")).to_contain_text("on show")
    debugger.find("head/mean_weights")
    debugger.shows("rank 0, step 0")


def test_ranks_step_together_by_step_and_by_node(debugger: Debugger) -> None:
    page = debugger.page
    job = debugger.start("overflow", ranks=2)
    debugger.step(3, to=3)
    debugger.find("head/mean_weights")
    page.get_by_label("Compare with").select_option(label="Against rank 1")
    expect(page.locator("#difference")).to_have_text("All elements are equal.")
    page.get_by_label("Compare with").select_option(label="Against the last step")
    expect(page.locator("#statistics")).to_contain_text("rank 0, step 2")
    expect(page.locator("#difference")).to_contain_text("elements differ")

    debugger.find("backbone")
    debugger.press("Run to here")
    debugger.says("Paused in step 4")
    places = page.locator("#ranks button span")
    expect(places).to_have_text(["paused · step 4 · backbone"] * 2)
    page.keyboard.press("n")
    expect(places).to_have_text([re.compile("paused · step 4 · head/matmul")] * 2)
    expect(page.locator("#node h2")).to_contain_text("head/matmul")
    debugger.shows("rank 0, step 4")

    debugger.find("backbone")
    page.get_by_role("button", name="Run to here").dblclick()
    expect(places).to_have_text(["paused · step 5 · backbone"] * 2)
    notices = page.locator("#notices")
    expect(notices).to_have_text(
        "backbone had already run in step 4, so the job went on to step 5."
    )

    page.keyboard.press("r")
    assert job.wait(PATIENCE) == 0
    expect(places).to_have_text(["finished · step 10"] * 2)
    debugger.says("The job finished, after step 10")
    expect(notices).to_contain_text("no watchpoint, so nothing was checked. Add one")
