"""Signs a webhook's message, and formats it for Slack."""

from __future__ import annotations

import base64
import contextlib
import hmac
import shlex
from typing import Any

from torpor.printable import printable
from torpor.records.approvals import Status

_SLACK_CHARACTERS = 2900


def keys_of(secret: str) -> list[bytes]:
    """The signing keys that a receiver may derive from the secret.

    The convention's libraries decode it from base64, with or without the prefix, and also take raw bytes. So
    one without the prefix can mean either.
    """
    keys = [] if secret.startswith("whsec_") else [secret.encode()]
    with contextlib.suppress(ValueError):
        keys.insert(0, base64.b64decode(secret.removeprefix("whsec_") + "=="))
    return list(filter(None, keys))


def sign(secret: str, message_id: str, timestamp: int, body: bytes) -> str:
    """The `webhook-signature` header, with a signature for each key. A receiver needs any one to match."""
    digests = (
        hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256") for key in keys_of(secret)
    )
    return " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests)


def _for_slack(text: str) -> str:
    """Text with nothing hidden in it, which says so if it is cut short."""
    text = "\n".join(map(printable, text.split("\n")))
    return text if len(text) <= _SLACK_CHARACTERS else f"{text[:_SLACK_CHARACTERS]}… (cut short)"


def slack_body(approval: dict[str, Any]) -> dict[str, Any]:
    """Format an approval as a Slack message.

    The guest's words go in plain-text blocks, and escaped elsewhere, so they mention and link nobody.
    """
    pending = approval["status"] == Status.PENDING
    by = f" by {approval['decided_by']}" if approval["decided_by"] else ""
    title = f"Sandbox {approval['sandbox_id']} " + ("asks" if pending else f"({approval['status']}{by})")
    command = approval["command"] and f"$ {shlex.join(approval['command'])}"
    details = command, approval.get("action_text"), approval["note"], approval["comment"]
    parts = [_for_slack(part) for part in (f"{title}: {approval['question']}", *details) if part]
    plain = [{"type": "plain_text", "text": part, "emoji": False} for part in parts]
    text = parts[0].replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    if approval["url"]:
        plain.append(
            {"type": "mrkdwn", "text": (link := f"<{approval['url']}|{'Review' if pending else 'See'} it>")}
        )
        text += f"\n{link}"
    return {
        "text": text,
        "blocks": [{"type": "section", "text": each} for each in plain],
        "unfurl_links": False,
    }
