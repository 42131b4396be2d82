"""HTTP requests and responses as they pass through the daemon. Bodies stream."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

import h11

from torpor.errors import InvalidError, LimitError
from torpor.network.host_proxy import DEFAULT_PORTS
from torpor.network.pipes import Pipe
from torpor.network.rules import Target

MAX_HEAD = 64 * 1024
FORWARDED = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto")

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = (b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"expect")


def header(headers: Headers, name: bytes) -> bytes | None:
    """The first value under a name, which is given in lower case."""
    return next((value for key, value in headers if key.lower() == name), None)


def tokens(headers: Headers, name: bytes) -> list[bytes]:
    """The items of a header that is a list, in lower case."""
    items = (item for key, value in headers if key.lower() == name for item in value.split(b","))
    return [item.strip().lower() for item in items if item.strip()]


def without(headers: Headers, *names: bytes) -> Headers:
    return [(key, value) for key, value in headers if key.lower() not in names]


def end_to_end(headers: Headers) -> Headers:
    """Drop the hop-by-hop headers. An upgrade is kept, since its bytes will be relayed."""
    upgrade = b"upgrade" in (header(headers, b"connection") or b"").lower() and header(headers, b"upgrade")
    return without(headers, *_HOP_BY_HOP) + ([(b"Connection", b"Upgrade")] if upgrade else [])


async def once(content: bytes = b"") -> AsyncIterator[bytes]:
    if content:
        yield content


async def read(body: AsyncIterator[bytes], limit: int) -> bytes:
    content = bytearray()
    async for data in body:
        content += data
        if len(content) > limit:
            raise LimitError(f"the body is larger than the limit of {limit} bytes", code="body_too_large")
    return bytes(content)


def _sized(headers: Headers, content: bytes) -> Headers:
    return [
        *without(headers, b"content-length", b"transfer-encoding"),
        (b"Content-Length", b"%d" % len(content)),
    ]


def split_url(url: str) -> tuple[str, Target, str, str]:
    """The scheme, the target, the authority as written, and the path with its query."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise InvalidError(f"bad URL: {error}", code="invalid_url") from None
    if (
        parts.scheme not in DEFAULT_PORTS
        or "@" in parts.netloc
        or not url.lower().startswith(f"{parts.scheme}://{parts.netloc.lower()}")
    ):
        message = "the URL must begin with http:// or https:// and a host, with no user name"
        raise InvalidError(message, code="invalid_url")
    path = url[len(parts.scheme) + 3 + len(parts.netloc) :].partition("#")[0]
    target = Target.parse(parts.netloc, DEFAULT_PORTS[parts.scheme])
    return parts.scheme, target, parts.netloc, path if path.startswith("/") else f"/{path}"


@dataclass(frozen=True)
class Request:
    method: str
    scheme: str
    target: Target
    path: bytes  # with the query
    headers: Headers = field(repr=False)
    body: AsyncIterator[bytes] = field(default_factory=once)
    origin: str = "proxy"  # or who had the daemon make it: "sdk", or "guest" for `torpor request`
    ticket: str | None = None  # names one run of `torpor request`, which may ask again after a recovery

    @classmethod
    def to(
        cls,
        method: str,
        url: str,
        headers: Mapping[str, str] | Iterable[tuple[str, str]] = (),
        content: bytes = b"",
    ) -> Request:
        scheme, target, _, path = split_url(url)
        pairs = headers.items() if isinstance(headers, Mapping) else headers
        try:
            fields = end_to_end([(key.encode(), value.strip(" \t").encode()) for key, value in pairs])
            if header(fields, b"host") is None:
                fields.insert(0, (b"Host", str(target).removesuffix(f":{DEFAULT_PORTS[scheme]}").encode()))
            bare = not content and method.upper() in ("GET", "HEAD")
            fields = without(_sized(fields, content), *([b"content-length"] if bare else []))
            quoted = quote(path, safe="/?%:@!$&'()*+,;=[]").encode()
            h11.Request(method=method.encode(), target=quoted, headers=fields)
        except (h11.LocalProtocolError, UnicodeError) as error:
            raise InvalidError(f"bad request: {error}", code="invalid_request") from None
        if method.upper() == "CONNECT":
            raise InvalidError("a CONNECT request needs the proxy", code="invalid_request")
        return cls(method.upper(), scheme, target, quoted, fields, once(content))

    @property
    def url(self) -> str:
        authority = str(self.target).removesuffix(f":{DEFAULT_PORTS[self.scheme]}")
        return f"{self.scheme}://{authority}{self.path.decode('latin-1')}"

    @property
    def has_body(self) -> bool:
        length = header(self.headers, b"content-length")
        return length not in (None, b"0") or header(self.headers, b"transfer-encoding") is not None


@dataclass(frozen=True)
class Response:
    status: int
    reason: bytes
    headers: Headers
    body: AsyncIterator[bytes] = field(default_factory=once)
    upgraded: Pipe | None = None  # after a 101, the server's end of the new protocol
    trailers: Headers = field(default_factory=list)  # filled in when the body ends

    @classmethod
    def of(cls, status: int, headers: Headers, content: bytes, reason: bytes = b"") -> Response:
        return cls(status, reason, _sized(headers, content), once(content))


Forward = Callable[[Request], Awaitable[Response]]
