"""Signs a webhook's message, and formats it for Slack."""

from __future__ import annotations

import base64
import contextlib
import hmac
import shlex
from typing import Any

from torpor.records.approvals import Status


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


def slack_body(approval: dict[str, Any]) -> dict[str, Any]:
    """Format an approval as a Slack message.

    The guest's words go in plain-text blocks, and escaped elsewhere, so they mention and link nobody.
    """
    pending = approval["status"] == Status.PENDING
    by = f" by {approval['decided_by']}" if approval["decided_by"] else ""
    title = f"Sandbox {approval['sandbox_id']} " + ("asks" if pending else f"({approval['status']}{by})")
    command = approval["command"] and f"$ {shlex.join(approval['command'])}"
    parts = [f"{title}: {approval['question']}", command, approval["note"], approval["comment"]]
    plain = [{"type": "plain_text", "text": part[:2900], "emoji": False} for part in parts if part]
    text = parts[0][:2900].replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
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
