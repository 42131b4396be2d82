"""Asking a person, and deciding."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from torpor.errors import RateLimitError, WaitTimeoutError
from torpor.sdk.base import SandboxHandle
from torpor.sdk.modes import Async, Handle, M, Sync, call, class_call
from torpor.sdk.values import Duration, Value, seconds, segment

if TYPE_CHECKING:
    from torpor.sdk.client import Client

A = TypeVar("A")  # the class itself

_POLL_SECONDS = 25  # shorter than a proxy's patience


@dataclasses.dataclass(frozen=True)
class GuardedFile(Value):
    path: str
    size: int
    sha256: str
    truncated: bool


class BaseApproval(Handle[M], Generic[M, A]):
    """Its fields are as this handle last saw them. Every call brings them up to date."""

    id: str
    sandbox_id: str
    kind: str  # outside, inside or connection
    status: str  # pending, approved, denied, expired, stale or cancelled
    question: str
    action: Any
    command: builtins.list[str] | None
    cwd: str | None
    allow: builtins.list[str]
    guards: builtins.list[GuardedFile]
    key: str | None
    url: str | None  # None for a key that may not decide
    comment: str | None
    decided_by: str | None
    always: bool
    reason: str | None
    note: str | None
    may_have_run: bool
    previous_id: str | None
    from_sandbox_id: str | None
    checkpoint_id: str | None
    exit_code: int | None
    created_at: float
    expires_at: float | None
    decided_at: float | None
    delivered_at: float | None

    def __init__(self, client: Client, body: Mapping[str, Any]) -> None:
        self._client = client
        self._take(body)

    def _take(self, body: Mapping[str, Any]) -> A:
        vars(self).update({name: value for name, value in body.items() if not hasattr(type(self), name)})
        self.guards = [GuardedFile.from_json(each) for each in body["guards"]]
        return cast(A, self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.status}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseApproval) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @class_call
    async def get(cls: Any, approval_id: str) -> A:
        client = cls._connect()
        return cast(A, cls(client, await client.json("GET", f"/approvals/{segment(approval_id)}")))

    @class_call
    async def list(
        cls: Any, status: str | Sequence[str] | None = "pending", sandbox: Any = None
    ) -> builtins.list[A]:
        """Oldest first. `status=None` gives all of them; `sandbox` is one, or its id or name."""
        client, found = cls._connect(), builtins.list[A]()
        params = {"status": status, "sandbox": getattr(sandbox, "id", sandbox), "limit": 200, "after": 0}
        while params["after"] is not None:
            page = await client.json("GET", "/approvals", params=params)
            found += (cls(client, body) for body in page["items"])
            params["after"] = page["next"]
        return found

    @call
    async def refresh(self) -> A:
        return self._take(await self._client.json("GET", f"/approvals/{self.id}"))

    @call
    async def approve(
        self, comment: str | None = None, *, always: bool = False, idempotency_key: str | None = None
    ) -> A:
        """Wake the sandbox with a yes. If a guarded file has changed, the status becomes `stale` instead.

        With `always`, a held connection's destination joins the sandbox's egress rules.
        """
        body = {"comment": comment, "always": always}
        return self._take(
            await self._client.json("POST", f"/approvals/{self.id}/approve", body, key=idempotency_key)
        )

    @call
    async def deny(self, comment: str | None = None, *, idempotency_key: str | None = None) -> A:
        body = {"comment": comment}
        return self._take(
            await self._client.json("POST", f"/approvals/{self.id}/deny", body, key=idempotency_key)
        )

    @call
    async def wait(self, timeout: Duration | None = None) -> A:
        """Until it is no longer pending. Only the status `approved` means yes."""
        deadline = None if timeout is None else time.monotonic() + seconds(timeout)
        while True:
            left = _POLL_SECONDS if deadline is None else max(0, deadline - time.monotonic())
            params = {"wait": min(left, _POLL_SECONDS)}
            with contextlib.suppress(RateLimitError):  # which comes only when `left` has passed
                body = await self._client.json("GET", f"/approvals/{self.id}", params=params, patience=left)
                if body["settled"]:
                    return self._take(body)
            if deadline is not None and time.monotonic() >= deadline:
                message = f"approval {self.id} has no answer yet; it stays open, and you can wait again"
                raise WaitTimeoutError(message, sandbox_id=self.sandbox_id)

    @call
    async def read(self, path: str) -> bytes:
        """A guarded file as it was when the question was asked, or its start if `truncated`."""
        async with self._client.stream("GET", f"/approvals/{self.id}/file", params={"path": path}) as reply:
            return await reply.read()


class Approval(BaseApproval[Sync, "Approval"]):
    """A question that a sandbox sleeps on."""

    _blocking = True


class AsyncApproval(BaseApproval[Async, "AsyncApproval"]):
    """`Approval` for asyncio."""

    _blocking = False


class Asking(SandboxHandle[M]):
    @call
    async def ask(
        self,
        question: str,
        action: Any = None,
        guard: Sequence[str | os.PathLike[str]] | str | None = None,
        expires_in: Duration | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> BaseApproval[M, Any]:
        """Take a checkpoint and sleep until a person decides. This returns as soon as it sleeps."""
        paths = [guard] if isinstance(guard, str | os.PathLike) else guard or []
        body = {"question": question, "action": action, "guard": paths, "expires_in": seconds(expires_in)}
        made = await self._client.json("POST", f"{self._path}/approvals", body, key=idempotency_key)
        kind: Any = Approval if self._client.blocking else AsyncApproval
        return cast(BaseApproval[M, Any], kind(self._client, made))
