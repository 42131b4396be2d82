"""Calls to a server: which one, with what key, and what happens when the connection breaks."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import itertools
import json
import os
import ssl
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import httpx

from torpor import authorities, config, errors, wire
from torpor.errors import InvalidError, RateLimitError, TorporError, UnavailableError, WaitTimeoutError
from torpor.sdk import backoff, local, transport
from torpor.sdk.transport import Endpoint, Reply, Transport

T = TypeVar("T")

ATTEMPTS = 8
_CONNECT_SECONDS = 10
_NAME_MISMATCH = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH
_TIMED_OUT = "the timeout ran out; what was waited for goes on"
# Errors after which the same call, or the rest of the same stream, is asked for again.
BROKEN = ("connection_lost", "stream_reset", "daemon_stopping", "sandbox_moved")


def connect(*, blocking: bool) -> Client:
    """Return a client for the server that the settings name now."""
    urls = config.text("url")
    if urls is None:
        local.require_linux()
        return _client(None, config.home(), None, None, blocking)
    return _client(urls, None, config.text("api_key"), config.text("ca_file"), blocking)


@functools.lru_cache(maxsize=16)
def _client(
    urls: str | None, home: Path | None, key: str | None, ca_file: str | None, blocking: bool
) -> Client:
    if home is not None:
        return Client([Endpoint("http://torpor", home / wire.SOCKET)], home=home, blocking=blocking)
    endpoints = [_endpoint(url.strip(), ca_file) for url in (urls or "").split(",") if url.strip()]
    if not endpoints:
        raise InvalidError("TORPOR_URL names no server", code="invalid_setting")
    return Client(endpoints, api_key=key and key.lstrip("\ufeff").strip(), blocking=blocking)


def _endpoint(url: str, ca_file: str | None) -> Endpoint:
    if url.startswith("unix://"):
        return Endpoint("http://torpor", Path(url.removeprefix("unix://")))
    with contextlib.suppress(httpx.InvalidURL):
        if (parsed := httpx.URL(url)).scheme in ("http", "https") and parsed.host:
            base = str(parsed.copy_with(userinfo=b"")).rstrip("/")  # messages quote it
            return Endpoint(base, ca_file=ca_file or authorities.trusted_for(base))
    # It is not quoted, since it may hold a password, or be a key in the wrong variable.
    raise InvalidError(
        "bad setting TORPOR_URL: write http://HOST:PORT or https://HOST", code="invalid_setting"
    )


def header_key(key: str | None) -> str:
    """Turn an idempotency key into a header's value. Without one, make one, so that a retry is safe."""
    if key is None:
        return os.urandom(16).hex()
    if not isinstance(key, str) or not key:
        raise InvalidError("idempotency_key must be text, and not empty")
    plain = key.isascii() and key.isprintable() and key == key.strip() and len(key) <= 255
    return key if plain else hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


