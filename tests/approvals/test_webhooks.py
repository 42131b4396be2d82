"""The outbox, against a receiver on loopback."""

import email.utils
import itertools
import socket
import time

import pytest
from standardwebhooks import Webhook
from support.waiting import refused, until
from support.webhooks import KEY, SECRET

from torpor import Sandbox
from torpor.features.approvals.webhook_messages import sign
from torpor.features.approvals.webhooks import WebhookSettings


def test_the_signature_is_that_of_the_standard():
    """The vector that the convention's reference libraries test with."""
    made = sign(
        "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw",
        "msg_p5jXN8AQM9LWM0D4loKWxJek",
        1614265330,
        b'{"test": 2432232314}',
    )
    assert made == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


@pytest.mark.parametrize(
    ("secret", "receivers"),
    [
        (SECRET, [SECRET, KEY]),
        (SECRET[6:], [SECRET, SECRET[6:], SECRET[6:].encode()]),
        (KEY.hex(), [KEY.hex(), KEY.hex().encode()]),
        ("a long pass-phrase!", ["a long pass-phrase!", b"a long pass-phrase!"]),
        ("abcde", [b"abcde"]),  # not base64, so the library takes it only as bytes
    ],
)
def test_the_conventions_library_accepts_any_secret(secret, receivers):
    now = int(time.time())
    headers = {
        "webhook-id": "m",
        "webhook-timestamp": str(now),
        "webhook-signature": sign(secret, "m", now, b"1"),
    }
    assert [Webhook(each).verify(b"1", headers) for each in receivers] == [1] * len(receivers)


def test_retry_after_holds_back_every_message_and_410_ends_one(new_home, receiver):
    home = new_home(TORPOR_WEBHOOK_URL=receiver.url, TORPOR_WEBHOOK_SECRET=SECRET[6:])
    sandbox, date = Sandbox.create(), lambda: email.utils.formatdate(time.time() + 3, usegmt=True)
    receiver.status, receiver.retry_after = 429, lambda: "4"
    asked = sandbox.ask("Busy?")
    until(lambda: "answered 429" in home.log())
    receiver.status, receiver.retry_after = 503, date
    asked.deny()
    home.stop_daemon()
    home.start_daemon()
    until(lambda: len(receiver.seen) >= 3)
    receiver.status, receiver.retry_after = 410, lambda: "soon"

    def failed():
        return [each.data["reason"] for each in sandbox.events() if each.kind == "webhook_failed"]

    until(lambda: len(failed()) == 2)
    assert failed() == ["the receiver answered 410"] * 2
    assert [status for status, *_ in receiver.seen] == [429, 503, 503, 410, 410]
    first, second, _, third, _ = receiver.times
    assert second - first >= 4 and third - second >= 1.9
    for _, headers, body in receiver.seen:
        Webhook(SECRET[6:]).verify(body, dict(headers))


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
        Webhook(SECRET).verify(body, dict(headers))
    token = asked.url.rsplit("/", 1)[1].encode()
    assert not any(
        token in path.read_bytes() for path in [*home.path.glob("records.db*"), home.path / "daemon.log"]
    )


def test_slack_gets_one_message_a_second_with_the_guests_words_as_text(new_home, receiver):
    new_home(TORPOR_WEBHOOK_URL=receiver.url, TORPOR_WEBHOOK_FORMAT="Slack")
    sandbox = Sandbox.create()
    asked = sandbox.ask("<!channel> & <http://x.test|click>")
    asked.approve()
    sandbox.ask("More?").deny()
    until(lambda: len(receiver.taken()) == 4)
    assert min(later - earlier for earlier, later in itertools.pairwise(receiver.times)) >= 1
    message = receiver.taken()[0]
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
