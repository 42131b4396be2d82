"""A sandbox as E2B sees it."""

from __future__ import annotations

import math
from typing import Any

from pydantic import BaseModel

from torpor.core.host import Host
from torpor.core.principal import Principal
from torpor.core.slots import not_found
from torpor.e2b import tokens
from torpor.e2b.bodies import moment
from torpor.errors import NotFoundError
from torpor.features.timers import run_timeout
from torpor.records.e2b import EXTRA
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import MAX_SECONDS
from torpor.routes.access import Call

ENVD_VERSION = "0.6.4"  # the SDKs choose what to use by it
# E2B knows two states. One that sleeps is paused, and resumes by itself.
STATES = {"running": [State.RUNNING], "paused": [State.PAUSED, State.SLEEPING, State.STOPPED]}


class Terms(BaseModel):
    """A sandbox's settings that only the E2B API reads.

    It is a stored format; native sandboxes have the defaults.
    """

    version: int = 1
    template: str | None = None
    public: bool = False
    mask_host: str | None = None
    internet: bool | None = None
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    quoted: list[str] = []  # the secrets that it has only for its header rules


def terms_of(record: SandboxRecord) -> Terms:
    return Terms.model_validate(record.spec.extra.get(EXTRA, {}))


def template_of(record: SandboxRecord) -> str:
    return terms_of(record).template or record.spec.image


def resumes_itself(record: SandboxRecord) -> bool:
    return (lease := run_timeout.timeout_of(record)) is not None and lease.then == "sleep"


def variables(record: SandboxRecord) -> dict[str, str]:
    """The variables that E2B gives each process, except those that the sandbox sets itself."""
    told = {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": record.id, "E2B_TEMPLATE_ID": template_of(record)}
    return {name: value for name, value in told.items() if name not in record.spec.env}


async def existing(call: Call, reference: str) -> SandboxRecord:
    record = await call.sandbox(reference)
    if record.state is State.FAILED:
        message = f"sandbox {record.id} has failed ({record.reason}); `torpor start` boots it again"
        raise NotFoundError(message, code="sandbox_failed")
    if record.state is State.TERMINATED:
        raise not_found(reference)
    return record


def _identity(record: SandboxRecord) -> dict[str, Any]:
    names = {"templateID": (template := template_of(record)), "alias": template, "sandboxID": record.id}
    return names | {"clientID": "torpor", "envdVersion": ENVD_VERSION}


def with_tokens(host: Host, record: SandboxRecord, who: Principal) -> dict[str, Any]:
    """Describe a sandbox with its access tokens.

    `domain` is left out, so the client's `E2B_DOMAIN` applies.
    """
    traffic = tokens.for_traffic(host, record.id, who.key_id)
    access = tokens.issue(host, record.id, who.key_id)
    return _identity(record) | {"envdAccessToken": access, "trafficAccessToken": traffic}


def _end(record: SandboxRecord) -> float:
    if record.state is not State.RUNNING:
        return record.changed_at
    return min(filter(None, (run_timeout.end_of(record), record.expires_at, record.created_at + MAX_SECONDS)))


def detail(record: SandboxRecord) -> dict[str, Any]:
    spec, terms, lease = record.spec, terms_of(record), run_timeout.timeout_of(record)
    network = {
        "allowPublicTraffic": terms.public,
        "allowOut": terms.allow_out,
        "denyOut": terms.deny_out,
        "maskRequestHost": terms.mask_host,
    }
    shown = _identity(record) | {
        "startedAt": moment(record.created_at),
        "endAt": moment(_end(record)),
        "cpuCount": math.ceil(spec.cpus),
        "memoryMB": spec.memory_mb,
        "diskSizeMB": spec.disk_mb,
        "state": "running" if record.state is State.RUNNING else "paused",
        "metadata": record.labels,
        "allowInternetAccess": terms.internet,
        "network": {name: value for name, value in network.items() if value is not None},
        "volumeMounts": [{"name": use.partition(":")[0], "path": path} for path, use in spec.volumes.items()],
        "lifecycle": {
            "onTimeout": "pause" if lease and lease.then != "terminate" else "kill",
            "autoResume": resumes_itself(record) or record.state is State.SLEEPING,
        },
    }
    if record.state is not State.RUNNING:
        shown["pauseMode"] = "filesystem" if record.state is State.STOPPED else "full"
    return shown
