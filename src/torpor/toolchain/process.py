"""Run a build step, and turn its failure into an error that shows why."""

from __future__ import annotations

import collections
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from torpor.errors import SetupError
from torpor.toolchain.cache import Progress, silent

_TAIL_LINES = 6


def run(
    step: str,
    command: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    on_line: Progress = silent,
    advice: str = "run `torpor doctor`",
) -> None:
    """Run one step of a build.

    `step` completes the sentence "cannot ...". `on_line` gets each line of output as it comes.
    """
    tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
    full = False
    try:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise SetupError(f"cannot {step}: {error}; run `torpor doctor`", code="build_failed") from error
    with process:
        assert process.stdout is not None
        try:
            for line in filter(None, map(str.strip, process.stdout)):
                tail.append(line)
                full = full or "No space left on device" in line  # no exit code says so
                on_line(line)
        except BaseException:
            process.kill()
            raise
    if process.returncode and full:
        raise SetupError(
            f"cannot {step}: the disk is full; free space and try again",
            code="host_disk_full",
            retryable=True,
        )
    if process.returncode:
        reason = " | ".join(tail) or f"exit status {process.returncode}"
        raise SetupError(f"cannot {step}: {reason}; {advice}", code="build_failed")
