"""Torpor: a Linux computer for an AI agent that costs nothing while it waits."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from torpor.errors import CommandError as CommandError
from torpor.errors import ConflictError as ConflictError
from torpor.errors import DamagedError as DamagedError
from torpor.errors import ForbiddenError as ForbiddenError
from torpor.errors import InvalidError as InvalidError
from torpor.errors import LimitError as LimitError
from torpor.errors import NotFoundError as NotFoundError
from torpor.errors import RateLimitError as RateLimitError
from torpor.errors import SetupError as SetupError
from torpor.errors import TorporError as TorporError
from torpor.errors import UnauthorizedError as UnauthorizedError
from torpor.errors import UnavailableError as UnavailableError
from torpor.errors import WaitTimeoutError as WaitTimeoutError

__version__ = "0.1.0"

if TYPE_CHECKING:
    from torpor.sdk.public import *  # noqa: F403
else:
    # A type checker must not see these, or it would accept any name, such as `torpor.Sandbx`.

    def __getattr__(name: str) -> Any:
        """Load the SDK on first use, so that the daemon and the command line's help do without it."""
        if name[0].isupper() or name == "__all__":
            public = importlib.import_module("torpor.sdk.public")
            if name == "__all__":
                return sorted([*public.__all__, *(each for each in globals() if each.endswith("Error"))])
            if name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module 'torpor' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
