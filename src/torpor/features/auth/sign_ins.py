"""Signs a browser in. The address that opens it holds a code that works once, and never a key."""

from __future__ import annotations

import secrets

from torpor.core.feature import Feature
from torpor.core.host import Host
from torpor.core.principal import Principal
from torpor.errors import ForbiddenError, UnauthorizedError
from torpor.features.auth.keys import Keys

CODE_SECONDS = 300
SESSION_SECONDS = 12 * 3600
_MAX_CODES = 1000


class SignIns(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._codes: dict[str, tuple[Principal, float]] = {}  # oldest first

    async def offer(self, who: Principal) -> str:
        if await self.host.use(Keys).is_session(who):  # the new one would outlive signing out
            raise ForbiddenError("a session cannot open another; run `torpor open`, or use an API key")
        if len(self._codes) >= _MAX_CODES:
            del self._codes[next(iter(self._codes))]
        self._codes[code := secrets.token_hex(20)] = who, self.host.clock.now() + CODE_SECONDS
        return code

    async def redeem(self, code: str) -> str:
        """Exchange a code for a session key, with the role and the project of whoever asked for the code."""
        found = self._codes.pop(code, None)
        if found is None or found[1] < self.host.clock.now():
            message = "this sign-in link is wrong, used or too old; run `torpor open` again"
            raise UnauthorizedError(message, code="invalid_link")
        return await self.host.use(Keys).open_session(found[0], SESSION_SECONDS)
