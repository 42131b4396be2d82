"""A sandbox as E2B sees it."""

from __future__ import annotations

import math
from typing import Any

from pydantic import BaseModel

from torpor.core.host import Host
from torpor.core.principal import Principal
from torpor.core.slots import not_found
from torpor.e2b import tokens
from torpor.e2b.bodies import rfc3339
from torpor.errors import NotFoundError
from torpor.features.timers import run_timeout
from torpor.records.e2b import EXTRA
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import MAX_SECONDS
from torpor.routes.access import Call

ENVD_VERSION = "0.6.4"  # the SDKs choose what to use by it
# E2B knows two states. One that sleeps is paused, and resumes by itself.
STATES = {"running": [State.RUNNING], "paused": [State.PAUSED, State.SLEEPING, State.STOPPED]}


class E2bSettings(BaseModel):
    """A sandbox's settings that only the E2B API reads.

    It is a stored format; native sandboxes have the defaults.
    """

    version: int = 1
    template: str | None = None
    at_home: bool = False  # its template names no working folder, although its image has one
    public: bool = False
    mask_host: str | None = None
    internet: bool | None = None
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    quoted: list[str] = []  # the secrets that it has only for its header rules


def settings_of(record: SandboxRecord) -> E2bSettings:
    return E2bSettings.model_validate(record.spec.extra.get(EXTRA, {}))


def template_of(record: SandboxRecord) -> str:
    return settings_of(record).template or record.spec.image


def working_folder(record: SandboxRecord) -> str | None:
    """Where the commands of every user start. With None, that is the user's home."""
    return None if settings_of(record).at_home else record.build.image_config.get("workdir")


def resumes_itself(record: SandboxRecord) -> bool:
    return (timer := run_timeout.timeout_of(record)) is not None and timer.then == "sleep"


def variables(record: SandboxRecord) -> dict[str, str]:
    """The variables that E2B gives each process, except those that the sandbox sets itself."""
    added = {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": record.id, "E2B_TEMPLATE_ID": template_of(record)}
    return {name: value for name, value in added.items() if name not in record.spec.env}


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
    spec, settings, timer = record.spec, settings_of(record), run_timeout.timeout_of(record)
    network = {
        "allowPublicTraffic": settings.public,
        "allowOut": settings.allow_out,
        "denyOut": settings.deny_out,
        "maskRequestHost": settings.mask_host,
    }
    shown = _identity(record) | {
        "startedAt": rfc3339(record.created_at),
        "endAt": rfc3339(_end(record)),
        "cpuCount": math.ceil(spec.cpus),
        "memoryMB": spec.memory_mb,
        "diskSizeMB": spec.disk_mb,
        "state": "running" if record.state is State.RUNNING else "paused",
        "metadata": record.labels,
        "allowInternetAccess": settings.internet,
        "network": {name: value for name, value in network.items() if value is not None},
        "volumeMounts": [{"name": use.partition(":")[0], "path": path} for path, use in spec.volumes.items()],
        "lifecycle": {
            "onTimeout": "pause" if timer and timer.then != "terminate" else "kill",
            "autoResume": resumes_itself(record) or record.state is State.SLEEPING,
        },
    }
    if record.state is not State.RUNNING:
        shown["pauseMode"] = "filesystem" if record.state is State.STOPPED else "full"
    return shown
