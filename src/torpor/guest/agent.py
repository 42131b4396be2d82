"""The guest agent's shared state: its methods, the sandbox's identity and the session with the daemon."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from .streams import CallError, Handler, Session, Stream, reset_error

BIN = "/.torpor/agent/bin"  # `torpor` and the other commands that every guest gets
STATE = "/.torpor/state"  # the guest agent's own space, on disk and outside `disk_mb`
LAYER = "/.torpor/disk/upper"  # the overlay's upper folder: every file that differs from the image

Hook = Callable[[], Awaitable[None]]
LocalHandler = Callable[[dict[str, Any], "Caller"], Awaitable[dict[str, Any]]]


@dataclass
class Caller:
    """A process in the guest that has called the guest agent's socket."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    descriptors: list[int]


class Agent:
    def __init__(self) -> None:
        # From the last handshake: id, generation, env, user, workdir, and what the daemon's features add.
        self.config: dict[str, Any] = {}
        self.session: Session | None = None
        self.methods: dict[str, Handler] = {}
        self.local_methods: dict[str, LocalHandler] = {}
        self.boot_hooks: list[Hook] = []
        self.config_hooks: list[Callable[[dict[str, Any]], None]] = []
        self._children: dict[int, asyncio.Future[int]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def identity(self) -> tuple[object, object]:
        """The sandbox's id and generation.

        A fork or a rollback changes them; a recovery or a restart does not.
        """
        return self.config.get("id"), self.config.get("generation")

    def method(self, name: str) -> Callable[[Handler], Handler]:
        """Register a method that the daemon calls. It is cancelled if the daemon resets the stream."""
        return lambda handler: self.methods.setdefault(name, handler)

    def local_method(self, name: str) -> Callable[[LocalHandler], LocalHandler]:
        """Register a method that any process in the guest may call through `local.SOCKET`."""
        return lambda handler: self.local_methods.setdefault(name, handler)

    def on_boot(self, hook: Hook) -> Hook:
        """Register a hook for each fresh boot. It runs before the first handshake, so `config` is empty."""
        self.boot_hooks.append(hook)
        return hook

    def on_config(self, hook: Callable[[dict[str, Any]], None]) -> Callable[[dict[str, Any]], None]:
        """Register a hook that gets the former `config` after each change.

        It delays the handshake: be quick.
        """
        self.config_hooks.append(hook)
        return hook

    def configure(self, config: dict[str, Any]) -> None:
        former, self.config = self.config, config
        if config != former:
            for hook in self.config_hooks:
                try:
                    hook(former)
                except Exception:  # the guest may have broken what the hook needs, but calls must go on
                    logging.getLogger(__name__).exception("%s failed", hook.__name__)

    def open(self, method: str, params: dict[str, Any] | None = None) -> Stream:
        """Call the daemon. The stream is reset by a fork, a rollback and a daemon restart."""
        if self.session is None:
            raise reset_error("the daemon has not connected yet")
        return self.session.open(method, params)

    async def dispatch(self, stream: Stream) -> dict[str, Any] | None:
        if stream.method not in self.methods:
            message = (
                f"this sandbox's agent predates {stream.method}; stop() and start() give it the current one"
            )
            raise CallError("agent_too_old", message, "ConflictError")
        return await self.methods[stream.method](stream)

    def background(self, work: Awaitable[Any]) -> asyncio.Task[Any]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def watch_child(self, pid: int) -> asyncio.Future[int]:
        """A future for a child's wait status.

        Call it before yielding to the loop, or the exit may be missed.
        """
        self._children[pid] = asyncio.get_running_loop().create_future()
        return self._children[pid]

    def is_watched(self, pid: int) -> bool:
        return pid in self._children

    def child_ended(self, pid: int, status: int) -> None:
        if (waiter := self._children.pop(pid, None)) and not waiter.done():
            waiter.set_result(status)

    def reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            self.child_ended(pid, status)


agent = Agent()
