"""The graph, the watchpoints and the tensor, on a job whose input is step * arange(4000)."""

import re

import numpy as np
import pytest
from conftest import Debugger
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>&amp;"


@pytest.mark.firefox
def test_a_tensor_in_every_view(debugger: Debugger) -> None:
    page = debugger.page
    debugger.start("deep")
    debugger.step(2, to=2)
    debugger.find("x")
    debugger.shows("f32[100, 40]rank 0, step 2")
    x = 2 * np.arange(4000, dtype=np.float32).reshape(100, 40)
    assert np.array_equal(debugger.download(), x)
    statistics = ["0", "7998", "3999", f"{x.std(ddof=1):.5g}", "4,000", "0.025%", "0", "0"]
    expect(page.locator("#statistics dd")).to_have_text(statistics)
    titles = page.locator(".bars span").evaluate_all("bars => bars.map(bar => bar.title)")
    assert [int(it.split(": ")[1]) for it in titles] == list(np.histogram(x, 48)[0])
    debugger.press("Show magnitudes")
    expect(page.locator(".bars span").last).to_have_attribute("title", "4096 to 8192: 1,952")

    heat_map, cells = page.get_by_label("Heat map"), page.locator("#table tbody td")
    pixels = "it => [...it.getContext('2d').getImageData(0, 0, 40, 100).data]"
    opacity = np.reshape(heat_map.evaluate(pixels), (100, 40, 4))[..., 3]
    assert np.allclose(opacity, 255 * x / x.max(), atol=1)
    box = heat_map.bounding_box()
    heat_map.click(position={"x": box["width"] * 10.5 / 40, "y": box["height"] * 70.5 / 100})
    expect(cells.first).to_have_text(str(x[70, 10]))
    page.get_by_label("Earlier rows").click()
    expect(cells.first).to_have_text(str(x[6, 10]))

    def cut(text: str) -> None:
        debugger.type("Slice", text)
        page.keyboard.press("Enter")

    cut("100")
    expect(page.locator("#slice-error")).to_have_text("Index 100 is outside an axis of 100.")
    cut("-2:, 1:8:3")
    expect(cells).to_have_text([str(it) for it in x[-2:, 1:8:3].flat])
    page.get_by_label("Compare with").select_option(label="Against the last step")
    expect(page.locator("#difference")).to_have_text("3,999 of 4,000 elements differ.")
    expect(cells).to_have_text([str(it) for it in (x / 2)[-2:, 1:8:3].flat])
    debugger.step(1, to=3)
    debugger.shows("rank 0, step 3")
    expect(page.get_by_label("Slice")).to_have_value("-2:, 1:8:3")
    debugger.find("stage0/block7/output")
    expect(page.get_by_label("Slice")).to_have_value("")
    expect(cells).to_have_count(64 * 32)


def test_watchpoints_are_made_changed_and_deleted(debugger: Debugger) -> None:
    page = debugger.page
    debugger.start("deep")
    debugger.find("x")
    debugger.press("Watch…")
    expect(page.locator("#condition option")).to_have_count(22)
    page.get_by_label("Condition").select_option(label="Too large")
    debugger.press("Save")
    expect(page.locator("#editor-error")).to_have_text('"Too large" needs a threshold.')
    page.get_by_label("max >").fill("15000")
    debugger.photograph("editor")
    debugger.press("Save")
    expect(page.locator("#watchpoint-list")).to_contain_text("max > 15000 · x")
    debugger.press("Run")
    debugger.says("Paused by a hit in step 4")
    expect(page.locator("#verdict")).to_contain_text("max 15996 > 15000")

    page.locator(".watchpoint").click()
    page.get_by_label("Condition").select_option(label="Mean above")
    page.get_by_label("threshold").fill("1")
    debugger.press("Save")
    expect(page.locator(".watchpoint b")).to_have_text(["Mean above"])
    debugger.press("Recheck")
    expect(page.locator("#hit-list li").nth(1)).to_contain_text("Mean above 1: 7998")

    page.get_by_label("Delete Mean above").click()
    debugger.press("Clear")
    expect(page.locator("#watchpoint-list li, #hit-list li")).to_have_count(0)
    debugger.press("Run")
    expect(page.locator("#status")).to_have_text(re.compile(r"Running step \d\d"))
    expect(page.locator("#notices")).to_contain_text("No watchpoint is set")
    debugger.press("Pause")
    expect(page.locator("#status")).to_contain_text("Paused after step")


