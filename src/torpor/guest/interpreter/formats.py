"""Results and errors as messages."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import traceback
from typing import Any

MAX_MESSAGE = 7 << 20
_MAX_TEXT = 256 << 10  # characters; as JSON, each takes up to 12 bytes
NAMES = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}


def result(bundle: dict[str, Any], value: object = None, *, is_main: bool) -> dict[str, Any]:
    """Build a result message from `bundle`, which holds the forms of `value` by media type."""
    message: dict[str, Any] = {"type": "result", "is_main_result": is_main, "extra": {}}
    if type(value) in (dict, list):
        bundle = {"application/json": value, **bundle}
    for kind, form in bundle.items():
        data = base64.b64encode(form).decode() if isinstance(form, bytes) else form
        if not isinstance(data, str):
            if NAMES.get(kind, "json") != "json":
                continue
            try:
                json.dumps(data, allow_nan=False)
            except (TypeError, ValueError, RecursionError):
                continue
        (message if kind in NAMES else message["extra"])[NAMES.get(kind, str(kind))] = data
    return message


def error(raised: BaseException) -> dict[str, Any]:
    """Build an error message. Its traceback begins at the first cell and omits the interpreter's frames."""
    report = traceback.TracebackException.from_exception(raised)
    first = next((at for at, frame in enumerate(report.stack) if _is_cell(frame.filename)), len(report.stack))
    own = os.path.dirname(__file__)
    report.stack[:] = [frame for frame in report.stack[first:] if not frame.filename.startswith(own)]
    value = ""
    with contextlib.suppress(Exception):
        value = str(raised)
    text = "".join(report.format())
    return {
        "type": "error",
        "name": type(raised).__name__,
        "value": value[:_MAX_TEXT],
        "traceback": text[-_MAX_TEXT:],
    }


def _is_cell(filename: str) -> bool:
    return filename.startswith(("<cell ", "<ipython-input-"))


def encode(message: dict[str, Any]) -> bytes:
    """Encode a message as a line of JSON.

    One that is too large loses its largest forms, or part of its text.
    """
    while len(line := json.dumps(message)) > MAX_MESSAGE:
        largest = max(message, key=lambda name: len(json.dumps(message[name])))
        form = message.pop(largest)
        message["truncated"] = True
        if largest == "text" and len(form) > _MAX_TEXT:
            message["text"] = form[:_MAX_TEXT]
    return line.encode() + b"\n"
