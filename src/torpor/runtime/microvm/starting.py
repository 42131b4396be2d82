"""The files that QEMU starts on, in an instance's folder. All but `load` blocks."""

from __future__ import annotations

import asyncio
import importlib.util
import marshal
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from torpor import sparse
from torpor.runtime.base import STATE_MB, Launch
from torpor.runtime.microvm import bases
from torpor.runtime.microvm.json_pipe import JsonPipe
from torpor.runtime.microvm.machine import DEVICES, DISK_BASE, MEMORY, WRITABLE, Machine
from torpor.runtime.microvm.saving import SAVING
from torpor.toolchain import cpio, qemu
from torpor.toolchain.process import run

_GUEST_PYTHON = "cpython-311"


def lay_out(instance: Path, launch: Launch) -> None:
    """Make the instance's folders, links and FIFOs.

    Of these, QEMU sees only `run`, read-only, and the disks.
    """
    for name in ("run", "root", "volumes"):
        (instance / name).mkdir(parents=True, exist_ok=True)
        (instance / name).chmod(0o755)
    instance.chmod(0o700)
    (instance / "program").symlink_to(launch.program)
    (instance / "image").symlink_to(launch.image)
    (instance / "system").symlink_to(launch.program / "system.erofs")
    for name in ("monitor", "steward"):
        JsonPipe.make(instance / "run" / name)
    os.mkfifo(instance / "start", 0o600)
    os.mkfifo(instance / "run" / SAVING)
    (instance / "run" / SAVING).chmod(0o622)


def for_boot(instance: Path, launch: Launch, machine: Machine) -> None:
    for name, size_mb in zip(WRITABLE, (launch.disk_mb, STATE_MB), strict=True):
        create = [*qemu.command(launch.program, "qemu-img"), "create", "-q", "-f", "qcow2"]
        run("make the guest's disk", [*create, instance / name, f"{size_mb}M"], env={})
    with (instance / "run" / MEMORY).open("wb") as memory:
        memory.truncate(machine.memory_bytes)
    shutil.copyfile(launch.program / "initramfs", instance / "run/initramfs")
    with (instance / "run/initramfs").open("ab") as initramfs:
        cpio.write(initramfs, _files(launch.interpreter, ".torpor/python"))
        cpio.write(initramfs, _with_bytecode(_files(launch.agent, ".torpor/agent")))
    _let_read(instance, MEMORY, "initramfs")


def for_restore(instance: Path, checkpoint: Path) -> None:
    for name in WRITABLE:
        sparse.copy_file(checkpoint / name, instance / name)
    # Links of its own, since the checkpoint may be deleted while the guest runs.
    for name in (MEMORY, DEVICES):
        sparse.link_or_copy(checkpoint / name, instance / "run" / name)
    if (checkpoint / DISK_BASE).exists():
        sparse.link_or_copy(checkpoint / DISK_BASE, instance / DISK_BASE)
    _let_read(instance, MEMORY, DEVICES)


async def load(
    machine: Machine, monitor: JsonPipe, qemu: int, checkpoint: Path, seconds: float, run: str = "/run"
) -> None:
    """Give a waiting QEMU the rest of a checkpoint's memory, and its devices' state. It then runs."""
    await asyncio.to_thread(bases.load_memory, machine, qemu, checkpoint)
    await monitor.call("migrate-incoming", seconds, uri=f"file:{run}/{DEVICES}")


def _let_read(instance: Path, *names: str) -> None:
    for name in names:
        (instance / "run" / name).chmod(0o644)


def _files(folder: Path, place: str) -> Iterator[tuple[str, bytes | PurePosixPath]]:
    for path in sorted(folder.rglob("*")):
        if path.is_symlink() and path.readlink().is_absolute():
            yield f"{place}/{path.relative_to(folder)}", PurePosixPath(path.readlink())
        elif path.is_file():
            yield f"{place}/{path.relative_to(folder)}", path.read_bytes()


def _with_bytecode(
    files: Iterator[tuple[str, bytes | PurePosixPath]],
) -> Iterator[tuple[str, bytes | PurePosixPath]]:
    """The files, with a .pyc after each module if the host has the guest's version of Python.

    Compiling the guest agent would otherwise be most of an emulated boot.
    """
    for path, data in files:
        yield path, data
        if isinstance(data, bytes) and path.endswith(".py") and sys.implementation.cache_tag == _GUEST_PYTHON:
            folder, _, name = path.removesuffix(".py").rpartition("/")
            code = compile(data, f"/{path}", "exec", dont_inherit=True, optimize=0)
            unchecked = importlib.util.MAGIC_NUMBER + b"\1\0\0\0" + importlib.util.source_hash(data)
            yield f"{folder}/__pycache__/{name}.{_GUEST_PYTHON}.pyc", unchecked + marshal.dumps(code)
