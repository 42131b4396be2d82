"""Limits on a request's URL and headers. uvicorn's fast parser has none, and would buffer any amount."""

from __future__ import annotations

import json
from typing import NoReturn

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from torpor.errors import LimitError

MAX_URL, MAX_PARAMETERS = 65535, 1000
MAX_HEADER_BYTES, MAX_HEADERS = 128 << 10, 256
_LINGER_SECONDS = 1

_URL = b"414 URI Too Long", f"the URL is over 64 KiB, or has more than {MAX_PARAMETERS:,} parameters"
_HEADERS = (
    b"431 Request Header Fields Too Large",
    f"the headers are over {MAX_HEADER_BYTES >> 10} KiB, or there are more than {MAX_HEADERS}",
)


class BoundedHttp(HttpToolsProtocol):
    _header_bytes = 0
    _unparsed_bytes = 0  # received since the parser last finished a head or gave out some of a body
    _refusal: tuple[bytes, str] | None = None

    def data_received(self, data: bytes) -> None:
        if self._refusal is not None:
            return
        self._unparsed_bytes += len(data)
        super().data_received(data)
        # The parser keeps a header to itself until that is complete.
        if self._refusal is None and self._unparsed_bytes > MAX_URL + 2 * MAX_HEADER_BYTES:
            self._refusal = _HEADERS
            self.send_400_response("")

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        if len(self.url) > MAX_URL:
            self._refuse(_URL)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value)
        if self._header_bytes > MAX_HEADER_BYTES or len(self.headers) >= MAX_HEADERS:
            self._refuse(_HEADERS)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.url.count(b"&") >= MAX_PARAMETERS:
            self._refuse(_URL)
        self._unparsed_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def _refuse(self, refusal: tuple[bytes, str]) -> NoReturn:
        """Stop the parser by raising in its callback. uvicorn then calls `send_400_response`."""
        self._refusal = refusal
        raise ValueError(refusal[1])

    def send_400_response(self, msg: str) -> None:
        if self._refusal is None:
            return super().send_400_response(msg)
        status, message = self._refusal
        body = json.dumps({"error": LimitError(message, code="head_too_large").to_json()}).encode()
        head = b"HTTP/1.1 %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\nconnection: close"
        self.transport.write(head % (status, len(body)) + b"\r\n\r\n" + body)
        # Closing with bytes unread resets the connection, and a client that still sends would miss the reply.
        self.loop.call_later(_LINGER_SECONDS, self.transport.close)
