"""The console in Chromium."""

import re

import pytest
from playwright.sync_api import expect
from support.asking import kinds, pending
from support.browser import browser, page  # noqa: F401
from support.serving import serve
from support.waiting import until

from torpor import Sandbox

pytestmark = pytest.mark.slow

expect.set_options(timeout=60_000)

MARKUP = "<img src=x onerror=alert(1)></script>"


@pytest.fixture
def tab(page):  # noqa: F811
    """A page that fails its test on a script error, a breach of the policy, or a call elsewhere."""
    faults, servers = [], set()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on(
        "console", lambda line: re.search("Content Security|Trusted", line.text) and faults.append(line.text)
    )
    page.on("request", lambda request: servers.add(request.url.removeprefix("blob:").split("/")[2]))
    yield page
    assert (faults, len(servers)) == ([], 1)


def sign_in(home, tab, *arguments):
    tab.goto(url := home.json("open", *arguments)["url"])
    expect(button(tab, "Sign out")).to_be_visible()
    return url


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def go(tab, name):
    tab.get_by_role("link", name=name, exact=True).click()


def test_the_inbox_is_live_and_shows_the_guests_words_as_text(home, sandbox, tab):
    url = sign_in(home, tab)
    assert "code=" not in tab.url
    expect(tab.get_by_text("Nothing is waiting for you")).to_be_visible()
    sandbox.files.write("plan", f"{MARKUP}\r\nsafe\u202egnp.exe")
    process = sandbox.spawn(
        f"echo 'printed {MARKUP}' >&2; torpor ask 'Run {MARKUP}?' --guard plan -- echo '{MARKUP}'"
    )
    pending(sandbox)
    card = tab.get_by_role("article")
    expect(card.get_by_role("heading", level=2)).to_have_text(f"Run {MARKUP}?")
    expect(card.get_by_label("Command")).to_have_text(f"echo '{MARKUP}'")
    expect(card.get_by_label("/home/user/plan")).to_have_text(f"{MARKUP} safeU+202Egnp.exe")
    expect(card.get_by_label("Recent output")).to_contain_text(f"printed {MARKUP}")
    assert (card.locator("img").count(), sandbox.info().state) == (0, "sleeping")

    card.get_by_label("Comment").fill("looks right")
    other = Sandbox.create().ask("Another?")
    expect(card).to_have_count(2)
    tab.keyboard.press("Tab")
    tab.keyboard.press("Tab")
    tab.keyboard.press("Enter")
    expect(card.first).to_contain_text("Approved by local")
    assert process.wait(60).stdout == f"looks right\n{MARKUP}\n"
    other.deny()
    expect(card.last).to_contain_text("Denied by local")

    sessions = [tab.evaluate("() => localStorage.session")]
    sign_in(home, tab)
    until(lambda: tab.evaluate("() => localStorage.session") not in sessions)
    sessions.append(tab.evaluate("() => localStorage.session"))
    button(tab, "Sign out").click()
    expect(tab.get_by_role("heading", name="Sign in")).to_be_visible()
    whoami = url.partition("/console")[0] + "/v1/whoami"
    for session in sessions:
        assert tab.request.get(whoami, headers={"authorization": f"Bearer {session}"}).status == 401
    tab.goto(url)
    expect(tab.get_by_role("alert")).to_contain_text("invalid_link")


def test_a_link_on_a_phone(sandbox, tab):
    sandbox.files.write("plan", "x" * 3000)
    asked = sandbox.ask("Y" * 300, guard=["plan"], action={"long": "z" * 300})
    tab.set_viewport_size({"width": 360, "height": 740})
    tab.goto(asked.url)
    expect(button(tab, "Deny")).to_be_visible()
    assert tab.evaluate("() => document.documentElement.scrollWidth") == 360
    colours = set()
    for scheme in ("light", "dark"):
        tab.emulate_media(color_scheme=scheme)
        colours.add(tab.evaluate("() => getComputedStyle(document.body).backgroundColor"))
    assert (len(colours), asked.refresh().status) == (2, "pending")
    tab.get_by_label("Your name").fill("Ada")
    button(tab, "Deny").click()
    expect(tab.get_by_text("Denied by Ada (by link)")).to_be_visible()
    assert asked.refresh().status == "denied"
    tab.goto(asked.url + "x")
    expect(tab.get_by_role("alert")).to_contain_text("invalid_link")


