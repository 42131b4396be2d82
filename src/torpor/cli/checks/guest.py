"""Checks of the interpreter and the base image, and the trial of a real guest that is made from them."""

from __future__ import annotations

import asyncio
import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from torpor import toolchain
from torpor.cli.checks import Check, CheckContext
from torpor.core.booted import image_config
from torpor.core.clock import Clock
from torpor.core.guest import Guest
from torpor.images.model import ImageInfo
from torpor.runtime.base import Launch, Runtime
from torpor.toolchain.agent import write_agent
from torpor.toolchain.cache import verified
from torpor.units import format_duration

R = TypeVar("R", bound=Runtime)


def cached(obtain: Callable[[Path, toolchain.Progress], toolchain.Artifact]) -> Callable[[CheckContext], str]:
    return lambda context: str(verified(obtain, context.cache, context.progress).path)


@contextlib.contextmanager
def scratch_runtime(kind: Callable[[Path, Path], R], context: CheckContext) -> Iterator[R]:
    """A runtime that works on the home's disk. No daemon takes part, and nothing is left."""
    with tempfile.TemporaryDirectory(prefix=".doctor-", dir=context.home) as name:
        yield kind(Path(name, "instances"), context.cache)


def try_guest(kind: Callable[[Path, Path], Runtime], context: CheckContext) -> str:
    """Boot, save and restore a guest."""
    with scratch_runtime(kind, context) as runtime:
        scratch = runtime.folder.parent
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
    Check("interpreter", cached(toolchain.ensure_interpreter), after=("kernel",)),
    Check("base image", cached(toolchain.ensure_base), after=("user namespaces",)),
]
