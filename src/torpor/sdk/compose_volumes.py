"""Keeps a Compose project's named volumes from one `down` to the next `up`.

Such a volume is a folder on its service's own disk, so that it forks and rolls back with the service. `down`
keeps that disk as a named checkpoint of files, from which `up` copies the folder.
"""

from __future__ import annotations

import contextlib
import json
import secrets
import tempfile

from blake3 import blake3

from torpor.errors import ConflictError, InvalidError, NotFoundError, WaitTimeoutError
from torpor.sdk import transfers
from torpor.sdk.client import Client
from torpor.sdk.sandbox import AsyncSandbox

PROCESS = "service"  # the name of a service's process
KEPT, STOP = "compose.volumes", "compose.stop"  # a member's labels: its volumes, and how to end its service
_PATHS = "/var/lib/torpor/volumes"  # a file for each volume that has been filled, which holds its path


def _prefix(project: str) -> str:
    return f"compose.{project[:16]}-{blake3(project.encode()).hexdigest(4)}."


def _volume_prefix(project: str, volume: str) -> str:
    return f"{_prefix(project)}{volume[:12]}-{blake3(volume.encode()).hexdigest(4)}."


async def _kept(client: Client, prefix: str) -> list[str]:
    """The ids of the checkpoints whose names begin so, oldest first."""
    found = sorted(await client.json("GET", "/checkpoints"), key=lambda each: each["created_at"])
    return [each["id"] for each in found if each["name"].startswith(prefix)]


async def _delete(client: Client, checkpoints: list[str]) -> None:
    for each in checkpoints:
        await client.json("DELETE", f"/checkpoints/{each}")


async def forget(client: Client, project: str) -> None:
    await _delete(client, await _kept(client, _prefix(project)))


async def stop(sandbox: AsyncSandbox, *, keep_in: str | None) -> None:
    """End a member's service as its file says, if it has data. Then keep its volumes, for that project."""
    info = await sandbox.info()
    volumes = info.labels.get(KEPT, "").split() if keep_in else []
    if volumes and info.state != "running":
        await (sandbox.start() if info.state in ("stopped", "failed") else sandbox.resume())
    elif not volumes and not (STOP in info.labels and (info.mounts or info.volumes)):
        return
    signal, seconds = json.loads(info.labels[STOP])
    with contextlib.suppress(NotFoundError, ConflictError):  # it has ended already
        service = await sandbox.process(PROCESS)
        try:
            await service.kill(signal)
        except InvalidError:  # an image can name any signal
            await service.kill("TERM")
        with contextlib.suppress(WaitTimeoutError):
            await service.wait(seconds)
        await service.kill()
    for volume in volumes:
        if await sandbox.files.exists(f"{_PATHS}/{volume}", user="root"):  # or else `up` was cut off
            former = await _kept(sandbox._client, prefix := _volume_prefix(str(keep_in), volume))
            await sandbox.checkpoint(prefix + secrets.token_hex(3), memory=False)
            await _delete(sandbox._client, former)


async def restore(sandbox: AsyncSandbox, project: str, volume: str, path: str) -> None:
    """Put what was kept of a volume at `path`, with its owners."""
    client, note = sandbox._client, f"{_PATHS}/{volume}"
    if kept := await _kept(client, _volume_prefix(project, volume)):
        body = {"checkpoint": kept[-1], "egress": [], "volumes": {}, "mounts": {}, "ttl": 86400}
        async with AsyncSandbox(
            client, await client.json("POST", "/sandboxes", body), created=True
        ) as former:
            former_path = await former.files.read_text(note, user="root")
            await _copy(former, former_path, sandbox, path)
    await sandbox.files.write(note, path, user="root")


async def _copy(source: AsyncSandbox, source_path: str, target: AsyncSandbox, path: str) -> None:
    client = source._client
    with tempfile.TemporaryFile() as tar:
        params = {"path": source_path, "user": "root"}
        async with client.stream("GET", f"{source._path}/files/tar", params=params) as reply:
            await transfers.receive(client, reply, tar.write, None)
        await target.files.remove(path, user="root")
        options = {"path": path, "user": "root", "keep_owners": True}
        await transfers.send(
            client, "PUT", f"{target._path}/files/tar", lambda: transfers.from_start(tar), params=options
        )
