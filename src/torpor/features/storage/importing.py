"""Makes a running sandbox from an export. The record comes last, so a refusal leaves nothing behind."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Set
from pathlib import Path

import sqlalchemy as sa
from blake3 import blake3
from pydantic import ValidationError

from torpor import durable, faults
from torpor.checkpoints import manifest
from torpor.checkpoints.archive import export as file_format
from torpor.checkpoints.artifacts import discard
from torpor.checkpoints.chunks import recipes
from torpor.checkpoints.manifest import Manifest
from torpor.checkpoints.segments import chain
from torpor.core.builds import image_of
from torpor.core.host import Host, coded_errors
from torpor.core.idempotency import Receipt
from torpor.core.ids import new_id
from torpor.core.lifecycle import commits, creating, launching, saving
from torpor.errors import DamagedError, InvalidError, UnavailableError
from torpor.features.storage import metadata
from torpor.features.storage.metadata import CheckpointMetadata
from torpor.features.storage.transfers import Transfers
from torpor.records import sandboxes
from torpor.records.checkpoints import CheckpointKind, CheckpointRecord
from torpor.records.sandboxes import SandboxRecord
from torpor.units import format_size


@dataclasses.dataclass(frozen=True)
class ImportRequest:
    project_id: str
    name: str | None = None  # by default the name that it had, if that is free
    trust_runtime: bool = False


async def import_sandbox(
    transfers: Transfers, request: ImportRequest, stream: AsyncIterator[bytes], key: str | None = None
) -> SandboxRecord:
    """Import an export, once for each idempotency key.

    The header has every file's digest, so it serves as the request's fingerprint.
    """
    host, reader = transfers.host, file_format.Reader(stream)
    with coded_errors():
        about, contents = _parse(await reader.read_header(), reader)
        fingerprint = blake3(f"import {request} {about.model_dump_json()}".encode()).hexdigest()

        async def work(receipt: Receipt[SandboxRecord]) -> SandboxRecord:
            return await host.tasks.shielded(_import(transfers, request, reader, about, contents, receipt))

        return await host.receipts.once(request.project_id, key, fingerprint, SandboxRecord, work)


async def _import(
    transfers: Transfers,
    request: ImportRequest,
    reader: file_format.Reader,
    about: CheckpointMetadata,
    contents: Manifest,
    receipt: Receipt[SandboxRecord],
) -> SandboxRecord:
    host = transfers.host
    manifest.refuse_other_cpu(contents)
    host.runtime(about.build.runtime)
    if contents.memory and not request.trust_runtime:
        await _refuse_other_runtime(host, about)
    checkpoint = CheckpointRecord(
        id=new_id("cp"),
        project_id=request.project_id,
        sandbox_id="",
        parent_id=None,
        name=None,
        kind=CheckpointKind.AUTO,
        memory=contents.memory,
        size_bytes=contents.size,
        digest=blake3(about.manifest.encode()).hexdigest(),
        spec=about.spec,
        build=about.build,
        created_at=host.clock.now(),
    )
    planned = await _plan(host, request, about, checkpoint)
    checkpoint = dataclasses.replace(checkpoint, sandbox_id=planned.id, spec=planned.spec)

    def also(connection: sa.Connection) -> None:
        commits.add_checkpoint(host, connection, checkpoint)
        host.events.add(connection, request.project_id, planned.id, "imported", {"from": about.sandbox_id})

    needed = metadata.needs(about.build, contents.memory)
    with _arriving(transfers, needed), host.ready.using(checkpoint.id):
        lacking = {digest for digest in needed if not await asyncio.to_thread(host.artifacts.whole, digest)}
        try:
            # The home may have a file from another project, which knowing its digest must not give away.
            claimed = {digest for digest in needed - lacking if not host.builds.is_built_in(digest)}
            await _unpack(host, reader, checkpoint, lacking, claimed)
            checkpoint = await _store(host, checkpoint)
            faults.point("import-unpacked")
            await host.cluster.share_checkpoint(checkpoint)
            guest = await launching.start_guest(host, planned, checkpoint)
            started = [(planned, guest)]
            (record,) = await creating.register(
                host, started, None, lambda c, made: receipt(c, made[0]), also
            )
        except Exception:
            await asyncio.to_thread(host.checkpoints.remove, checkpoint.id)
            raise
    return record


@contextlib.contextmanager
def _arriving(transfers: Transfers, digests: Set[str]) -> Iterator[None]:
    transfers.arriving += Counter(digests)
    try:
        yield
    finally:
        transfers.arriving -= Counter(digests)


def _parse(header: object, reader: file_format.Reader) -> tuple[CheckpointMetadata, Manifest]:
    try:
        about = CheckpointMetadata.model_validate(header)
    except (ValidationError, InvalidError):
        raise file_format.damaged("its description of the sandbox is not valid") from None
    contents = manifest.parse(about.manifest.encode())
    expected = {name: ("file", file.size) for name, file in contents.files.items()}
    expected |= {"": ("folder", 0), manifest.NAME: ("file", len(about.manifest.encode()))}
    found = {entry.path: (entry.kind, entry.size) for entry in reader.trees.get(metadata.CHECKPOINT, ())}
    if (
        found != expected
        or any(file.chunked or name.endswith(recipes.SUFFIXES) for name, file in contents.files.items())
        or (contents.artifacts, contents.runtime) != (about.build.digests, about.build.runtime)
        or image_of(about.build).digest != about.build.image
        or about.spec.runtime != about.build.runtime
        or not metadata.needs(about.build, contents.memory) <= reader.trees.keys()
    ):
        raise file_format.damaged("its files are not those that its manifest names")
    if image_of(about.build).start:  # if it is ever warmed up again, then within the rules that get checked
        image = about.build.image_config | {"egress": about.spec.egress}
        about.build = about.build.model_copy(update={"image_config": image})
    return about, contents


async def _refuse_other_runtime(host: Host, about: CheckpointMetadata) -> None:
    """Refuse an export that needs a runtime build which this host does not already use.

    The runtime runs outside the sandbox, so one that comes from a file is never run unasked.
    """
    program = about.build.program

    def in_use(connection: sa.Connection) -> bool:
        box = sandboxes.table.c
        query = sa.select(box.id).where(box.build["program"].as_string() == program).limit(1)
        return connection.scalar(query) is not None

    if await host.records.read(in_use):
        return
    own = host.artifacts.path((await host.builds.fresh(about.spec, image_of(about.build))).program)
    if not await asyncio.to_thread(host.runtime(about.build.runtime).is_same_program, own, program):
        raise DamagedError(
            f"the export was made with another build of {about.build.runtime} ({program[:12]}), and its "
            "memory restores only on that. The file holds that build: if you trust the file to run a program "
            "on this host, import it with --trust-runtime. Or stop the sandbox, and export its files alone",
            code="runtime_mismatch",
        )


async def _plan(
    host: Host, request: ImportRequest, about: CheckpointMetadata, checkpoint: CheckpointRecord
) -> SandboxRecord:
    def choose_name(connection: sa.Connection) -> str | None:
        sandboxes.refuse_taken_name(connection, request.project_id, request.name, "")
        free = about.name and not sandboxes.named(connection, request.project_id, about.name)
        return request.name or (about.name if free else None)

    create = creating.CreateRequest(
        request.project_id, name=await host.records.read(choose_name), labels=about.labels
    )
    build = await host.builds.to_restore(about.spec, checkpoint)
    # Anyone may have written the file, so it never decides which of the host's folders a guest gets.
    return await creating.new_record(host, create, about.spec.changed(mounts={}), build, checkpoint)


def _has_digest(path: Path, digest: str) -> bool:
    return durable.digest(path) == digest


async def _store(host: Host, checkpoint: CheckpointRecord) -> CheckpointRecord:
    """Store the files that have arrived as those of any new checkpoint."""
    folder = host.checkpoints.folder(checkpoint.id)
    (folder / manifest.NAME).unlink()
    try:
        async with saving.sealing(host, checkpoint, flat=chain.is_chain(folder)) as sealer:
            return await saving.finish(sealer, checkpoint)
    except (ValueError, TypeError, AttributeError):
        raise file_format.damaged(f"its {manifest.DETAILS} is not valid") from None


async def _unpack(
    host: Host, reader: file_format.Reader, checkpoint: CheckpointRecord, lacking: Set[str], claimed: Set[str]
) -> None:
    """Unpack and verify the checkpoint.

    Artifacts in `lacking` are kept, and those in `claimed` only checked.
    """
    labels = metadata.CHECKPOINT, *lacking, *claimed
    size = sum(map(reader.size, labels))
    if size > (free := shutil.disk_usage(host.home).free):
        message = f"the import needs {format_size(size)}, and TORPOR_HOME has {format_size(free)} free"
        raise UnavailableError(message, code="host_disk_full")
    staged = host.checkpoints.stage()
    try:
        targets: dict[str, Path] = {label: staged / label for label in labels}
        await reader.unpack(targets)
        await asyncio.to_thread(host.checkpoints.publish, targets[metadata.CHECKPOINT], checkpoint.id)
        try:
            await asyncio.to_thread(host.checkpoints.verify, checkpoint.id, checkpoint.digest)
        except DamagedError:
            raise file_format.damaged("its checkpoint does not match its manifest") from None
        for digest in (*claimed, *lacking):
            check = host.artifacts.adopt if digest in lacking else _has_digest
            if not await asyncio.to_thread(check, targets[digest], digest):
                raise file_format.damaged(f"the artifact {digest[:12]} does not match its digest")
    finally:
        await asyncio.to_thread(discard, staged)
