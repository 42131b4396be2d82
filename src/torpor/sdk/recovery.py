"""The settings of a sandbox that was created with `recover=True`."""

from __future__ import annotations

from collections.abc import Sequence

from torpor.sdk.base import SandboxHandle


class RecoveryCalls(SandboxHandle):
    async def set_recovery(
        self,
        intercept: Sequence[str] = (),
        idempotent: Sequence[str] = (),
        *,
        idempotency_key: str | None = None,
    ) -> None:
        """Name the hosts, beside its secrets', to which any program's requests are sent at most once.

        The `idempotent` ones honour `Idempotency-Key`, so a request whose outcome is unknown is sent again.
        """
        body = {"intercept": intercept, "idempotent": idempotent}
        await self._client.json("PUT", f"{self._path}/recovery", body, key=idempotency_key)
