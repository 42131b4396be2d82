"""What an approval's card shows is what is approved."""

import random

from egress.servers import Web
from playwright.sync_api import expect
from support.asking import kinds, pending
from support.console import MARKUP, button, downloaded, go, sign_in

from torpor import Sandbox

PATCH = """\
--- a/schema.sql
+++ b/schema.sql
@@ -7,3 +7,3 @@
 BEGIN;
--- keep the users
+++ DROP TABLE users;
 COMMIT;
"""


def test_the_inbox_is_live_and_shows_the_guests_words_as_text(home, sandbox, tab):
    sign_in(home, tab)
    expect(tab.get_by_text("Nothing is waiting for you")).to_be_visible()
    sandbox.files.write("plan", f"{MARKUP}\nsafe\u202egnp.exe")
    process = sandbox.spawn(
        f"echo 'printed {MARKUP}' >&2; torpor ask 'Run {MARKUP}?' --guard plan -- echo '{MARKUP}'"
    )
    pending(sandbox)
    card = tab.get_by_role("article")
    expect(card.get_by_role("heading", level=2)).to_have_text(f"Run {MARKUP}?")
    expect(card.get_by_label("Command")).to_have_text(f"echo '{MARKUP}'")
    expect(card.get_by_label("/home/user/plan", exact=True)).to_have_text(f"{MARKUP} safeU+202Egnp.exe")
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


def test_every_value_is_shown_as_it_was_asked(sandbox, tab):
    action = (
        '{"user":1234567890123456789,"2":[1.10,1e2,-0,{}],"1":0.10000000000000000001,"1":"a, \\"[\\u202e"}'
    )
    command = ["rm", "a\u00a0b", "c\u200dd\u3164\U000e0041", "e\r\n", "א", "ב", "👩‍💻"]
    sandbox.spawn(["torpor", "ask", "Delete\u2066?", "--action", action, "--", *command])
    tab.goto((asked := pending(sandbox)).url)
    assert tab.get_by_label("Action").text_content().splitlines() == [
        "{",
        '  "user": 1234567890123456789,',
        *('  "2": [', "    1.10,", "    1e2,", "    -0,", "    {}", "  ],"),
        '  "1": 0.10000000000000000001,',
        '  "1": "a, \\"[U+202E"',
        "}",
    ]
    shown = tab.get_by_label("Command")
    assert shown.text_content() == "rm 'aU+00A0b' 'cU+200DdU+3164U+E0041' 'eU+000D\n' 'א' 'ב' '👩‍💻'"
    first, second = (word.bounding_box()["x"] for word in shown.locator("bdi").all())
    assert first < second  # left alone, right-to-left words change places
    expect(tab.get_by_role("note")).to_contain_text("The command has 5 hidden characters")
    expect(tab.get_by_role("heading", level=2)).to_have_text("DeleteU+2066?")
    tab.get_by_label("Your name").fill("A\u202eda")
    button(tab, "Deny").click()
    expect(tab.get_by_role("status")).to_contain_text("Denied by AU+202Eda")
    assert asked.refresh().status == "denied"


def test_every_guarded_file_can_be_read_and_what_is_not_shown_is_said(home, sandbox, tab):
    files = {
        "nul.sql": b"SELECT 1; -- \0\nDROP TABLE users;",
        "fix.patch": ("\ufeff" + PATCH.replace("\n", "\r\n")).encode(),
        "long.sql": b"SELECT 1;" + b"\n" * 300 + b"DROP TABLE users;",
        "latin.txt": b"caf\xe9",
        "noise.bin": random.Random(1).randbytes(50_000),
        "big.txt": b"0123456789abcde\n" * 70_000 + b"the end",
    }
    for name, content in files.items():
        sandbox.files.write(name, content)
    sandbox.ask("Apply?", guard=list(files))
    sign_in(home, tab)

    def box(name):
        return tab.get_by_label(f"/home/user/{name}", exact=True)

    expect(box("nul.sql")).to_have_text("SELECT 1; -- U+0000 DROP TABLE users;")
    expect(box("fix.patch").locator(".removed")).to_have_text(["--- keep the users"])
    expect(box("fix.patch").locator(".added")).to_have_text(["+++ DROP TABLE users;"])
    expect(box("fix.patch").locator(".added")).to_have_attribute("data-new", "8")
    assert box("fix.patch").text_content() == PATCH
    expect(tab.get_by_text("+1 −1 · BOM · CRLF")).to_be_visible()

    note = tab.get_by_role("note")
    for said in (
        "nul.sql has 1 hidden character",
        "long.sql goes on below",
        "latin.txt is folded",
        "latin.txt has bytes that are not UTF-8",
        "noise.bin is not shown",
        "big.txt is cut short: only the first 1 MiB of 1.1 MiB",
    ):
        expect(note).to_contain_text(said)
    box("long.sql").press("End")
    for name in ("latin.txt", "noise.bin", "big.txt"):
        tab.locator("summary", has_text=name).click()
    expect(box("latin.txt")).to_have_text("caf\\xe9")
    for settled in ("fix.patch", "long.sql", "folded"):
        expect(note).not_to_contain_text(settled)

    for name in ("nul.sql", "noise.bin", "big.txt"):
        assert downloaded(tab, f"Download: /home/user/{name}") == files[name]
    assert downloaded(tab, "Download its start: /home/user/big.txt") == files["big.txt"][: 1 << 20]
    assert kinds(sandbox)[-1] == "slept"


def test_a_comment_is_never_lost(home, sandbox, tab, phone):
    asked = sandbox.ask("Ship?", expires_in="1h")
    sign_in(home, tab)
    card = tab.get_by_role("article")
    expect(card).to_contain_text("expires in")
    card.get_by_label("Comment").fill("half a thought")
    go(tab, "Sandboxes")
    tab.go_back()
    tab.reload()
    expect(card.get_by_label("Comment")).to_have_value("half a thought")

    phone.route("**/*brief=true", lambda route: route.abort())  # so that its card goes out of date
    phone.goto(asked.url)
    phone.get_by_label("Comment").fill("only after the backup")
    asked.approve("go")
    button(phone, "Approve").click()
    for page, comment in ((phone, "only after the backup"), (tab, "half a thought")):
        unsent = page.get_by_role("article").get_by_role("alert")
        expect(unsent).to_contain_text(f"Your comment was not sent, since local decided first.{comment}")
    assert asked.refresh().comment == "go"
    expect(card).not_to_contain_text("expire")
    button(tab, "Discard it").click()
    assert not tab.evaluate("() => Object.keys(localStorage).some((key) => key.startsWith('draft'))")


def test_a_held_connection(home, tab, tmp_path):
    (tmp_path / "hello").write_text("hello")
    sandbox = Sandbox.create(egress=[], unlisted="ask")
    sign_in(home, tab)
    with Web(folder=tmp_path) as web:
        target = f"host.torpor.internal:{web.port}"
        for answer, said, printed in (
            ("Deny", "Denied", ""),
            ("Allow once", "Approved", "hello"),
            ("Allow always", "Allowed always", "hello"),
        ):
            assert sandbox.info().egress == []
            process = sandbox.spawn(f"curl -sf http://{target}/hello")
            card = tab.get_by_label(f"Approval {pending(sandbox).id}")
            expect(card.get_by_role("heading", level=2)).to_have_text(f"Allow a connection to {target}?")
            button(card, answer).click()
            expect(card.get_by_role("status")).to_contain_text(f"{said} by local")
            assert process.wait(60).stdout == printed
    assert target in sandbox.info().egress
