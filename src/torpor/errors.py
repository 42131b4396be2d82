"""The errors that every layer raises and the SDK raises again on the caller's side.

The class says what kind of situation the caller is in. The code says exactly which one, and never changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torpor import Result


class TorporError(Exception):
    """Base of all errors. `retryable` says whether sending the same call again is safe and may succeed."""

    default_code: ClassVar[str] = "internal"
    """The `code` of an error of this class that is given none."""
    default_retryable: ClassVar[bool] = False
    """Whether an error of this class is `retryable`, unless it says otherwise."""
    status: ClassVar[int] = 500
    """The HTTP status with which the API sends an error of this class."""

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        retryable: bool | None = None,
        sandbox_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        """What went wrong, and what to do about it."""
        self.code = code or self.default_code
        """The exact situation, such as `sandbox_paused`. It is the same in every release."""
        self.retryable = self.default_retryable if retryable is None else retryable
        """Whether sending the same call again is safe and may succeed."""
        self.sandbox_id = sandbox_id
        """The sandbox that it concerns, if any."""

    def __str__(self) -> str:
        if self.sandbox_id and self.sandbox_id not in self.message:
            return f"sandbox {self.sandbox_id}: {self.message}"
        return self.message

    def to_json(self) -> dict[str, Any]:
        """Return the error as the API sends it."""
        return {
            "kind": type(self).__name__,
            "code": self.code,
            "message": str(self),
            "retryable": self.retryable,
            "sandbox_id": self.sandbox_id,
        }


class InvalidError(TorporError):
    """The call or a setting is malformed."""

    default_code = "invalid_argument"
    status = 400


class UnauthorizedError(TorporError):
    """The key or token is missing, wrong, revoked or expired."""

    default_code = "unauthorized"
    status = 401


class ForbiddenError(TorporError):
    """The caller is known, and may not do this."""

    default_code = "forbidden"
    status = 403


class NotFoundError(TorporError):
    """The thing named does not exist."""

    default_code = "not_found"
    status = 404


class ConflictError(TorporError):
    """The present state of the thing forbids the call."""

    default_code = "conflict"
    status = 409


class LimitError(TorporError):
    """The call goes past a stated limit."""

    default_code = "limit_exceeded"
    status = 413


class DamagedError(TorporError):
    """Stored bytes are not what was written, or cannot run on this host."""

    default_code = "damaged"
    status = 422


class SetupError(TorporError):
    """The host lacks something. The message gives the fix."""

    default_code = "setup_needed"
    status = 424


class UnavailableError(TorporError):
    """A passing condition, such as a lost connection or a full host."""

    default_code = "unavailable"
    default_retryable = True
    status = 503


class RateLimitError(UnavailableError):
    """The caller has made too many calls, and this one was not carried out."""

    default_code = "rate_limited"
    status = 429

    def __init__(self, message: str, *, retry_after: int | None = None, **details: Any) -> None:
        super().__init__(message, **details)
        self.retry_after = retry_after
        """The seconds to wait. None once the SDK has waited for as long as it may."""


class WaitTimeoutError(TorporError, TimeoutError):
    """The caller's own `timeout` ran out. What it waited for goes on."""

    default_code = "wait_timeout"
    default_retryable = True
    status = 408


class CommandError(TorporError):
    """A command that was run with `check=True` failed. `result` has its exit code and output."""

    default_code = "command_failed"
    status = 422
    result: Result
    """The command's exit code and output."""


def from_json(body: Mapping[str, Any]) -> TorporError:
    """Rebuild an error from `to_json()`. A kind that this version does not know becomes the base class."""
    known: list[type[TorporError]] = [*TorporError.__subclasses__(), RateLimitError]
    kinds = {kind.__name__: kind for kind in known if kind.__module__ == __name__}
    sandbox_id = body.get("sandbox_id")
    return kinds.get(str(body.get("kind")), TorporError)(
        str(body.get("message", "unknown error")),
        code=str(body["code"]) if body.get("code") else None,
        retryable=bool(body["retryable"]) if "retryable" in body else None,
        sandbox_id=str(sandbox_id) if sandbox_id else None,
    )
