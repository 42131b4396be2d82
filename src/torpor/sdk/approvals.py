"""Approvals: asking a person, and deciding."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from torpor.errors import RateLimitError, WaitTimeoutError
from torpor.sdk.base import Handle, SandboxHandle
from torpor.sdk.client import Client
from torpor.sdk.values import Duration, Value, seconds, segment

ApprovalStatus = Literal["pending", "approved", "denied", "expired", "stale", "cancelled"]

_POLL_SECONDS = 25  # shorter than a proxy's idle timeout


@dataclasses.dataclass(frozen=True)
class GuardedFile(Value):
    """A file that the reviewer sees. If it changes before the decision, the approval becomes stale."""

    path: str
    """Its path in the sandbox."""
    size: int
    """Its size in bytes when the question was asked."""
    sha256: str
    """The digest of its content at that moment."""
    truncated: bool
    """Whether only its start was kept for the reviewer."""


class BaseApproval(Handle):
    """The fields of an approval, as this handle last saw them."""

    id: str
    """The approval's id."""
    sandbox_id: str
    """The sandbox that asked."""
    kind: Literal["outside", "inside", "connection"]
    """What asked: `outside` is `ask()`, `inside` is `torpor ask`, and `connection` is a held connection."""
    status: ApprovalStatus
    """Where it stands. Only `approved` means yes; `stale` means that a guarded file had changed."""
    question: str
    """The text that the reviewer sees."""
    action: Any
    """Any JSON that was given to show the reviewer."""
    action_text: str | None
    """The action as JSON text, with each number as it was written. A parser may round those in `action`."""
    command: list[str] | None
    """The command that `torpor ask` runs after a yes."""
    cwd: str | None
    """The folder in which that command runs."""
    allow: list[str]
    """The hosts that a yes lets the sandbox reach."""
    guards: list[GuardedFile]
    """The files that must not change before the decision."""
    key: str | None
    """The key that `torpor ask` was given, by which a repeated question finds this approval."""
    url: str | None
    """The page on which its holder can decide. None for an API key that may not decide."""
    comment: str | None
    """What the reviewer wrote."""
    decided_by: str | None
    """Who decided."""
    always: bool
    """Whether a held connection's destination was added to the egress rules."""
    reason: str | None
    """Why it is stale or cancelled."""
    note: str | None
    """What a reviewer should know about a question that is asked again."""
    may_have_run: bool
    """Whether its command may already have run, before a rollback or a recovery."""
    previous_id: str | None
    """The earlier approval whose question this one repeats."""
    from_sandbox_id: str | None
    """The sandbox that asked first, if a fork or a promotion repeated the question."""
    checkpoint_id: str | None
    """The checkpoint that was taken with the question."""
    exit_code: int | None
    """The exit code of its command, once that has ended."""
    created_at: float
    """When it was asked, as Unix time."""
    expires_at: float | None
    """When it expires without a decision, as Unix time."""
    decided_at: float | None
    """When it was decided, expired or was cancelled, as Unix time."""
    delivered_at: float | None
    """When the decision reached the sandbox, as Unix time."""

    def __init__(self, client: Client, body: Mapping[str, Any]) -> None:
        self._client = client
        self._take(body)

    def _take(self, body: Mapping[str, Any]) -> Self:
        vars(self).update({name: value for name, value in body.items() if not hasattr(type(self), name)})
        self.guards = [GuardedFile.from_json(each) for each in body["guards"]]
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.status}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseApproval) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)


class AsyncApproval(BaseApproval):
    """A question that a sandbox sleeps on. Its fields are as of this handle's last call."""

    @classmethod
    async def get(cls, approval_id: str) -> Self:
        """Find an approval by its id."""
        client = cls._connect()
        return cls(client, await client.json("GET", f"/approvals/{segment(approval_id)}"))

    @classmethod
    async def list(
        cls,
        status: ApprovalStatus | Sequence[ApprovalStatus] | None = "pending",
        sandbox: str | SandboxHandle | None = None,
    ) -> builtins.list[AsyncApproval]:
        """List approvals, oldest first. `status=None` gives all; `sandbox` is a handle, an id or a name."""
        client, found = cls._connect(), builtins.list[AsyncApproval]()
        params = {"status": status, "sandbox": getattr(sandbox, "id", sandbox), "limit": 200, "after": 0}
        while params["after"] is not None:
            page = await client.json("GET", "/approvals", params=params)
            found += (cls(client, body) for body in page["items"])
            params["after"] = page["next"]
        return found

    async def refresh(self) -> Self:
        """Bring its fields up to date, and return it."""
        return self._take(await self._client.json("GET", f"/approvals/{self.id}"))

    async def approve(
        self, comment: str | None = None, *, always: bool = False, idempotency_key: str | None = None
    ) -> Self:
        """Wake the sandbox with a yes. If a guarded file has changed, the status becomes `stale` instead.

        With `always`, a held connection's destination joins the sandbox's egress rules.
        """
        body = {"comment": comment, "always": always}
        return self._take(
            await self._client.json("POST", f"/approvals/{self.id}/approve", body, key=idempotency_key)
        )

    async def deny(self, comment: str | None = None, *, idempotency_key: str | None = None) -> Self:
        """Wake the sandbox with a no."""
        body = {"comment": comment}
        return self._take(
            await self._client.json("POST", f"/approvals/{self.id}/deny", body, key=idempotency_key)
        )

    async def wait(self, timeout: Duration | None = None) -> Self:
        """Wait until it is no longer pending, and return it. Only the status `approved` means yes."""
        deadline = None if timeout is None else time.monotonic() + seconds(timeout)
        while True:
            left = _POLL_SECONDS if deadline is None else max(0, deadline - time.monotonic())
            params = {"wait": min(left, _POLL_SECONDS)}
            with contextlib.suppress(RateLimitError):  # which comes only when `left` has passed
                body = await self._client.json("GET", f"/approvals/{self.id}", params=params, max_wait=left)
                if body["settled"]:
                    return self._take(body)
            if deadline is not None and time.monotonic() >= deadline:
                message = f"approval {self.id} has no answer yet; it stays open, and you can wait again"
                raise WaitTimeoutError(message, sandbox_id=self.sandbox_id)

    async def read(self, path: str, *, whole: bool = False) -> bytes:
        """Read a guarded file as it was when the question was asked.

        Of one that is `truncated` this gives the start, unless `whole` has it read from the checkpoint.
        """
        params = {"path": path, "whole": whole}
        async with self._client.stream("GET", f"/approvals/{self.id}/file", params=params) as reply:
            return await reply.read()


class ApprovalCalls(SandboxHandle):
    async def ask(
        self,
        question: str,
        action: Any = None,
        guard: Sequence[str | os.PathLike[str]] | str | None = None,
        expires_in: Duration | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> AsyncApproval:
        """Take a checkpoint and sleep until a person decides. This returns as soon as it sleeps."""
        paths = [guard] if isinstance(guard, str | os.PathLike) else guard or []
        body = {"question": question, "action": action, "guard": paths, "expires_in": seconds(expires_in)}
        made = await self._client.json("POST", f"{self._path}/approvals", body, key=idempotency_key)
        return AsyncApproval(self._client, made)
