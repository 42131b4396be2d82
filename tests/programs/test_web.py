"""A dev server and a browser go on from state that is only in memory. See docs/programs.md."""

import itertools
import json

import pytest
from support.images import image
from support.programs import Dialogue, install_vite, shell, survivors
from support.waiting import until

from torpor import Sandbox
from torpor.bench.node import NODE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# It never reconnects, so whatever it hears came through its first connection.
LISTENER = """
const socket = new WebSocket("ws://127.0.0.1:5173", "vite-hmr");
socket.onmessage = (event) => console.log(event.data);
socket.onclose = () => process.exit(1);
"""
FORM = """<form onsubmit="sent = `${first.value} ${last.value} ${secret}`; return false">
<input id="first" autofocus><input id="last"><button>Send</button></form>
<script>var secret = Math.random(), ticks = 0, sent; setInterval(() => ticks++, 50)</script>
"""
CHROMIUM = "chromium-headless-shell --no-sandbox --disable-gpu --remote-debugging-pipe 3<&0 4>&1 &> log"


@pytest.mark.long
def test_vite_keeps_its_watcher_and_its_websocket(sandbox):
    def edit(box, word):
        box.files.write("app/main.js", f"console.log('{word}'); import.meta.hot.accept()")

    install_vite(sandbox)
    edit(sandbox, "before")
    sandbox.files.write("listener.mjs", LISTENER)
    command = f"{NODE} node_modules/vite/bin/vite.js --host 127.0.0.1"
    Dialogue.start(sandbox, "vite", command, cwd="app").expect("ready in")
    fetch = "curl -fsS http://127.0.0.1:5173/main.js"
    assert "before" in shell(sandbox, fetch)  # only now is it in the module graph
    Dialogue.start(sandbox, "listener", f"{NODE} listener.mjs").expect('"connected"')

    for name, each in survivors(sandbox).items():
        listener = Dialogue(each, "listener")
        edit(each, f"in the {name}")
        listener.expect('"js-update".*"path":"/main.js"')
        assert f"in the {name}" in shell(each, fetch)


class Tab:
    """Speaks the DevTools protocol on the browser's pipe."""

    numbers = itertools.count(1)

    def __init__(self, browser, session=None):
        self.browser, self.session = browser, session

    def call(self, method, **params):
        request = {"id": (number := next(self.numbers)), "method": method, "params": params}
        request |= {"sessionId": self.session} if self.session else {}
        return json.loads(self.browser.ask(json.dumps(request), rf'(\{{"id":{number},.*?)\0', "\0"))["result"]

    def value(self, script):
        return self.call("Runtime.evaluate", expression=script, awaitPromise=True)["result"].get("value")

    def press(self, key, code, text=""):
        for kind in ("keyDown", "keyUp"):
            self.call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code, text=text)


@pytest.fixture(scope="module")
def chromium(shared_home):
    return image("chromium")


@pytest.mark.long
def test_chromium_keeps_its_page_and_a_half_filled_form(home, chromium):
    box = Sandbox.create(image=chromium, egress=[], memory_mb=2048)
    box.files.write("form.html", FORM)
    tab = Tab(Dialogue.start(box, "chromium", CHROMIUM))
    target = tab.call("Target.createTarget", url="file:///home/user/form.html")
    tab.session = tab.call("Target.attachToTarget", **target, flatten=True)["sessionId"]
    secret = until(lambda: tab.value("window.secret && (first.focus(), String(secret))"))
    tab.call("Input.insertText", text="Ada")
    box.files.remove("form.html")  # so that it cannot be loaded again

    for name, each in survivors(box).items():
        tab = Tab(Dialogue(each, "chromium"), tab.session)
        ticks = tab.value("ticks")
        until(lambda tab=tab, ticks=ticks: tab.value("ticks") > ticks)
        tab.press("Tab", 9)
        tab.call("Input.insertText", text=name)
        tab.press("Enter", 13, "\r")
        assert until(lambda tab=tab: tab.value("sent")) == f"Ada {name} {secret}"
        assert tab.call("Page.captureScreenshot")["data"].startswith("iVBORw0KGgo")  # a PNG
