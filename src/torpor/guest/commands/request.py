"""Have the daemon make an HTTP request, and sleep until the reply has come."""

from __future__ import annotations

import argparse
import contextlib
import json
from typing import Any, BinaryIO

from .. import local

_MAX_BODY_BYTES = 32 << 20
_HTTP_ERROR = 22  # as with curl


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torpor request", description=__doc__)
    parser.add_argument("words", nargs="+", metavar="[METHOD] URL")
    parser.add_argument("-X", "--method", "--request", help="GET, or POST with a body")
    parser.add_argument("-H", "--header", action="append", default=[], metavar="'NAME: VALUE'")
    body = parser.add_mutually_exclusive_group()
    body.add_argument("-d", "--data", "--data-binary", metavar="BODY", help="text, @FILE or @- for stdin")
    body.add_argument("--json", metavar="BODY", help="like --data, as application/json")
    parser.add_argument("-o", "--output", metavar="FILE", help="write the reply's body here")
    parser.add_argument("-i", "--include", action="store_true", help="print the status and headers too")
    parser.add_argument("-f", "--fail", action="store_true", help=f"exit {_HTTP_ERROR} on a status from 400")
    parser.add_argument("--timeout", type=float, default=3600, metavar="SECONDS")
    parser.add_argument(
        "--blocking", action=argparse.BooleanOptionalAction, default=True, help="sleep meanwhile"
    )
    return parser


def _body(given: str) -> bytes:
    if not given.startswith("@"):
        return given.encode(errors="surrogateescape")
    with open(0 if given == "@-" else given[1:], "rb") as file:
        content = file.read(_MAX_BODY_BYTES + 1)
    if len(content) > _MAX_BODY_BYTES:
        raise local.LocalError("body_too_large", "a body can be 32 MiB at most; use curl for a larger one")
    return content


def _exchange(params: dict[str, Any], content: bytes) -> tuple[dict[str, Any], list[bytes]]:
    with local.connect("request", params | {"size": len(content)}) as connection:
        with contextlib.suppress(ConnectionError):  # refused before the body was read; the reply says why
            connection.sendall(content)
        pieces, replies = [], connection.makefile("rb")
        while "piece" in (reply := json.loads(replies.readline() or "{}")):
            pieces.append(replies.read(reply["piece"]))
    if "result" not in reply:
        error = reply.get("error", {"code": "stream_reset", "message": "the agent hung up"})
        raise local.LocalError(error["code"], error["message"])
    return reply["result"], pieces


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    if len(options.words) > 2 or not all(":" in header for header in options.header):
        parser.error("give [METHOD] URL, and each header as 'NAME: VALUE'")
    if not 0 < options.timeout < float("inf"):
        parser.error("--timeout takes a number of seconds above 0")
    *method, url = options.words
    headers = [header.split(":", 1) for header in options.header]
    if options.json is not None and not any(name.lower() == "content-type" for name, _ in headers):
        headers.append(["Content-Type", "application/json"])
    given = options.data if options.json is None else options.json
    params = {
        "method": method[0] if method else options.method or ("GET" if given is None else "POST"),
        "url": url,
        "headers": headers,
        "blocking": options.blocking,
        "timeout": options.timeout,
    }
    try:
        content = _body(given or "")
        # Opened first, so that a wrong path does not cost a reply.
        with open(options.output or 1, "wb") as output:
            head, pieces = _exchange(params, content)
            if options.include:
                _write_head(head, output)
            output.writelines(pieces)
    except OSError as error:
        raise local.LocalError("invalid_argument", str(error)) from None
    return _HTTP_ERROR if options.fail and head["status"] >= 400 else 0


def _write_head(head: dict[str, Any], output: BinaryIO) -> None:
    lines = [f"HTTP/1.1 {head['status']} {head['reason']}", *map(": ".join, head["headers"]), "", ""]
    output.write("\r\n".join(lines).encode("latin-1"))
