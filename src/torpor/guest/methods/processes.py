"""The table of processes, and the calls that start, read, feed and signal them."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import time
from typing import Any

from .. import steps
from ..agent import agent
from ..frames import dump
from ..output import DIGEST, INFO, RECORD
from ..process import MAX_WRITE, Process
from ..process_output import Reader
from ..streams import CallError, Stream, message
from ..trees import host_disk

KEPT_FINISHED = 256  # of those from exec, and as many again from spawn
KEPT_BYTES_IN_ALL = 256 << 20
SERVICES = "/var/lib/torpor/services.json"  # among the sandbox's files, which are all that stop() keeps
_SERVICES_VERSION = 1
_ENDING_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)

_REMEMBERED = 16384

table: dict[str, Process] = {}  # in order of starting
_forgotten: dict[str, int | None] = {}  # exit codes by id, so that a late retry does not run a command twice


def find(reference: str) -> Process:
    """Find a process by id, by name, or as `pid:N`."""
    named = (one for one in reversed(table.values()) if reference in (one.name, f"pid:{one.pid}"))
    if (process := table.get(reference) or next(named, None)) is None:
        message = f"there is no process {reference[:200]!r}; processes() or `torpor ps` lists them"
        raise CallError("process_not_found", message, "NotFoundError")
    return process


def _trim(changed: Process) -> None:
    """Forget the oldest finished processes, and drop the output that is least likely to be missed."""
    if changed.state == "exited":
        if "command_sha256" in changed.spec:  # hundreds of long ones would fill the memory
            changed.spec["command"] = changed.describe()["command"]
        if changed.spec.get("restart") and changed.id in table:
            with contextlib.suppress(CallError):
                _save_services()
        kind = changed.spec.get("background")
        finished = [one for one in table.values() if one.ended_at and one.spec.get("background") == kind]
        for process in sorted(finished, key=lambda one: one.ended_at)[:-KEPT_FINISHED]:
            if not process.collector.readers:
                table.pop(process.id).output.clear()
                _forgotten[process.id] = process.exit_code
        while len(_forgotten) > _REMEMBERED:
            del _forgotten[next(iter(_forgotten))]
    while changed.output.stored and sum(one.output.stored for one in table.values()) > KEPT_BYTES_IN_ALL:
        min(
            (one for one in table.values() if one.output.stored),
            key=lambda one: (bool(one.collector.readers), one.ended_at or float("inf"), -one.output.stored),
        ).output.drop_oldest()


def _save_services() -> None:
    services = [process.spec for process in table.values() if process.is_service]
    try:
        if not services:  # which works on a full disk too
            with contextlib.suppress(FileNotFoundError):
                os.unlink(SERVICES)
            return
        host_disk.require_space()
        os.makedirs(os.path.dirname(SERVICES), exist_ok=True)
        with open(os.open(f"{SERVICES}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(dump({"version": _SERVICES_VERSION, "services": services}))
        os.replace(f"{SERVICES}.new", SERVICES)
    except OSError as error:
        message = f"{SERVICES} cannot be written ({error.strerror}); free some space in the sandbox"
        raise CallError("service_not_saved", message, "LimitError") from None


async def receive_start(stream: Stream) -> tuple[dict[str, Any], bytes]:
    """Read a start's spec and input. A command that is too long for the call itself comes as a message."""
    spec = stream.params["spec"]
    if "command_sha256" in spec:
        spec = spec | (await stream.receive_message() or {})
    return spec, await stream.receive_exactly(min(stream.params.get("stdin_bytes", 0), MAX_WRITE))


def start_or_join(spec: dict[str, Any], stdin: bytes) -> Process:
    if (process := table.get(spec["id"])) is not None:
        by_digest = {"command": None} if "command_sha256" in spec else {}
        if process.spec | by_digest != spec | by_digest:
            message = "this idempotency key was used for another command or input; use a new key"
            raise CallError("idempotency_key_reused", message, "ConflictError")
        return process
    if spec["id"] in _forgotten:
        message = (
            f"the command with this idempotency key exited with {_forgotten[spec['id']]}, "
            "and its output is no longer kept; use a new key to run it again"
        )
        raise CallError("result_expired", message, "ConflictError")
    name = spec.get("name")
    if name and any(one.name == name and one.state != "exited" for one in table.values()):
        message = f"a process named {name!r} is running; kill it or choose another name"
        raise CallError("process_name_taken", message, "ConflictError")
    process = table[spec["id"]] = Process(spec, _trim)
    try:
        if process.is_service:
            _save_services()
        process.start(stdin)
    except BaseException:
        del table[process.id]
        if process.is_service:
            _save_services()
        raise
    return process


def _digest_record(stream: Stream, process: Process) -> bytes:
    if process.printed is None or not stream.params.get("digests"):
        return b""
    digest = str(process.printed).encode()
    return RECORD.pack(DIGEST, 0, len(digest)) + digest


