"""Checks a private listener's tokens, links and cookies, and strips them before a guest sees the request."""

from __future__ import annotations

import base64
import contextlib
import hmac
import math
import re
from dataclasses import dataclass

from torpor.errors import ForbiddenError, UnauthorizedError
from torpor.network.messages import Headers, header

PARAMETER = "torpor_token"
_TOKEN_HEADERS = (b"torpor-token", b"x-torpor-token")
_COOKIE = b"torpor_listener"
_SECURE_COOKIE = b"__Host-" + _COOKIE  # a browser lets no other host set one with this prefix
_LINK = re.compile(rb"(\d{1,16})\.[\w-]{32}")
_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)


def link_value(token: str, expires_at: float) -> str:
    """The signed proof that a listener's link carries, valid until `expires_at`."""
    return _signed(token.encode(), b"%d" % math.ceil(expires_at * 1000)).decode()


def _signed(token: bytes, milliseconds: bytes) -> bytes:
    return milliseconds + b"." + base64.urlsafe_b64encode(hmac.digest(token, milliseconds, "sha256")[:24])


@dataclass(frozen=True)
class Admitted:
    """A request that may pass, with its proofs removed."""

    target: bytes
    headers: Headers
    cookie: bytes | None  # to set, if the proof came in the URL


class Authenticator:
    """Authenticates one request against a listener's token."""

    def __init__(self, token: str, now: float, *, secure: bool) -> None:
        self._token, self._now, self._secure = token.encode(), now, secure
        self._expired = False

    def admit(self, target: bytes, headers: Headers, *, public: bool) -> Admitted:
        target, in_url = self._strip_url(target)
        kept: Headers = []
        in_headers: list[bytes] = []
        in_cookies: list[bytes] = []
        for name, value in headers:
            kind = name.lower()
            if kind in _TOKEN_HEADERS:
                in_headers.append(value)
            elif kind == b"authorization" and (proof := self._in_authorization(value)):
                in_headers.append(proof)
            elif kind == b"cookie" and _COOKIE in value:
                cookies = [each.strip() for each in value.split(b";")]
                in_cookies += (each.partition(b"=")[2] for each in cookies if _is_own_cookie(each))
                if others := [each for each in cookies if not _is_own_cookie(each)]:
                    kept.append((name, b"; ".join(others)))
            else:
                kept.append((name, self._strip_url(value)[0] if kind == b"referer" else value))
        if proof := next(filter(self._is_valid, in_url), None):
            return Admitted(target, kept, self._cookie(proof))
        if public or any(map(self._is_valid, in_headers)):
            return Admitted(target, kept, None)
        if any(map(self._is_valid, in_cookies)):
            _refuse_other_origins(headers)
            return Admitted(target, kept, None)
        if self._expired:
            raise UnauthorizedError("this link has expired; ask for a new one", code="link_expired")
        raise UnauthorizedError(
            "this listener is private; send its token as 'Authorization: Bearer TOKEN', or open a link to it"
        )

    def _is_own(self, proof: bytes) -> bool:
        link = _LINK.fullmatch(proof)
        return hmac.compare_digest(proof, _signed(self._token, link[1]) if link else self._token)

    def _expiry(self, proof: bytes) -> float:
        link = _LINK.fullmatch(proof)
        return int(link[1]) / 1000 if link else math.inf

    def _is_valid(self, proof: bytes) -> bool:
        if not self._is_own(proof):
            return False
        self._expired = self._expiry(proof) <= self._now
        return not self._expired

    def _in_authorization(self, value: bytes) -> bytes | None:
        """The listener's proof in an Authorization header, if any.

        Other values belong to the guest's application.
        """
        scheme, _, rest = value.partition(b" ")
        offered = [rest.strip()]
        if scheme.lower() == b"basic":
            with contextlib.suppress(ValueError):
                offered += base64.b64decode(rest).split(b":", 1)
        return next(filter(self._is_own, offered), None)

    def _strip_url(self, url: bytes) -> tuple[bytes, list[bytes]]:
        path, _, query = url.partition(b"?")
        kept, proofs = [], []
        for pair in query.split(b"&"):
            name, _, value = pair.partition(b"=")
            if name == PARAMETER.encode() or (name == b"token" and self._is_own(value)):
                proofs.append(value)
            else:
                kept.append(pair)
        if not proofs:
            return url, []
        return (path + b"?" + b"&".join(kept) if kept else path), proofs

    def _cookie(self, proof: bytes) -> bytes:
        name = _SECURE_COOKIE if self._secure else _COOKIE
        cookie = b"%s=%s; Path=/; HttpOnly; SameSite=Lax" % (name, proof)
        if (expiry := self._expiry(proof)) != math.inf:
            cookie += b"; Max-Age=%d" % math.ceil(expiry - self._now)
        return cookie + b"; Secure" * self._secure


def _is_own_cookie(cookie: bytes) -> bool:
    return cookie.partition(b"=")[0].strip() in (_COOKIE, _SECURE_COOKIE)


def is_navigation(headers: Headers) -> bool:
    if (mode := header(headers, b"sec-fetch-mode")) is not None:
        return mode == b"navigate"
    return b"text/html" in (header(headers, b"accept") or b"")


def _refuse_other_origins(headers: Headers) -> None:
    """Refuse a cookie that a page of another origin has sent.

    Listeners under one domain are one site to a browser, so SameSite does not keep them apart.
    """
    origin, site = header(headers, b"origin"), header(headers, b"sec-fetch-site")
    if site in (b"same-origin", b"none"):
        return
    if origin is not None:
        if origin.partition(b"://")[2].lower() == (header(headers, b"host") or b"").lower():
            return
    elif site is None or header(headers, b"sec-fetch-dest") == b"document":
        return
    message = "a page of another origin cannot use this listener's cookie; send the token in a header"
    raise ForbiddenError(message, code="cross_origin")


def confine_cookies(headers: Headers) -> Headers:
    """Limit a guest's cookies to its own host, and drop any that has the name of the listener's cookie."""
    return [
        (name, _DOMAIN.sub(b"", value) if name.lower() == b"set-cookie" else value)
        for name, value in headers
        if not (name.lower() == b"set-cookie" and _is_own_cookie(value))
    ]