@pytest.mark.parametrize("shape", ["scoped", "flat"])
def test_ten_thousand_nodes(debugger: Debugger, shape: str) -> None:
    page = debugger.page
    debugger.start("deep", "--blocks", "2000", *["--flat"] * (shape == "flat"))
    status, chosen = page.locator("#graph-status"), page.locator("#node h2")
    expect(status).to_contain_text(f"10,001 nodes, {'10,001' if shape == 'flat' else 41} on show")
    debugger.photograph(f"{shape}-start")
    scope = "" if shape == "flat" else "stage24/block1234/"
    debugger.find(f"{scope}weights1234")
    debugger.shows("f32[40, 40]")
    page.keyboard.press("ArrowDown")
    expect(chosen).to_contain_text(f"{scope}matmul")
    # The search has put the node at the middle.
    page.locator("#canvas").click()
    expect(chosen).to_have_text(f"{scope}weights1234")
    debugger.photograph(f"{shape}-found")
    if scope:
        expect(status).to_contain_text("94 on show")
        page.keyboard.press("Backspace")
        expect(chosen).to_have_text(scope)
        expect(status).to_contain_text("90 on show")
        debugger.press("Unfold all")
        expect(status).to_contain_text("10,001 on show")
    debugger.press("Fit")
    page.keyboard.press("/")
    page.get_by_label("Find a node").fill("deep.rs matmul")
    expect(page.locator("#matches")).to_contain_text("2,000 matches")


# A graph of this shape, its layout, and what is wrong with that.
LAYOUT = """async (shape) => {
  const { Model } = await import("./graph/model.js");
  const { makeScene } = await import("./graph/scene.js");
  let seed = 1;
  const below = (limit) => (seed = (seed * 48271) % 2147483647) % limit;
  const inputs = {
    loose: () => [],
    star: (at) => (at < 9999 ? [] : [...Array(at).keys()]),
    fan: (at) => (at ? [0] : []),
    tangle: (at) => (at ? [below(at), Math.max(0, at - 1 - below(50))] : []),
    mirror: (at) => (at > 5000 ? [at - 1, 9999 - at] : at ? [at - 1] : []),
  }[shape];
  const nodes = Array.from({ length: 10000 }, (_, at) => (
    { name: `n${at}`, op: "add", inputs: inputs(at), outputs: [], frames: [] }));
  const model = new Model("", nodes);
  const { items, links } = makeScene(model);
  const rows = items.toSorted((a, b) => a.y - b.y || a.x - b.x);
  const overlaps = (it, at) => rows[at + 1]?.y === it.y && !(it.x + it.width < rows[at + 1].x);
  return {
    boxes: items.filter((it) => Number.isFinite(it.x + it.y)).length,
    overlaps: rows.filter(overlaps).length,
    upwards: links.filter(({ from, to }) => from.y >= to.y).length,
    isLine: model.root.width > 100 * model.root.height,
  };
}"""


def test_awkward_graphs_are_laid_out_in_layers(debugger: Debugger) -> None:
    for shape in ["loose", "star", "fan", "tangle", "mirror"]:
        found = debugger.page.evaluate(LAYOUT, shape)
        assert found == {"boxes": 10000, "overlaps": 0, "upwards": 0, "isLine": False}, shape


@pytest.mark.firefox
def test_names_are_text(debugger: Debugger) -> None:
    page = debugger.page
    debugger.start("deep", "--blocks", "1", "--flat", "--name", MARKUP)
    debugger.find(MARKUP)
    debugger.press("Watch…")
    page.get_by_label("Condition").select_option(label="Maximum above")
    page.get_by_label("threshold").fill("0")
    debugger.press("Save")
    expect(page.locator("#watchpoint-list")).to_contain_text(MARKUP)
    debugger.press("Run")
    for panel in ["#verdict", "#hit-list", "#ranks", "#node", "#matches"]:
        expect(page.locator(panel)).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)
    expect(page).to_have_title("Paused by a hit in step 1 · rankwise debug")


def test_a_token_comes_with_the_link(unstarted: Debugger) -> None:
    page = unstarted.page
    unstarted.serve(RANKWISE_DEBUGGER_TOKEN="0123456789abcdef")
    bare = unstarted.link.split("#")[0]
    page.goto(bare)
    expect(page.locator("#status")).to_contain_text("needs its token")
    page.goto(unstarted.link)
    unstarted.start("deep")
    assert page.url == bare
    unstarted.server.terminate()
    unstarted.says("The debugger's server does not answer.")