async def _send_output(
    stream: Stream, process: Process, reader: Reader, follow: bool, joined: bool = False
) -> dict[str, Any]:
    output, stop = process.output, process.output.end
    process.collector.readers.add(reader)
    try:
        info = dump(process.describe() | {"joined": joined})
        await stream.send(RECORD.pack(INFO, reader.offset, len(info)) + info)
        while True:
            offset = reader.offset = max(reader.offset, output.start)
            if offset < (output.end if follow else stop):
                kind, data = output.read(offset)
                await stream.send(
                    _digest_record(stream, process) + RECORD.pack(kind, offset, len(data)) + data
                )
                reader.offset, reader.moved_at = offset + len(data), time.monotonic()
                process.collector.reader_moved()
            elif follow and process.state != "exited":
                await process.wait_for_change()
            else:
                return process.describe()
    finally:
        process.collector.readers.discard(reader)
        process.collector.reader_moved()


@agent.method("process.start")
async def start(stream: Stream) -> dict[str, Any]:
    """Start a process, or join the one with this id. With `follow`, go on as `process.output`."""
    spec, stdin = await receive_start(stream)
    joined = spec["id"] in table
    process = start_or_join(spec, stdin)
    if not stream.params.get("follow"):
        return process.describe() | {"joined": joined}
    return await _send_output(stream, process, Reader(0, is_owner=True), follow=True, joined=joined)


@agent.method("process.output")
async def read_output(stream: Stream) -> dict[str, Any]:
    params = stream.params
    generation, dot, recovery = (params.get("generation") or "").partition(".")
    if params.get("generation") is not None and generation != str(agent.config.get("generation")):
        message = (
            "a rollback, promote or restart replaced the process while it was being read; look it up again"
        )
        raise CallError("process_lost", message, "ConflictError")
    process, offset = find(params["process"]), params.get("offset", 0)
    if offset < 0:
        offset = max(process.output.end + offset, process.output.start)
    if process.recovery not in ("", dot + recovery) and (generation or offset > process.output.end):
        offset = min(offset, process.markers[-1].start)  # the reader has come from before the recovery
    reader = Reader(offset, bool(params.get("owner")))
    return await _send_output(stream, process, reader, params.get("follow", True))


@agent.method("process.get")
async def get(stream: Stream) -> dict[str, Any]:
    return find(stream.params["process"]).describe()


@agent.method("process.list")
async def list_all(stream: Stream) -> None:
    def described(process: Process) -> bytes:
        env = process.spec.get("env", {}) if process.state != "exited" else {}
        return message(process.describe() | {"env": env})

    await steps.send(stream, map(described, list(table.values())))


@agent.method("process.write")
async def write(stream: Stream) -> None:
    process = find(stream.params["process"])
    data = await stream.receive_exactly(min(stream.params.get("bytes", 0), MAX_WRITE))
    await process.write(data, stream.params["key"], last=bool(stream.params.get("close")))


@agent.method("process.signal")
async def send_signal(stream: Stream) -> dict[str, Any]:
    process, number = find(stream.params["process"]), stream.params["signal"]
    if process.is_service and number in _ENDING_SIGNALS:
        process.is_service = False
        with contextlib.suppress(CallError):  # a full disk must not protect the service that filled it
            _save_services()
    await process.signal(number)
    return process.describe()


@agent.method("process.resize")
async def resize(stream: Stream) -> None:
    find(stream.params["process"]).resize(stream.params["rows"], stream.params["cols"])


@agent.method("services.start")
async def start_services(stream: Stream) -> dict[str, Any]:
    """Start the services that the files name and that do not run yet."""
    try:
        with open(SERVICES, "rb") as file:
            saved = json.load(file)
        version, specs = saved["version"], {spec["id"]: spec for spec in saved["services"]}
    except FileNotFoundError:
        return {"started": 0}
    except (OSError, ValueError, KeyError, TypeError) as error:
        # An error here would fail every start, and the file can be mended only from inside.
        report = table["services"] = Process(
            {"id": "services", "name": "services", "background": True}, _trim
        )
        report.fail(f"{SERVICES} is damaged ({error}); spawn the services again")
        return {"started": 0}
    if version != _SERVICES_VERSION:
        message = f"{SERVICES} has version {version}; upgrade Torpor to start these services"
        raise CallError("format_too_new", message, "DamagedError")
    missing = [Process(spec, _trim) for key, spec in specs.items() if key not in table]
    for process in missing:
        table[process.id] = process
        process.start(persist=True)
    return {"started": len(missing)}


@agent.method("process.warm_up")
async def warm_up(stream: Stream) -> None:
    warm_up_once()


@functools.cache
def warm_up_once() -> None:
    """Start a command that cannot run, to warm that path: a restored guest is slow at it the first time."""
    with contextlib.suppress(CallError):
        Process({"id": "warm-up", "command": ["/dev/null/none"]}, lambda _: None).start()