class Client:
    """Sends calls to one server or to a fleet's hosts, and retries those that are safe to retry."""

    def __init__(
        self,
        endpoints: list[Endpoint],
        *,
        blocking: bool,
        home: Path | None = None,
        api_key: str | None = None,
    ) -> None:
        """Make a client. With `home`, it starts that home's daemon whenever none answers."""
        self.blocking, self.home = blocking, home
        self._endpoints = endpoints
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InvalidError("TORPOR_API_KEY has characters that no key has", code="invalid_setting")
        self.headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._transports: weakref.WeakKeyDictionary[object, dict[Endpoint, Transport]] = (
            weakref.WeakKeyDictionary()
        )

    @property
    def is_local(self) -> bool:
        """Whether it calls a daemon on this machine as the host's owner."""
        return bool(self._endpoints[0].socket) and "authorization" not in self.headers

    def with_headers(self, headers: Mapping[str, str]) -> Client:
        """Return a client with the same server and connections, and other credentials."""
        other = copy.copy(self)
        other.headers = dict(headers)
        return other

    def only(self, endpoint: Endpoint) -> Client:
        """Return a client with the same credentials, for one host alone."""
        other = copy.copy(self)
        other._endpoints = [endpoint]
        return other

    @property
    def endpoints(self) -> list[Endpoint]:
        return list(self._endpoints)

    @property
    def endpoint(self) -> Endpoint:
        """The endpoint that answered last."""
        return self._endpoints[0]

    async def json(
        self, method: str, path: str, body: Any = None, *, key: str | None = None, **options: Any
    ) -> Any:
        """Make a call with a JSON reply, and retry if the connection breaks. `options` go to `stream`."""
        key = None if method == "GET" else header_key(key)
        for attempt in range(ATTEMPTS):
            try:
                async with self.stream(method, path, body, key=key, **options) as reply:
                    return json.loads(await reply.read() or "null")
            except UnavailableError as error:
                await self.before_retry(error, attempt)
            except ValueError as error:
                raise TorporError(
                    f"{self.endpoint.url} does not speak Torpor's API", code="bad_reply"
                ) from error

    @contextlib.asynccontextmanager
    async def stream(
        self, method: str, path: str, body: Any = None, *, max_wait: float | None = None, **options: Any
    ) -> AsyncIterator[Reply]:
        """Make one attempt at a call, waiting out the rate limit. `options` go to `_send`.

        `max_wait` bounds the wait for the rate limit. By default it is the call's own timeout.
        """
        timeout = options.get("timeout")
        if max_wait is None:
            max_wait = backoff.call_timeout(options, body, options.get("params"))
        deadline = time.monotonic() + max_wait
        untried = set(self._endpoints)
        async with contextlib.AsyncExitStack() as stack:
            for attempt in itertools.count():
                endpoint = self.endpoint
                try:
                    reply = await stack.enter_async_context(self._send(method, path, body, **options))
                    break
                except (errors.SetupError, InvalidError) as error:
                    # After a failed TLS handshake nothing has been sent, so another host can have the call.
                    untried.discard(endpoint)
                    if not (untried and isinstance(error.__cause__, httpx.ConnectError)):
                        raise
                    self._endpoints = sorted(self._endpoints, key=lambda each: each not in untried)
                except RateLimitError as error:
                    if isinstance(options.get("content"), AsyncGenerator):
                        raise  # only the caller can begin it again
                    asked, left = error.retry_after or 1, max(0, deadline - time.monotonic())
                    await self.sleep(min(backoff.delay(asked, attempt), left))
                    if asked > left:
                        if timeout is not None:
                            raise WaitTimeoutError(_TIMED_OUT) from error
                        raise RateLimitError(f"after {max_wait:g} s of waiting: {error.message}") from None
                    if timeout is not None:
                        options["timeout"] = max(deadline - time.monotonic(), 0.25)
            yield reply

    @contextlib.asynccontextmanager
    async def _send(
        self,
        method: str,
        path: str,
        body: Any,
        *,
        params: Mapping[str, Any] | None = None,
        content: bytes | AsyncGenerator[bytes, None] | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> AsyncIterator[Reply]:
        """Send one request. A broken connection is `connection_lost`. `timeout` bounds each read."""
        endpoint, headers = self.endpoint, dict(self.headers)
        if key is not None:
            headers["idempotency-key"] = key
        if body is not None:
            content, headers["content-type"] = _encode(body), "application/json"
        streamed = isinstance(content, AsyncGenerator) and self.blocking
        try:
            request = httpx.Request(
                method,
                f"{endpoint.url}/v1{path}",
                params={name: value for name, value in (params or {}).items() if value is not None},
                content=transport.iterate(content) if streamed else content,  # type: ignore[arg-type]
                headers=headers,
                extensions={"timeout": {"connect": _CONNECT_SECONDS, "read": timeout}},
            )
        except (httpx.InvalidURL, UnicodeError) as error:
            raise InvalidError(f"an argument cannot be sent: {error}") from None
        try:
            async with self._transport(endpoint).send(request) as reply:
                if reply.status >= 300:
                    raise error_from_reply(reply.status, await reply.read(), reply.headers)
                yield reply
        except httpx.ReadTimeout as error:
            if transport.peer_is_gone(error):
                raise _lost(endpoint, error) from error
            raise WaitTimeoutError(_TIMED_OUT) from error
        except httpx.TransportError as error:
            raise _tls_error(endpoint, error) or _lost(endpoint, error) from error

    async def before_retry(self, error: TorporError, attempt: int) -> None:
        """Prepare a retry: wait, then start the daemon or pick the next host. Raise if none should follow."""
        if isinstance(error, RateLimitError) and error.retry_after is not None and attempt < ATTEMPTS - 1:
            return await self.sleep(backoff.delay(error.retry_after, attempt))
        cut_off = error.code == "database_unavailable" and attempt < len(self._endpoints) - 1
        if not (error.code in BROKEN or cut_off) or attempt >= ATTEMPTS - 1:
            raise error
        if attempt:
            await self.sleep(0.02 * 2**attempt)
        if (home := self.home) is not None:
            if len(os.fsencode(home)) > 80:
                self._transports.clear()  # they hold the folder open, and it may have been made anew
            await self.offload(lambda: local.ensure_daemon(home))
        elif error.code in ("connection_lost", "daemon_stopping", "database_unavailable"):
            self._endpoints = [*self._endpoints[1:], self._endpoints[0]]

    async def sleep(self, seconds: float) -> None:
        await transport.sleep(seconds, blocking=self.blocking)

    async def offload(self, work: Callable[[], T]) -> T:
        """Run blocking work, such as reading a file, without holding up an event loop."""
        return await transport.offload(work, blocking=self.blocking)

    def _transport(self, endpoint: Endpoint) -> Transport:
        owner: object = self
        if not self.blocking:
            import asyncio

            if (owner := asyncio.get_running_loop()) not in self._transports:
                for loop in [each for each in self._transports if each.is_closed()]:  # type: ignore[attr-defined]
                    del self._transports[loop]
        mine = self._transports.setdefault(owner, {})
        if endpoint not in mine or mine[endpoint].pid != os.getpid():
            try:
                mine[endpoint] = Transport(
                    endpoint, blocking=self.blocking, one_of_many=len(self._endpoints) > 1
                )
            except OSError as error:
                raise _lost(endpoint, error) from error
        return mine[endpoint]


def _tls_error(endpoint: Endpoint, error: Exception) -> TorporError | None:
    """Explain a failed TLS handshake, if the user can mend its cause."""
    cause = next((each for each in transport.causes(error) if isinstance(each, ssl.SSLError)), None)
    if isinstance(cause, ssl.SSLCertVerificationError):
        fix = "run the `torpor trust` command that the server has logged, or set TORPOR_CA_FILE"
        if (kept := authorities.trusted_for(endpoint.url)) and kept == endpoint.ca_file:
            fix = f"if the server has been given another certificate, delete {kept}"
        if cause.verify_code in _NAME_MISMATCH:
            fix = f"use a name that it covers, or start the server with --public-url {endpoint.url}"
        message = f"the certificate of {endpoint.url} is not trusted ({error}); {fix}"
        return errors.SetupError(message, code="tls_untrusted")
    if getattr(cause, "reason", None) == "WRONG_VERSION_NUMBER":  # OpenSSL's code for a reply that is not TLS
        message = f"{endpoint.url} does not speak TLS; write http:// in TORPOR_URL"
        return InvalidError(message, code="invalid_setting")
    return None


def _lost(endpoint: Endpoint, error: Exception) -> UnavailableError:
    where = f"the daemon at {endpoint.socket}" if endpoint.socket else endpoint.url
    why = str(error) or type(error).__name__
    if isinstance(error, httpx.RemoteProtocolError | httpx.ReadError) and where.startswith("http:"):
        why += " (a server that listens beyond loopback speaks TLS: write https:// in TORPOR_URL)"
    return UnavailableError(f"no connection to {where}: {why}", code="connection_lost")


def _to_json(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} is not allowed here")


def _encode(body: Any) -> bytes:
    try:
        return json.dumps(body, allow_nan=False, default=_to_json).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidError(f"an argument cannot be sent: {error}") from None


def error_from_reply(status: int, body: bytes, headers: Mapping[str, str]) -> TorporError:
    try:
        error = errors.from_json(json.loads(body)["error"])
    except (ValueError, KeyError, TypeError, AttributeError):
        message = f"the server answered {status}: {body[:200].decode(errors='replace')}"
        lost = status in (502, 503, 504)
        error = UnavailableError(message, code="connection_lost") if lost else TorporError(message)
    if status == RateLimitError.status:  # it may come from a proxy
        return RateLimitError(error.message, retry_after=backoff.retry_after(headers))
    return error
