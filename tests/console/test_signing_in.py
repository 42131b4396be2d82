"""Sessions, roles, and a server that goes away."""

from playwright.sync_api import expect
from support.console import button, sign_in
from support.serving import serve
from support.waiting import until

from torpor import Sandbox


def test_a_link_works_once_and_signing_out_ends_the_session(home, tab):
    url = sign_in(home, tab)
    assert "code=" not in tab.url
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