def test_browsing_wakes_nothing(home, tab):
    sandbox = Sandbox.create(name="dozer", labels={"note": MARKUP})
    sandbox.files.write("notes.html", MARKUP)
    next(sandbox.spawn("echo step $((40 + 1)); sleep 600").output())
    sandbox.sleep(tier="disk")
    sign_in(home, tab)
    tab.keyboard.type("gs")
    expect(tab.get_by_role("row", name="dozer")).to_contain_text("sleeping · disk")
    go(tab, "dozer")
    expect(tab.get_by_label("Timeline")).to_contain_text("Saved by resting")
    go(tab, "Processes")
    expect(tab.get_by_label("Output")).to_have_text("step 41")
    go(tab, "Events")
    expect(tab.get_by_role("cell", name="slept")).to_be_visible()
    for name in ("Terminal", "Files"):
        go(tab, name)
        expect(tab.get_by_text(f"Its {name.lower()} can be used once it runs")).to_be_visible()
    assert kinds(sandbox)[-1] == "slept"

    button(tab, "Wake").last.click()
    button(tab, "notes.html").click()
    expect(tab.get_by_label("notes.html")).to_have_text(MARKUP)
    with tab.expect_download() as download:
        button(tab, "Download").click()
    assert download.value.path().read_text() == MARKUP


def test_the_terminal_reattaches_after_a_sleep_and_a_reload(home, sandbox, tab):
    sign_in(home, tab, sandbox.id)
    go(tab, "Terminal")
    screen = tab.locator(".xterm-rows")

    def enter(line, expected):
        screen.click(force=True)
        tab.keyboard.insert_text(line)
        tab.keyboard.press("Enter")
        expect(screen).to_contain_text(expected)

    expect(screen).to_contain_text("$")
    enter(r"x=$((6 * 7)); printf '\033[38;2;1;2;3mset %s\033[0m\n' $x", "set 42")
    sandbox.sleep(tier="disk")
    expect(tab.get_by_text("This sandbox is sleeping")).to_be_visible()
    button(tab, "Wake").last.click()
    expect(screen).to_be_visible()
    enter("echo still $x", "still 42")
    tab.route("**/stdin*", lambda route: route.fulfill(status=429, headers={"retry-after": "1"}), times=1)
    enter("echo refused $x", "refused 42")  # the rate limit loses no typing
    tab.reload()
    expect(screen).to_contain_text("set 42")
    enter("exit", "exit")
    expect(button(tab, "Open a shell")).to_be_visible()


def test_the_tree_rolls_back_forks_and_promotes(home, sandbox, tab):
    sandbox.files.write("f", "one")
    sandbox.checkpoint("first")
    sandbox.files.write("f", "two")
    sign_in(home, tab, sandbox.id)
    button(tab, "Roll back to first").click()
    button(tab.get_by_role("dialog"), "Roll back").click()
    expect(tab.get_by_text("Before a rollback")).to_be_visible()
    assert sandbox.files.read("f") == b"one"

    button(tab, "Fork").click()
    expect(tab.get_by_text("A fork", exact=True)).to_be_visible()
    (fork,) = [each for each in Sandbox.list() if each.last_info.source_id == sandbox.id]
    expect(tab.locator(".tree circle")).to_have_count(5)
    fork.files.write("f", "three")
    button(tab, f"Promote {fork.id}").click()
    button(tab.get_by_role("dialog"), "Promote").click()
    until(lambda: fork.info().state == "terminated")
    assert sandbox.files.read("f") == b"three"


def test_a_reviewers_key_and_a_server_that_goes_away(new_home, tab):
    home = new_home()
    with serve(home) as server:
        sandbox = Sandbox.create()
        tab.goto(f"{server.url}/console/#/sandboxes/{sandbox.id}")
        for key in ("torpor_wrong", server.key("reviewer", name="ada")):
            tab.get_by_label("API key").fill(key)
            tab.keyboard.press("Enter")
            expect(tab.get_by_text("ada · reviewer").or_(tab.get_by_role("alert"))).to_be_visible()
        expect(tab.get_by_text("This sandbox", exact=True)).to_be_visible()
        assert tab.get_by_role("main").get_by_role("button").count() == 0
        assert key not in tab.evaluate("() => JSON.stringify(localStorage)")
        home.cli("key", "revoke", "ada")
        expect(tab.get_by_role("heading", name="Sign in")).to_be_visible()
        tab.get_by_label("API key").fill(server.key())
        tab.keyboard.press("Enter")
        expect(button(tab, "Terminate")).to_be_visible()
    expect(tab.get_by_role("alert")).to_contain_text("connection_lost")
