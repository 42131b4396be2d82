"""Runs a warm image's start command until it is ready. All of the image's sandboxes begin from that state."""

from __future__ import annotations

import asyncio
import contextlib

from torpor.core import booted
from torpor.core.guest import Guest
from torpor.core.host import Host
from torpor.core.lifecycle import launching
from torpor.errors import InvalidError, NotFoundError
from torpor.features.egress.feature import Egress
from torpor.features.images.steps import run_logged
from torpor.images.model import ImageInfo

_TAIL = 4000
_RETRY_SECONDS = 0.1
_SETTLING_SECONDS = 1


class _Tail:
    text = ""

    def add(self, text: str) -> None:
        self.text = (self.text + text)[-_TAIL:]


async def warm_up(host: Host, guest: Guest, image: ImageInfo) -> None:
    started, probed = _Tail(), _Tail()

    async def start() -> None:
        if exit_code := (await run_logged(guest, booted.start_spec(image), started.add)).exit_code:
            raise InvalidError(f"its start command exited with {exit_code}")

    async def ready() -> None:
        if not image.ready:
            await asyncio.wait([starting], timeout=_SETTLING_SECONDS)
            return
        probe = {"command": image.ready, "env": image.start_env, "timeout": image.attempt_timeout}
        while (await run_logged(guest, probe, (tail := _Tail()).add)).exit_code != 0:
            probed.text = tail.text
            await asyncio.sleep(_RETRY_SECONDS)

    with launching.fail_streams_on_exit(guest):
        async with host.use(Egress).lend(guest, image.egress):
            starting = asyncio.ensure_future(start())
            waiting = asyncio.ensure_future(asyncio.wait_for(ready(), image.ready_timeout))
            try:
                await asyncio.wait([starting, waiting], return_when=asyncio.FIRST_COMPLETED)
                if starting.done():
                    starting.result()
                await waiting
            except (InvalidError, NotFoundError, TimeoutError) as error:
                why = str(error) or f"its ready command did not succeed in {image.ready_timeout:g} s"
                message = f"image {image.name!r} did not become ready: {why}\n{started.text}{probed.text}"
                raise InvalidError(message.rstrip(), code="image_not_ready") from None
            finally:
                for task in (starting, waiting):
                    task.cancel()
                    with contextlib.suppress(Exception, asyncio.CancelledError):
                        await task
        await guest.call("process.get", {"process": booted.START})  # it has seen the streams close
