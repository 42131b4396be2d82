"""Running tasks side by side until one ends. The daemon and its clients both use it."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any


async def stop(*tasks: asyncio.Future[Any]) -> None:
    """Cancel the tasks and wait for them, so that none is left watching a socket about to be closed."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def first(*work: Coroutine[Any, Any, object]) -> None:
    """Run until one has finished, and raise its error if it failed."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        await stop(*tasks)
