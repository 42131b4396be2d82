"""Debian's Chromium, driven by Playwright. A test module imports both fixtures.

The browser lasts for one module, since Playwright's event loop and pytest-asyncio's cannot share a thread.
"""

import shutil

import pytest
from playwright.sync_api import sync_playwright

# No name but this host's own resolves, so the browser cannot call home.
_ARGUMENTS = [
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.*, EXCLUDE localhost",
]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "Chromium is missing; scripts/test installs it"
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=_ARGUMENTS)
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """A page with no cookies and no history."""
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        yield context.new_page()
