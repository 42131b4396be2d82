"""The outbox, against a receiver on loopback."""

import base64
import hmac
import http.server
import json
import socket
import threading

import pytest
from support.waiting import refused, until

from torpor import Sandbox
from torpor.core.features.webhooks import WebhookSettings, sign

KEY = bytes(range(32))
SECRET = f"whsec_{base64.b64encode(KEY).decode()}"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["content-length"])), self.server.status
        self.server.seen.append((status, self.headers, body))
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.status, server.url = [], 200, f"http://127.0.0.1:{server.server_port}/hook"
        server.taken = lambda: [json.loads(body) for status, _, body in server.seen if status == 200]
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_signature_is_that_of_the_standard():
    """The vector that the convention's reference libraries test with."""
    made = sign(
        "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw",
        "msg_p5jXN8AQM9LWM0D4loKWxJek",
        1614265330,
        b'{"test": 2432232314}',
    )
    assert made == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


def test_a_message_is_signed_and_retried_across_a_daemon_kill(new_home, receiver):
    home = new_home(TORPOR_WEBHOOK_URL=receiver.url, TORPOR_WEBHOOK_SECRET=SECRET)
    receiver.status = 503
    asked = Sandbox.create().ask("Ship it?")
    until(lambda: len(receiver.seen) >= 2)
    home.kill_daemon()
    receiver.status = 200
    home.start_daemon()
    (message,) = until(receiver.taken)
    assert (message["type"], message["data"]["id"], message["data"]["url"]) == (
        "approval.requested",
        asked.id,
        asked.url,
    )
    assert len({headers["webhook-id"] for _, headers, _ in receiver.seen}) == 1

    asked.deny("no")
    until(lambda: len(receiver.taken()) == 2)
    assert (receiver.taken()[1]["type"], receiver.taken()[1]["data"]["comment"]) == ("approval.denied", "no")
    for _, headers, body in receiver.seen:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        assert (
            headers["webhook-signature"]
            == "v1," + base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
        )
    token = asked.url.rsplit("/", 1)[1].encode()
    assert not any(
        token in path.read_bytes() for path in [*home.path.glob("records.db*"), home.path / "daemon.log"]
    )


def test_a_slack_message_keeps_the_guests_words_as_text(new_home, receiver):
    new_home(TORPOR_WEBHOOK_URL=receiver.url, TORPOR_WEBHOOK_FORMAT="Slack")
    asked = Sandbox.create().ask("<!channel> & <http://x.test|click>")
    (message,) = until(receiver.taken)
    assert message["text"].endswith(
        f"&lt;!channel&gt; &amp; &lt;http://x.test|click&gt;\n<{asked.url}|Review it>"
    )
    assert [block["text"]["type"] for block in message["blocks"]] == ["plain_text", "mrkdwn"]


def test_a_receiver_that_never_answers_holds_nothing_up(new_home):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        new_home(
            TORPOR_WEBHOOK_URL=f"http://127.0.0.1:{silent.getsockname()[1]}", TORPOR_WEBHOOK_SECRET=SECRET
        )
        sandbox = Sandbox.create()
        asked = sandbox.ask("Anyone?")
        with silent.accept()[0]:
            assert (asked.approve().status, sandbox.exec("echo on").stdout) == ("approved", "on\n")


@pytest.mark.parametrize(
    "settings",
    [
        {"URL": "ftp://127.0.0.1", "SECRET": SECRET},
        {"URL": "http://127.0.0.1"},
        {"URL": "http://127.0.0.1", "SECRET": "whsec_a"},
        {"FORMAT": "xml"},
    ],
)
def test_bad_settings(monkeypatch, settings):
    for name, value in settings.items():
        monkeypatch.setenv(f"TORPOR_WEBHOOK_{name}", value)
    with refused("invalid_setting"):
        WebhookSettings.load()
