"""A browser, `rankwise debug` and jobs.

PROGRAMS is cargo's folder with the command and the examples. The browser is the Firefox that
FIREFOX names, or else the Chromium on PATH.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import Browser, Page, expect, sync_playwright

# Only a hang takes this long.
PATIENCE = 100
FIREFOX = os.environ.get("FIREFOX")
# Neither browser may look up a name, or call home.
QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
QUIET_FIREFOX = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
    "browser.region.update.enabled": False,
    "app.normandy.enabled": False,
    "toolkit.telemetry.enabled": False,
}

expect.set_options(timeout=1000 * PATIENCE)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "firefox: CI runs it in Firefox too")
    config.addinivalue_line("markers", "hosts: it needs the hosts that xtask makes")
    config.addinivalue_line("markers", "torch: it needs the PyTorch that TORCH_PYTHON has")


class Debugger:
    """The command, the page that shows it, and the jobs that are attached."""

    def __init__(self, page: Page) -> None:
        self.page = page
        self.programs = Path(os.environ["PROGRAMS"])
        self.processes: list[subprocess.Popen[str]] = []

    def serve(self, *options: str, port: str = "0", **variables: str) -> None:
        command = [self.programs / "rankwise", "debug", "--port=0", f"--http-port={port}", *options]
        environment = os.environ | variables
        self.server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        self.processes.append(self.server)
        self.link = self.server.stdout.readline().split()[1]
        self.variables = dict(it.split("=") for it in self.server.stdout.readline().split()[1:])

    def launch(
        self, example: str, *arguments: str, ranks: int, variables: dict[str, str]
    ) -> subprocess.Popen[str]:
        launcher = [self.programs / "rankwise", "run", "-n", str(ranks), "--"]
        command = [*launcher, self.programs / "examples" / example, *arguments]
        self.processes.append(subprocess.Popen(command, env=os.environ | variables, text=True))
        return self.processes[-1]

    def start(self, example: str, *arguments: str, ranks: int = 1) -> subprocess.Popen[str]:
        """Attaches a job, and waits until the page has its graph."""
        job = self.launch(example, *arguments, ranks=ranks, variables=self.variables)
        self.says("Paused before step 1")
        expect(self.page.locator("#graph-status")).to_contain_text("on show")
        return job

    def says(self, status: str | re.Pattern[str]) -> None:
        expect(self.page.locator("#status")).to_have_text(status)

    def press(self, name: str) -> None:
        self.page.get_by_role("button", name=name, exact=True).click()

    def type(self, label: str, text: str) -> None:
        """In Firefox, Playwright's `fill` appends to what is there."""
        self.page.get_by_label(label).press("ControlOrMeta+a")
        self.page.keyboard.type(text)

    def step(self, count: int, to: int) -> None:
        self.type("Number of steps", str(count))
        self.press("Step")
        self.says(f"Paused after step {to}")

    def find(self, name: str) -> None:
        self.type("Find a node", name)
        self.page.keyboard.press("Enter")
        expect(self.page.locator("#node h2")).to_have_text(name)

    def shows(self, caption: str) -> None:
        expect(self.page.locator("#caption")).to_contain_text(caption)

    def download(self) -> np.ndarray:
        with self.page.expect_download() as started:
            self.press("Download .npy")
        return np.load(started.value.path())

    def pid(self, rank: int) -> int:
        title = self.page.locator("#ranks button").nth(rank).get_attribute("title")
        return int(re.search(r"pid (\d+)", title)[1])

    def run_to_the_overflow(self) -> None:
        self.press("Watch every node for NaN and infinity")
        expect(self.page.locator(".watchpoint")).to_have_count(1)
        self.press("Run")
        self.says("Paused by a hit in step 7")
        self.shows("rank 1, step 7")

    def photograph(self, name: str) -> None:
        """Saves a screenshot in the folder SCREENSHOTS, if that is set."""
        # To take one in Firefox, Playwright would break the page's content security policy.
        if (folder := os.environ.get("SCREENSHOTS")) and not FIREFOX:
            self.page.screenshot(path=Path(folder, f"{name}.png"))

    def close(self) -> None:
        for process in reversed(self.processes):
            process.terminate()
            process.wait(PATIENCE)


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        if FIREFOX:
            yield playwright.firefox.launch(
                channel="moz-firefox", executable_path=FIREFOX, firefox_user_prefs=QUIET_FIREFOX
            )
        else:
            chromium = shutil.which("chromium")
            yield playwright.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM)


@pytest.fixture
def unstarted(browser: Browser, request: pytest.FixtureRequest) -> Iterator[Debugger]:
    """Fails a test in which the page throws, or breaks its content security policy."""
    page = browser.new_context(viewport={"width": 1440, "height": 900}).new_page()
    page.set_default_timeout(1000 * PATIENCE)
    errors: list[str] = []
    page.on("pageerror", lambda error: errors.append(error.stack or error.message))
    # The browser also logs each request that the server refuses.
    page.on("console", lambda it: "Failed to load resource" in it.text or errors.append(it.text))
    debugger = Debugger(page)
    yield debugger
    debugger.photograph(request.node.name)
    page.context.close()
    debugger.close()
    assert errors == []


@pytest.fixture
def debugger(unstarted: Debugger) -> Debugger:
    unstarted.serve()
    unstarted.page.goto(unstarted.link)
    unstarted.says("Waiting for a job")
    return unstarted
