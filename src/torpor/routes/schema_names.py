"""The names of OpenAPI schemas whose Python classes are called otherwise. Generated clients use them."""

from __future__ import annotations

import json
from typing import Any

_PUBLISHED = {
    "ApprovalKind": "torpor__records__approvals__Kind",
    "CheckpointKind": "torpor__records__checkpoints__Kind",
    "ProcessSummary": "Seen",
}


def publish(document: dict[str, Any]) -> dict[str, Any]:
    """The OpenAPI document with those names."""
    text = json.dumps(document)
    for own, name in _PUBLISHED.items():
        text = text.replace(f'"title": "{own}"', f'"title": "{name.rpartition("__")[2]}"')
        text = text.replace(f'"{own}": ', f'"{name}": ').replace(f'/schemas/{own}"', f'/schemas/{name}"')
    published: dict[str, Any] = json.loads(text)
    return published
