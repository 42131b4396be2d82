"""Checks of the runtime, interpreter and base image, and of a real guest made from them."""

from __future__ import annotations

import asyncio
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from torpor import toolchain
from torpor.cli.checks import Check, CheckContext
from torpor.core.booted import image_config
from torpor.core.clock import Clock
from torpor.core.guest import Guest
from torpor.images.model import ImageInfo
from torpor.runtime.base import Launch, Runtime
from torpor.runtime.gvisor import Gvisor
from torpor.toolchain.agent import write_agent
from torpor.toolchain.cache import verified
from torpor.units import format_duration


def cached(obtain: Callable[[Path, toolchain.Progress], toolchain.Artifact]) -> Callable[[CheckContext], str]:
    return lambda context: str(verified(obtain, context.cache, context.progress).path)


def try_guest(kind: Callable[[Path, Path], Runtime], context: CheckContext) -> str:
    """Boot, save and restore a guest on the home's disk. No daemon takes part, and no record is left."""
    with tempfile.TemporaryDirectory(prefix=".doctor-", dir=context.home) as name:
        scratch = Path(name)
        runtime = kind(scratch / "instances", context.cache)
        write_agent(scratch / "agent")
        image = toolchain.ensure_base(context.cache)
        launch = Launch(
            program=runtime.obtain(context.progress).path,
            image=image.path,
            interpreter=toolchain.ensure_interpreter(context.cache).path,
            agent=scratch / "agent",
            cores=1,
            memory_mb=256,
            disk_mb=256,
        )
        info = ImageInfo(name="base", digest=image.digest, user="user")
        return asyncio.run(_round_trip(runtime, launch, info, scratch / "saved", context))


async def _round_trip(
    runtime: Runtime, launch: Launch, image: ImageInfo, saved: Path, context: CheckContext
) -> str:
    saved.mkdir()
    began = time.monotonic()
    for first in (True, False):
        context.progress("booting and saving" if first else "restoring")
        guest = Guest(await runtime.prepare(launch), Clock())
        try:
            await (guest.instance.boot() if first else guest.instance.restore(saved))
            await guest.greet(image_config(image))
            if first:
                await guest.hold("doctor")
                await guest.save(saved)
        finally:
            await guest.kill()
    return f"booted, saved and restored one in {format_duration(time.monotonic() - began)}"


# What a guest needs on any runtime.
PARTS = ("home", "network", "interpreter", "base image")

CHECKS = [
    Check("runsc", cached(toolchain.ensure_runsc), after=("kernel",), runtime="gvisor"),
    Check("interpreter", cached(toolchain.ensure_interpreter), after=("kernel",)),
    Check("base image", cached(toolchain.ensure_base), after=("user namespaces",)),
    Check("guest", functools.partial(try_guest, Gvisor), after=(*PARTS, "runsc"), runtime="gvisor"),
]
