"""Checks of gVisor: the build that new sandboxes get, its known flaws, and the sandboxes on older ones."""

from __future__ import annotations

import functools

import sqlalchemy as sa

from torpor import config
from torpor.cli.checks import Check, CheckContext, ask_daemon
from torpor.cli.checks.guest import PARTS, scratch_runtime, try_guest
from torpor.errors import SetupError
from torpor.records import sandboxes, sqlite_files
from torpor.runtime.gvisor import WAY_OUT, Gvisor
from torpor.toolchain import Artifact
from torpor.toolchain.cache import verified
from torpor.toolchain.runsc import builds
from torpor.toolchain.runsc.choice import Choice

_chosen: list[Choice] = []  # by the first check, for those after it


def _runsc(context: CheckContext) -> str:
    with scratch_runtime(Gvisor, context) as runtime:

        def obtain(*_: object) -> Artifact:
            _chosen.append(runtime.choose(context.progress, context.effort))
            return _chosen[-1].artifact

        artifact = verified(obtain, context.cache, context.progress)
    found = f"{_chosen[-1].origin}, version {artifact.version or 'unknown'}, in {artifact.path}"
    return "; ".join([f"{found}; it has passed its self-test", *_chosen[-1].remarks])


def _flaws(context: CheckContext) -> str:
    if known := builds.flaws(_chosen[-1].version):
        unset = "unset TORPOR_RUNSC and " if (config.text("runsc") or "release").lower() != "release" else ""
        raise SetupError(
            f"new sandboxes get {known}; for a current one, {unset}{WAY_OUT}", code="runsc_flawed"
        )
    if _chosen[-1].interrupts:
        message = (
            "in its self-test, a save failed a blocked accept with EINTR; `torpor setup --upgrade` may help"
        )
        raise SetupError(message, code="runsc_flawed")
    return "none that Torpor knows of"


def _volumes(context: CheckContext) -> str:
    if _chosen[-1].untested:
        raise SetupError(_chosen[-1].untested, code="volumes_unsupported")
    return "one kept its files' owners in the self-test"


def _sandboxes(context: CheckContext) -> str:
    if (in_use := ask_daemon(context, "/daemon/builds")) is None:
        if config.text("database_url"):
            return "not counted, since this host's daemon is not running"
        if not sqlite_files.size(records := context.home / sqlite_files.NAME):
            return "there are none"
        try:
            with sqlite_files.peek(records) as connection:
                in_use = [vars(each) for each in sandboxes.count_by_build(connection)]
        except sa.exc.DatabaseError as error:
            raise SetupError(
                f"{records} cannot be read; run `torpor repair`", code="records_damaged"
            ) from error
    flawed = [each for each in in_use if each["runtime"] == Gvisor.name and builds.flaws(each["version"])]
    if count := sum(each["sandboxes"] for each in flawed):
        raise SetupError(
            f"{count} {'sandbox is' if count == 1 else 'sandboxes are'} still on a flawed build of gVisor, "
            "as info().warning shows; `torpor stop` and `torpor start` move one to the build for new ones",
            code="runsc_flawed",
        )
    return "none is on a flawed build"


CHECKS = [
    Check("runsc", _runsc, after=PARTS, runtime="gvisor"),
    Check("runsc's flaws", _flaws, after=("runsc",), optional=True, runtime="gvisor"),
    Check("volumes", _volumes, after=("runsc",), optional=True, runtime="gvisor"),
    Check("sandboxes", _sandboxes, after=("home", "settings"), optional=True, runtime="gvisor"),
    Check("guest", functools.partial(try_guest, Gvisor), after=(*PARTS, "runsc"), runtime="gvisor"),
]
