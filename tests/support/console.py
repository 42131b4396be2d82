"""Finding one's way about the console."""

import contextlib
import re

from playwright.sync_api import expect

expect.set_options(timeout=60_000)

MARKUP = "<img src=x onerror=alert(1)></script>"
PHONE = {"width": 360, "height": 740}


@contextlib.contextmanager
def watched(browser, **options):
    """A new visitor's page. A script error or a breach of the policy in any of their tabs fails the test."""
    faults, servers = [], set()
    with browser.new_context(**options) as context:
        context.set_default_timeout(60_000)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("dialog", lambda dialog: faults.append(dialog.message))
        context.on(
            "console",
            lambda line: re.search("Content Security|Trusted", line.text) and faults.append(line.text),
        )
        context.on("request", lambda request: servers.add(request.url.removeprefix("blob:").split("/")[2]))
        yield context.new_page()
    assert (faults, len(servers)) == ([], 1)


def sign_in(home, tab, *arguments):
    tab.goto(url := home.json("open", *arguments)["url"])
    expect(button(tab, "Sign out")).to_be_visible()
    return url


def visit(tab, place):
    tab.goto(f"{tab.url.partition('#')[0]}#/{place}")


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def go(tab, name):
    tab.get_by_role("link", name=name, exact=True).click()


def downloaded(tab, name):
    with tab.expect_download() as download:
        button(tab, name).click()
    return download.value.path().read_bytes()


def fits(tab):
    """Whether the page needs no scrolling sideways."""
    return tab.evaluate("() => document.documentElement.scrollWidth") == tab.viewport_size["width"]
