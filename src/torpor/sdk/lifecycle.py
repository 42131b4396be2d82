"""The calls that read or change one sandbox's state and settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torpor.sdk.base import SandboxHandle
from torpor.sdk.secrets import BaseSecret
from torpor.sdk.values import UNSET, Duration, SandboxInfo, Tier, Unset, given, seconds
from torpor.sdk.volumes import BaseVolume, HostPaths, absolute, names_in


class LifecycleCalls(SandboxHandle):
    async def info(self) -> SandboxInfo:
        """Fetch its present state and settings. This never wakes it."""
        return await self._change("GET", "")

    async def update(
        self,
        *,
        name: str | Unset | None = UNSET,
        labels: Mapping[str, str] | Unset = UNSET,
        idle_timeout: Duration | Unset | None = UNSET,
        freeze_waiting: bool | Unset | None = UNSET,
        ttl: Duration | Unset | None = UNSET,
        memory_mb: int | Unset = UNSET,
        cpus: float | Unset = UNSET,
        disk_mb: int | Unset = UNSET,
        env: Mapping[str, str] | Unset = UNSET,
        secrets: Sequence[str | BaseSecret] | Unset = UNSET,
        volumes: Mapping[str, str | BaseVolume] | Unset = UNSET,
        mounts: HostPaths | Unset = UNSET,
        recover: bool | Unset = UNSET,
        idempotency_key: str | None = None,
    ) -> SandboxInfo:
        """Change the settings that are given. None clears a name or a time; a list or map is replaced.

        The answer has those that are in effect in `applied`, and those that wait for a start in `pending`.
        """
        body = given(
            name=name,
            labels=labels,
            idle_timeout=seconds(idle_timeout),
            freeze_waiting=freeze_waiting,
            ttl=seconds(ttl),
            memory_mb=memory_mb,
        )
        body |= given(cpus=cpus, disk_mb=disk_mb, env=env, recover=recover)
        body |= given(secrets=names_in(secrets), volumes=names_in(volumes), mounts=absolute(mounts))
        return await self._change("PATCH", "", body, idempotency_key)

    async def pause(
        self, tier: Tier = "memory", wait: bool = True, *, idempotency_key: str | None = None
    ) -> SandboxInfo:
        """Freeze and save it, until `resume()`. With `wait=False` the save goes on in the background."""
        return await self._change("POST", "/pause", {"tier": tier, "wait": wait}, idempotency_key)

    async def sleep(
        self,
        tier: Tier = "memory",
        wake_after: Duration | None = None,
        *,
        wait: bool = True,
        idempotency_key: str | None = None,
    ) -> SandboxInfo:
        """Freeze and save it like `pause()`, until any call or traffic that needs the guest wakes it."""
        body = {"tier": tier, "wake_after": seconds(wake_after), "wait": wait}
        return await self._change("POST", "/sleep", body, idempotency_key)

    async def resume(self, *, idempotency_key: str | None = None) -> SandboxInfo:
        """Let a paused or sleeping sandbox go on, with the same processes."""
        return await self._change("POST", "/resume", None, idempotency_key)

    async def stop(self, *, idempotency_key: str | None = None) -> SandboxInfo:
        """End its processes and keep its files."""
        return await self._change("POST", "/stop", None, idempotency_key)

    async def start(self, *, idempotency_key: str | None = None) -> SandboxInfo:
        """Boot a stopped or failed sandbox afresh, with its files and its services.

        A failed one gets the newest files that were saved, and `warning` says how far back they go.
        """
        return await self._change("POST", "/start", None, idempotency_key)

    async def terminate(self, *, idempotency_key: str | None = None) -> SandboxInfo:
        """End it for good. Its named checkpoints and its events stay."""
        return await self._change("DELETE", "", None, idempotency_key)
