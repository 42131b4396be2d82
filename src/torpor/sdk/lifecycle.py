"""The moves of one sandbox."""

from __future__ import annotations

from collections.abc import Mapping

from torpor.sdk.base import SandboxHandle
from torpor.sdk.modes import M, call
from torpor.sdk.values import UNSET, Duration, SandboxInfo, Unset, given, seconds


class Lifecycle(SandboxHandle[M]):
    @call
    async def info(self) -> SandboxInfo:
        """Its present state and settings. This never wakes it."""
        return await self._change("GET", "")

    @call
    async def update(
        self,
        *,
        name: str | Unset | None = UNSET,
        labels: Mapping[str, str] | Unset = UNSET,
        idle_timeout: Duration | Unset | None = UNSET,
        ttl: Duration | Unset | None = UNSET,
        memory_mb: int | Unset = UNSET,
        idempotency_key: str | None = None,
    ) -> SandboxInfo:
        """Change what is given. None clears a name or a time, and `labels` replaces them all."""
        body = given(
            name=name,
            labels=labels,
            idle_timeout=seconds(idle_timeout),
            ttl=seconds(ttl),
            memory_mb=memory_mb,
        )
        return await self._change("PATCH", "", body, idempotency_key)

    @call
    async def pause(
        self, tier: str = "memory", wait: bool = True, *, idempotency_key: str | None = None
    ) -> SandboxInfo:
        """Freeze and save it, until `resume()`. With `wait=False` the save goes on in the background."""
        return await self._change("POST", "/pause", {"tier": tier, "wait": wait}, idempotency_key)

    @call
    async def sleep(
        self,
        tier: str = "memory",
        wake_after: Duration | None = None,
        *,
        wait: bool = True,
        idempotency_key: str | None = None,
    ) -> SandboxInfo:
        """Like `pause()`, but any call or traffic that needs the guest wakes it."""
        body = {"tier": tier, "wake_after": seconds(wake_after), "wait": wait}
        return await self._change("POST", "/sleep", body, idempotency_key)

    @call
    async def resume(self, *, idempotency_key: str | None = None) -> SandboxInfo:
        """Let a paused or sleeping sandbox go on, with the same processes."""
        return await self._change("POST", "/resume", None, idempotency_key)

    @call
    async def stop(self, *, idempotency_key: str | None = None) -> SandboxInfo:
        """End its processes and keep its files."""
        return await self._change("POST", "/stop", None, idempotency_key)

    @call
    async def start(self, *, idempotency_key: str | None = None) -> SandboxInfo:
        """Boot a stopped or failed sandbox afresh, with its files and its services.

        A failed one gets the newest files that were saved, and `warning` says how far back they go.
        """
        return await self._change("POST", "/start", None, idempotency_key)

    @call
    async def terminate(self, *, idempotency_key: str | None = None) -> SandboxInfo:
        """End it for good. Its named checkpoints and its events stay."""
        return await self._change("DELETE", "", None, idempotency_key)
