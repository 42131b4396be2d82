"""Sends webhooks about approvals, by the Standard Webhooks convention (standardwebhooks.com).

A message joins the outbox in the transaction of the change that it tells of, and leaves it once the
receiver has taken it. So it arrives at least once, and a receiver that is down delays nothing else.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import datetime
import email.utils
import hashlib
import json
import logging
from typing import TYPE_CHECKING, Any, Literal

import sqlalchemy as sa
from pydantic import HttpUrl, SecretStr, ValidationInfo, field_validator

from torpor.core.feature import Feature
from torpor.core.host import Host
from torpor.core.ids import new_id
from torpor.core.tasks import Job
from torpor.features.approvals import links, views
from torpor.features.approvals.store import ApprovalStore
from torpor.features.approvals.webhook_messages import keys_of, sign, slack_body
from torpor.records import outbox
from torpor.records.approvals import ApprovalRecord
from torpor.records.database import after_commit
from torpor.records.outbox import table
from torpor.settings import Section

if TYPE_CHECKING:
    import httpx

# Seconds before each further attempt: about three days in all.
_BACKOFF = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 18000, 36000, 50400, 72000, 86400)
_ATTEMPT_SECONDS = 15
_AT_ONCE = 8
_SLACK_SPACING = 1.0  # seconds; Slack takes one message a second
_NOT_SENT = ("approval_delivered", "approval_finished")

log = logging.getLogger(__name__)


class WebhookSettings(Section):
    webhook_url: HttpUrl | None = None
    webhook_format: Literal["standard", "slack"] = "standard"
    webhook_secret: SecretStr | None = None

    @field_validator("webhook_format", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("webhook_secret")
    @classmethod
    def _usable(cls, secret: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        advice = "make one with: echo whsec_$(openssl rand -base64 32)"
        if secret is None:
            if info.data.get("webhook_url") and info.data.get("webhook_format") == "standard":
                raise ValueError(f"a webhook needs a secret to sign with; {advice}")
            return None
        if keys_of(text := secret.get_secret_value().strip()):
            return SecretStr(text)
        raise ValueError(f"what follows whsec_ must be base64; {advice}")


@dataclasses.dataclass(frozen=True)
class _Failure:
    reason: str  # without the URL, which may be a secret itself
    is_final: bool = False
    retry_after: float = 0


class Webhooks(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._settings = WebhookSettings.load()
        self._job: Job | None = None
        self._is_slack = self._settings.webhook_format == "slack"
        self._receiver = hashlib.sha256(str(self._settings.webhook_url).encode()).hexdigest()

    async def start(self) -> None:
        if self._settings.webhook_url is not None:
            self.host.use(ApprovalStore).watchers.append(self._queue)

    async def started(self) -> None:
        if self._settings.webhook_url is not None:
            self._job = self.host.tasks.job(self._send_due)

    def look_again(self) -> None:
        """Check the outbox now, since another host may have left messages in it."""
        if self._job is not None:
            self._job.run_by()

    def _queue(self, connection: sa.Connection, approval: ApprovalRecord, event: str) -> None:
        if event in _NOT_SENT:
            return
        now = self.host.clock.now()
        message = {
            "version": 1,
            "type": f"approval.{'requested' if event == 'asked' else approval.status}",
            "timestamp": datetime.datetime.fromtimestamp(now, datetime.UTC).isoformat(),
            "data": views.view(self.host, approval).model_dump(mode="json")
            | {"project_id": approval.project_id},
        }
        row = {"id": new_id("msg_"), "project_id": approval.project_id, "message": message}
        connection.execute(table.insert(), row | {"attempts": 0, "due_at": now})
        after_commit(connection, lambda: self._job.run_by() if self._job else None)

    async def _send_due(self) -> float | None:
        def claim(connection: sa.Connection) -> list[sa.Row[Any]]:
            now = self.host.clock.now()
            if now < outbox.opens_at(connection, self._receiver):
                return []
            until = now + _ATTEMPT_SECONDS + 1
            rows = outbox.claim(connection, now, until, 1 if self._is_slack else _AT_ONCE)
            if rows and self._is_slack:
                outbox.set_gate(connection, self._receiver, until)
            return rows

        if rows := await self.host.records.write(claim):
            async with await asyncio.to_thread(_client) as client:
                await asyncio.gather(*(self._attempt(client, row) for row in rows))
        return await self.host.records.read(lambda connection: outbox.next_due(connection, self._receiver))

    async def _attempt(self, client: httpx.AsyncClient, row: sa.Row[Any]) -> None:
        failure, mine = await self._post(client, row.id, row.message), table.c.id == row.id

        def write(connection: sa.Connection) -> None:
            now, wait = self.host.clock.now(), failure.retry_after if failure else 0
            if self._is_slack:
                outbox.set_gate(connection, self._receiver, now + max(wait, _SLACK_SPACING))
            elif wait and now + wait > outbox.opens_at(connection, self._receiver):
                outbox.set_gate(connection, self._receiver, now + wait)
            if failure and not failure.is_final and row.attempts < len(_BACKOFF):
                due_at = now + _BACKOFF[row.attempts]
                connection.execute(
                    table.update().where(mine), {"attempts": row.attempts + 1, "due_at": due_at}
                )
                return
            connection.execute(table.delete().where(mine))
            if failure:
                approval = row.message["data"]
                data = {"approval": approval["id"], "reason": failure.reason}
                self.host.events.add(
                    connection, row.project_id, approval["sandbox_id"], "webhook_failed", data
                )

        if failure:
            log.warning("webhook %s was not taken (attempt %d): %s", row.id, row.attempts + 1, failure.reason)
        await self.host.records.write(write)

    async def _post(
        self, client: httpx.AsyncClient, message_id: str, message: dict[str, Any]
    ) -> _Failure | None:
        import httpx

        settings, now, approval = self._settings, int(self.host.clock.now()), message["data"]
        approval = approval | {"url": links.url(self.host, approval["id"])}
        body = json.dumps(slack_body(approval) if self._is_slack else message | {"data": approval}).encode()
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(now),
        }
        if settings.webhook_secret is not None:
            headers["webhook-signature"] = sign(
                settings.webhook_secret.get_secret_value(), message_id, now, body
            )
        try:
            async with (
                asyncio.timeout(_ATTEMPT_SECONDS),
                client.stream("POST", str(settings.webhook_url), content=body, headers=headers) as reply,
            ):
                if reply.is_success:
                    return None
                wait = _retry_after(reply.headers.get("retry-after", ""), self.host.clock.now())
                return _Failure(f"the receiver answered {reply.status_code}", reply.status_code == 410, wait)
        except (httpx.HTTPError, TimeoutError) as error:
            return _Failure(type(error).__name__)


def _retry_after(header: str, now: float) -> float:
    """Parse `Retry-After`, a number or a date, into seconds, up to the longest back-off."""
    seconds = 0.0
    with contextlib.suppress(ValueError, OverflowError):
        seconds = (
            float(header)
            if header.isdecimal()
            else email.utils.parsedate_to_datetime(header).timestamp() - now
        )
    return min(max(seconds, 0), _BACKOFF[-1])


def _client() -> httpx.AsyncClient:
    """Make the HTTP client. Call it in a thread, since loading httpx and the certificates is slow."""
    import httpx

    # No proxy can reach these.
    direct = {f"all://{name}": None for name in ("localhost", "127.0.0.1", "[::1]")}
    return httpx.AsyncClient(timeout=None, mounts=direct)
