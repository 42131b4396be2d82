"""Where a sandbox may connect, and requests that the daemon makes for it."""

from __future__ import annotations

import base64
import json as jsonlib
from collections.abc import Mapping, Sequence
from typing import Any

import httpx

from torpor.errors import InvalidError, UnavailableError
from torpor.sdk.base import SandboxHandle
from torpor.sdk.values import Duration, SandboxInfo, Unlisted, seconds


class EgressCalls(SandboxHandle):
    async def set_egress(
        self, egress: Sequence[str] | None, unlisted: Unlisted = "deny", *, idempotency_key: str | None = None
    ) -> SandboxInfo:
        """Replace the egress rules, and end the connections that they forbid. `[]` allows nothing, None all.

        With `unlisted="ask"`, a connection to any other host waits for a person's decision.
        """
        if isinstance(egress, str):
            raise InvalidError(f"give a list, such as [{egress[:300]!r}], not text", code="invalid_rule")
        rules = list(egress) if isinstance(egress, set | frozenset) else egress
        return await self._change("PUT", "/egress", {"egress": rules, "unlisted": unlisted}, idempotency_key)

    async def request(
        self,
        method: str,
        url: str,
        *,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        json: Any = None,
        data: Mapping[str, Any] | bytes | str | None = None,
        content: bytes | str | None = None,
        blocking: bool = True,
        timeout: Duration = 3600,
        idempotency_key: str | None = None,
    ) -> httpx.Response:
        """Send an HTTP request under the sandbox's rules and with its secrets. Redirects are not followed.

        If `blocking`, the sandbox sleeps until the reply has come.
        """
        if isinstance(data, bytes | str):
            data, content = None, data
        try:
            address = httpx.URL(url).copy_merge_params(params) if params else url
            built = httpx.Request(method, address, headers=headers, json=json, data=data, content=content)
            body = {
                "method": built.method,
                "url": str(built.url),
                "headers": built.headers.multi_items(),
                "content": base64.b64encode(built.read()).decode(),
                "blocking": blocking,
                "timeout": seconds(timeout),
            }
        except (httpx.InvalidURL, TypeError, ValueError, AttributeError) as error:
            raise InvalidError(f"bad request: {error}", code="invalid_request") from None
        path = f"{self._path}/requests"
        if idempotency_key is None:
            reply = await self._send_once(path, body)
        else:
            reply = await self._client.json("POST", path, body, key=idempotency_key)
        response = httpx.Response(
            reply["status_code"],
            headers=[(name.encode("latin-1"), value.encode("latin-1")) for name, value in reply["headers"]],
            stream=httpx.ByteStream(base64.b64decode(reply["content"])),
            request=built,
            extensions={"reason_phrase": reply["reason"].encode("latin-1")},
        )
        try:
            response.read()
        except httpx.DecodingError as error:
            message = f"the reply does not match its Content-Encoding: {error}"
            raise UnavailableError(message, code="upstream_failed", retryable=False) from None
        return response

    async def _send_once(self, path: str, body: Mapping[str, Any]) -> Any:
        """Send a request with no idempotency key and no retry. A key would store every reply for a day."""
        await self._client.json("GET", self._path)  # starts the daemon, or finds a server that answers
        try:
            async with self._client.stream("POST", path, body) as reply:
                return jsonlib.loads(await reply.read())
        except UnavailableError as error:
            if error.code not in ("connection_lost", "daemon_stopping"):
                raise
            message = f"the request may or may not have been sent ({error.message})"
            raise UnavailableError(
                message, code="request_lost", retryable=False, sandbox_id=self.id
            ) from None
