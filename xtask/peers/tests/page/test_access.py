"""The page on a narrow screen, by keyboard, and for weak eyes."""

import pytest
from conftest import Debugger
from playwright.sync_api import expect
from test_health import straggling


@pytest.mark.firefox
def test_a_narrow_screen_and_the_keyboard(debugger: Debugger) -> None:
    page = debugger.page
    page.set_viewport_size({"width": 400, "height": 800})
    debugger.start("overflow", ranks=2)
    page.locator("#watch-non-finite").press("Enter")
    expect(page.locator("#watchpoints")).to_be_focused()
    expect(page.locator(".watchpoint")).to_have_count(1)
    page.locator("#run").press("Enter")
    debugger.says("Paused by a hit in step 7")
    expect(page.locator("#run")).to_be_focused()
    for part in ["#run", "#verdict", "#statistics dl"]:
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") <= 400

    debugger.step(1, to=7)
    hits = page.locator(".hit")
    expect(hits.nth(10)).to_be_attached()
    page.locator("#clear-hits").press("Tab")
    expect(hits.first).to_be_focused()
    for key in ["ArrowDown", "Enter"]:
        page.keyboard.press(key)
    expect(hits.nth(1)).to_have_attribute("aria-current", "true")
    expect(hits.nth(1)).to_be_focused()
    expect(page.locator("#statistics dl")).to_be_in_viewport()
    page.keyboard.press("Tab")
    expect(page.get_by_label("Find a node")).to_be_focused()

    page.locator("#canvas").hover()
    before = page.evaluate("scrollY")
    page.mouse.wheel(0, -200)
    scrolled = "(before) => new Promise(function check(done) {"
    scrolled += "scrollY < before ? done() : setTimeout(check, 20, done); })"
    page.evaluate(scrolled, before)


# Each piece of text with less than WCAG's 4.5:1, in elements, in placeholders and on the canvas.
FAINT = """async () => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (layers) => {
    for (const colour of layers) {
      pen.fillStyle = colour;
      pen.fillRect(0, 0, 1, 1);
    }
    const linear = (it) => (it <= 10 ? it / 255 / 12.92 : ((it / 255 + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...pen.getImageData(0, 0, 1, 1).data].map(linear);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const around = (it) => (it ? [...around(it.parentElement), getComputedStyle(it)] : []);
  const [faint, seen] = [new Set(), new Set()];
  const judge = (text, element, colour, ...under) => {
    const styles = around(element);
    const layers = [...styles.map((it) => it.backgroundColor), ...under];
    const [a, b] = [luminance(layers) + 0.05, luminance([...layers, colour]) + 0.05];
    const ratio = Math.max(a / b, b / a);
    seen.add(element.localName);
    if (ratio < 4.5 || styles.some((it) => it.opacity < 1)) faint.add(`${text}: ${ratio}`);
  };
  for (const it of document.body.querySelectorAll("*")) {
    const texts = [...it.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE);
    const text = texts.map((node) => node.data).join("").trim() || it.value;
    if (text) judge(text, it, getComputedStyle(it).color);
    if (it.placeholder) judge(it.placeholder, it, getComputedStyle(it, "::placeholder").color);
  }
  const context = document.querySelector("#canvas").getContext("2d");
  context.fillText = (text, x, y) => {
    const point = context.getTransform().transformPoint({ x, y });
    pen.clearRect(0, 0, 1, 1);
    pen.drawImage(context.canvas, -Math.round(point.x), -Math.round(point.y));
    const [red, green, blue, alpha] = pen.getImageData(0, 0, 1, 1).data;
    judge(text, context.canvas, context.fillStyle, `rgb(${red} ${green} ${blue} / ${alpha / 255})`);
  };
  document.querySelector("#fit").click();
  await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
  delete context.fillText;
  return { faint: [...faint], hasCanvas: seen.has("canvas") };
}"""


def test_all_text_has_contrast_in_both_schemes(debugger: Debugger) -> None:
    page = debugger.page
    answer = [straggling(rank, slow=1) for rank in range(2)]
    page.route("**/api/health", lambda route: route.fulfill(json=answer))

    def check(has_graph: bool = True) -> None:
        for scheme in ["dark", "light"]:
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(FAINT) == {"faint": [], "hasCanvas": has_graph}, scheme

    check(has_graph=False)
    debugger.start("overflow", ranks=2)
    debugger.run_to_the_overflow()
    expect(page.locator("#table td.bad").first).to_be_visible()
    check()
    debugger.launch("deep", "--steps", "1", ranks=1, variables=debugger.variables)
    page.locator("#health summary").click()
    page.get_by_label("Compare with").select_option(label="Against rank 0")
    page.get_by_label("Slice").fill("99")
    page.keyboard.press("Enter")
    debugger.press("Fold all")
    page.get_by_label("Find a node").fill("head")
    for part in ["#notices p", ".plot", "#difference", "#slice-error"]:
        expect(page.locator(part).first).to_be_visible()
    check()
