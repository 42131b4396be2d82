"""The worked-in guest: a sandbox as it is after a day on a real project. Also ways to measure the disk."""

from __future__ import annotations

import contextlib
import mmap
import os
import time
from pathlib import Path
from typing import Any

from torpor import Sandbox, TorporError, wire
from torpor.bench.measure import Bench
from torpor.units import MIB

FOLDER = "/tmp/work"

_SECONDS = 3600
# It writes the files, looks up every file of the image and takes its memory. Then each call changes 1 MiB of
# files and 1 MiB of memory, or with "gap" answers the longest time for which it has lately stood still.
_WORKER = f"""
import os, select, socket, sys, time
share, MIB = int(sys.argv[1]), 1 << 20

def text(label, size):
    return b"".join(b"%s line %07d of plain text\\n" % (label, n) for n in range(size // 24))[:size]

def large(n, size):
    return os.urandom(size) if n % 2 else template.replace(b"NNNNNNNN", b"%08d" % n)

template = text(b"NNNNNNNN", MIB)
for n in range(30000 // share):
    os.makedirs(folder := f"{FOLDER}/{{n // 300}}/{{n // 10}}", exist_ok=True)
    with open(f"{{folder}}/{{n}}.txt", "wb") as file:
        file.write(text(os.urandom(4).hex().encode(), 3000))
for n in range(50 // share):
    with open(f"{FOLDER}/large{{n}}", "wb") as file:
        file.writelines(large(n + 100 * part, MIB) for part in range(10))
for top in ("/usr", "/etc", "/var/lib") if share == 1 else ():
    for folder, folders, files in os.walk(top):
        [os.lstat(f"{{folder}}/{{name}}") for name in files]
held = [bytearray(large(10000 + n, MIB)) for n in range(256 // share)]
(server := socket.socket(socket.AF_UNIX)).bind("\\0worker")
server.listen()
print("ready", flush=True)
for n in range(1 << 20):
    with server.accept()[0] as caller:
        if caller.recv(16) == b"gap":
            caller.send(b"watching\\n")
            caller.setblocking(False)
            last, gap = time.time(), 0
            while not select.select([caller], [], [], 0.01)[0]:
                gap, last = max(gap, time.time() - last), time.time()
            caller.send(b"%f\\n" % max(gap, time.time() - last))
            continue
        with open(f"{FOLDER}/large{{n % (50 // share)}}", "r+b") as file:
            file.write(os.urandom(MIB))
        held[n % len(held)][:] = os.urandom(MIB)
        caller.send(b"changed\\n")
"""
_CALLER = """
import socket, sys
(worker := socket.socket(socket.AF_UNIX)).connect("\\0worker")
worker.send(sys.argv[1].encode())
print(worker.recv(64).decode(), end="", flush=True)
if sys.argv[1] == "gap" and sys.stdin.readline():
    worker.send(b"end")
    print(worker.recv(64).decode(), end="")
"""
CHANGE = ["python3", "-c", _CALLER, "change"]
WATCH = ["python3", "-c", _CALLER, "gap"]


def worker(bench: Bench) -> list[str]:
    return ["python3", "-c", _WORKER, "10" if bench.quick else "1"]


def create(bench: Bench, **options: Any) -> Sandbox:
    """A worked-in sandbox whose first background save is over."""
    sandbox = Sandbox.create(**{"memory_mb": 2048, **options})
    if next((process := sandbox.spawn(worker(bench), name="worker")).output()).stream != "stdout":
        raise TorporError(f"the worked-in guest failed: {process.wait().stderr}", code="bench_failed")
    began = time.time()
    while (sandbox.info().files_saved_at or 0) < began - 1 and os.environ.get("TORPOR_AUTOSAVE") != "off":
        if time.time() > began + _SECONDS:
            raise TorporError("the worked-in guest's files were never saved", code="bench_failed")
        time.sleep(0.5)
    return sandbox


def change(sandbox: Sandbox) -> None:
    sandbox.exec(CHANGE, check=True)


def level(bench: Bench, guests: int = 1) -> None:
    """Flush the disk, then use and free memory, so that Torpor and its baseline begin alike.

    A virtual machine may hand idle memory back to its host, and is then several times as slow to write to it.
    """
    os.sync()
    half = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
    size = min((1 + guests) * (100 if bench.quick else 1024) * MIB, half)
    mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def disk_used(bench: Bench, *, with_guests: bool = False) -> int:
    """The bytes of checkpoints and their copies, and perhaps of guests' own disks. Each file counts once."""
    time.sleep(1.5)  # for what is removed in the background
    sizes = {}
    for top in ("checkpoints", "mapped", *(["instances"] if with_guests else [])):
        for folder, _, names in os.walk(bench.home / top):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    status = Path(folder, name).lstat()
                    sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def written_by_daemon(bench: Bench) -> int:
    """The bytes that the daemon has written, as the kernel counts them. gVisor's own are never flushed."""
    return int(
        Path(f"/proc/{wire.daemon_pid(bench.home)}/io").read_text().split("\nwrite_bytes:")[1].split()[0]
    )
