"""Debian's Chromium, driven by Playwright. A test module imports both fixtures.

The browser lasts for one module, since Playwright's event loop and pytest-asyncio's cannot share a thread.
"""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def chromium(*addresses):
    """A browser in which only this host's own names and these addresses resolve, so it cannot call home."""
    program = shutil.which("chromium")
    assert program, "Chromium is missing; scripts/test installs it"
    reached = ", ".join(f"EXCLUDE {each}" for each in ("127.*", "localhost", *addresses))
    rules = f"--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, {reached}"
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=["--no-proxy-server", rules])
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A page with no cookies and no history."""
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        yield context.new_page()
