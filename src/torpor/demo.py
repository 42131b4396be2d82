"""`torpor demo`: a tour that checks each claim before it prints it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from torpor import Approval, Sandbox, config
from torpor.errors import TorporError
from torpor.units import format_duration, format_size

# Its total and its secret are in no file: only its memory has them.
_PROGRAM = """
import os, sys
total, secret = 0, os.urandom(4).hex()
for line in sys.stdin:
    total += int(line)
    print(total, os.getpid(), secret, flush=True)
"""


class _Tour:
    def __init__(self) -> None:
        self._console = Console(highlight=False, soft_wrap=True)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._console.print(f"\n[bold]{title}[/] [cyan]{format_duration(time.perf_counter() - began)}[/]")

    def claim(self, holds: bool, text: str) -> None:
        if not holds:
            raise TorporError(
                f"the demo could not confirm this: {text}; run `torpor doctor`", code="demo_failed"
            )
        self._console.print("  [green]ok[/]  ", end="")
        self._console.print(text, markup=False)


def _add(sandbox: Sandbox, amount: int) -> tuple[int, str]:
    """The program's new total, and its pid and secret."""
    program, line = sandbox.process("adder"), b""
    program.write(f"{amount}\n")
    for chunk in program.output(program.last_info.output_end):
        if (line := line + chunk.data).endswith(b"\n"):
            break
    total, pid, secret = line.decode().split()
    return int(total), f"pid {pid}, secret {secret}"


def _host_processes(instance: str) -> set[str]:
    """The pids of the host's processes whose command line names the guest, as `ps` would show them."""
    found = set()
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if instance.encode() in (entry / "cmdline").read_bytes():
                found.add(entry.name)
    return found


def run() -> None:
    tour, made = _Tour(), []
    try:
        Sandbox.create(ttl=3600).terminate()  # the first one on a machine also boots the image
        with tour.step("Create a sandbox"):
            made.append(sandbox := Sandbox.create(labels={"torpor": "demo"}, ttl=3600))
        sandbox.spawn(["python3", "-c", _PROGRAM], name="adder")
        total, who = _add(sandbox, 41)
        tour.claim(total == 41, f"a program holds the total 41, in RAM alone ({who})")
        _pause_and_resume(tour, sandbox, who)
        _branch(tour, sandbox, who, made)
        _ask(tour, sandbox)
    finally:
        for each in made:
            each.terminate()
    print("\nThe demo's sandboxes are gone. Make your own with `torpor create`.")


def _pause_and_resume(tour: _Tour, sandbox: Sandbox, who: str) -> None:
    instance = sandbox.info().instance_id or ""
    before = _host_processes(instance)
    with tour.step("Pause it to disk"):
        info = sandbox.pause(tier="disk")
    first = sandbox.usage()
    tour.claim(info.saved and first.stored_bytes > 0, f"it is saved, in {format_size(first.stored_bytes)}")
    if config.text("url") is None:
        left = _host_processes(instance) | {pid for pid in before if Path(f"/proc/{pid}").exists()}
        tour.claim(
            bool(before) and not left, f"it had {len(before)} processes on the host, and no process is left"
        )
    time.sleep(1)
    second = sandbox.usage()
    tour.claim(
        second.active_seconds == first.active_seconds and second.resting_seconds > first.resting_seconds,
        f"the meter stands still: {first.active_seconds:.3f} s active, and the same a second later",
    )
    with tour.step("Resume it"):
        sandbox.resume()
    tour.claim(_add(sandbox, 1) == (42, who), f"the same process goes on: 41 + 1 = 42 ({who})")


def _branch(tour: _Tour, sandbox: Sandbox, who: str, made: list[Sandbox]) -> None:
    with tour.step("Take a checkpoint"):
        checkpoint = sandbox.checkpoint()
    tour.claim(checkpoint.memory, f"{checkpoint.id} holds its memory and files")
    with tour.step("Fork it three ways"):
        made += (forks := sandbox.fork(3))
    for fork, amount in zip(forks, (100, 200, 300), strict=True):
        own = fork.exec("hostname").stdout.strip() == fork.id
        tour.claim(
            own and _add(fork, amount) == (42 + amount, who),
            f"fork {fork.id} goes its own way: 42 + {amount} = {42 + amount}",
        )
    tour.claim(_add(sandbox, 0) == (42, who), "the source still has 42")
    with tour.step("Promote the second fork"):
        forks[1].promote()
    tour.claim(_add(sandbox, 0) == (242, who), f"the source keeps its id, {sandbox.id}, and now has 242")
    tour.claim(forks[1].info().state == "terminated", "that fork has ended")
    with tour.step("Roll back to the checkpoint"):
        sandbox.rollback(checkpoint.id)
    tour.claim(_add(sandbox, 0) == (42, who), f"the total is 42 again ({who})")


def _ask(tour: _Tour, sandbox: Sandbox) -> None:
    with tour.step("A script asks for approval"):
        script = sandbox.spawn('answer=$(torpor ask "Drop the old table?") && echo "$$ heard: $answer"')
        deadline = time.monotonic() + 120
        while sandbox.info().state != "sleeping" and time.monotonic() < deadline:
            time.sleep(0.02)
    pending, info = Approval.list(sandbox=sandbox), sandbox.info()
    tour.claim(
        len(pending) == 1 and info.state == "sleeping" and info.saved,
        "the sandbox is saved and asleep, for as long as the answer takes",
    )
    with tour.step("The demo approves, in place of a person"):
        pending[0].approve("go ahead")
        reply = script.wait(120).stdout.strip()
    tour.claim(reply == f"{script.pid} heard: go ahead", f"the script goes on from that line: pid {reply}")
