"""The checks of a host. `torpor doctor` runs them, and `torpor setup` also obtains what is missing.

Each module here lists its own in `CHECKS`.
"""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torpor import config, plugins, wire
from torpor.cli.app import request
from torpor.errors import InvalidError, TorporError
from torpor.toolchain import Effort, Progress
from torpor.toolchain.host import fix_command

DEFAULT_RUNTIME = "gvisor"


@dataclass(frozen=True)
class CheckContext:
    home: Path
    cache: Path
    progress: Progress
    effort: Effort = Effort.USUAL


@dataclass(frozen=True)
class Check:
    """One requirement. `attempt` returns what it found, or raises a `TorporError` that gives the fix."""

    name: str
    attempt: Callable[[CheckContext], str]
    after: tuple[str, ...] = ()  # it is skipped unless these have passed
    optional: bool = False  # sandboxes run without it, so a failure is a warning
    runtime: str | None = None  # it is tried only when this runtime is asked for
    fix: Callable[[str], str | None] = fix_command  # the shell command that mends an error, by its code


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    code: str | None = None
    fix: str | None = None


def ask_daemon(context: CheckContext, path: str) -> Any:
    """The answer of the home's daemon, or None if none runs or the calls go elsewhere. This starts none."""
    return request("GET", path) if wire.daemon_pid(context.home) and not config.text("url") else None


def chosen(runtimes: Collection[str] = ()) -> list[Check]:
    """The checks for these runtimes, in dependency order."""
    known: list[Check] = [check for module in plugins.modules(__name__) for check in module.CHECKS]
    offered = {check.runtime for check in known if check.runtime}
    if unknown := set(runtimes) - offered:
        message = f"there is no runtime {min(unknown)[:80]!r}; choose {' or '.join(sorted(offered))}"
        raise InvalidError(message, code="unknown_runtime")
    wanted = {None, *(runtimes or [DEFAULT_RUNTIME])}
    by_name = {check.name: check for check in known}
    names = [check.name for check in known if check.runtime in wanted]
    for name in names:  # grows as it goes
        names += [earlier for earlier in by_name[name].after if earlier not in names]
    order = graphlib.TopologicalSorter({name: by_name[name].after for name in names}).static_order()
    return [by_name[name] for name in order]


def attempt(check: Check, context: CheckContext, passed: Collection[str]) -> Outcome:
    if lacking := [name for name in check.after if name not in passed]:
        return Outcome(check.name, "skipped", f"needs {', '.join(lacking)}")
    try:
        return Outcome(check.name, "ok", check.attempt(context))
    except TorporError as error:
        code, detail = error.code, str(error)
    except OSError as error:
        code, detail = "local_file", str(error)
    fix = "torpor setup" if code == "not_set_up" else check.fix(code)
    if fix is not None:
        detail = detail.removesuffix(f". Run: {fix}")
    return Outcome(check.name, "warning" if check.optional else "failed", detail, code, fix)
