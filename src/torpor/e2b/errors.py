"""Torpor's errors in E2B's three formats. Its SDKs act on the status, and on some words of the message."""

from __future__ import annotations

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.responses import JSONResponse, Response

from torpor.errors import InvalidError, NotFoundError, RateLimitError, TorporError
from torpor.routes.app import as_torpor_error

# The phrases by which the SDKs recognise a sandbox that has ended or is paused.
_GONE = "the sandbox was not found: the sandbox was killed or reached its end of life"
_PAUSED = "the sandbox was not found running: it is paused; connect to it to resume it"
_NOT_RUNNING = {
    "sandbox_not_found": _GONE,
    "sandbox_terminated": _GONE,
    "sandbox_failed": _GONE,
    "sandbox_died": _GONE,
    "sandbox_paused": _PAUSED,
    "sandbox_stopped": _PAUSED,
    "port_closed": "the sandbox is running but the port is not open",
}
# Statuses for calls inside a sandbox, where E2B's differ from ours.
_STATUS = {
    "user_not_found": 401,
    "cwd_not_found": 400,
    "command_not_found": 400,
    "permission_denied": 400,
    "is_a_folder": 400,
    "not_a_folder": 400,
    "not_a_file": 400,
    "process_finished": 404,
    "disk_full": 507,
    "host_disk_full": 507,
    "upstream_failed": 502,
}
_RPC_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    408: "deadline_exceeded",
    409: "failed_precondition",
    413: "resource_exhausted",
    429: "resource_exhausted",
    502: "unavailable",
    503: "unavailable",
    507: "resource_exhausted",
}


def unsupported(what: str, advice: str = "leave it out") -> InvalidError:
    return InvalidError(f"Torpor does not support {what}; {advice}", code="unsupported")


def _coded(error: Exception) -> TorporError:
    if isinstance(error, RequestValidationError | ValidationError):
        first = error.errors()[0]
        name = (
            ".".join(str(part) for part in first["loc"] if part not in ("body", "query"))[:200] or "the body"
        )
        if first["type"] == "extra_forbidden":
            return unsupported(f"the option {name}")
        return InvalidError(f"bad value for {name}: {first['msg'][:200]}")
    coded = as_torpor_error(error)
    if coded.code == "no_route":
        return NotFoundError("Torpor does not support this route of E2B's API", code="unsupported")
    return coded


def _text(message: str) -> str:
    return message.replace("TORPOR_API_KEY", "E2B_API_KEY").encode(errors="backslashreplace").decode()


def reply(status: int, message: str, code: str | None = None) -> Response:
    return JSONResponse(
        {"code": status, "message": _text(message)} | ({"error_code": code} if code else {}), status
    )


def for_api(error: Exception) -> Response:
    coded = _coded(error)
    status = 404 if coded.code == "sandbox_terminated" else coded.status
    response = reply(status, str(coded), coded.code)
    response.headers["should-retry"] = str(coded.retryable).lower()
    if coded.retryable:
        response.headers["retry-after"] = "1"
    return with_retry_after(response, error)


def with_retry_after(response: Response, error: Exception) -> Response:
    if isinstance(error, RateLimitError):
        response.headers["retry-after"] = str(error.retry_after)
    return response


def _sandbox_error(error: Exception) -> tuple[int, str, str]:
    coded = _coded(error)
    if words := _NOT_RUNNING.get(coded.code):
        return 502, f"{words} ({coded})", coded.code
    return _STATUS.get(coded.code, coded.status), coded.message, coded.code


def for_sandbox(error: Exception) -> Response:
    status, message, _ = _sandbox_error(error)
    return reply(status, message)


def for_rpc(error: Exception) -> tuple[int, dict[str, str]]:
    status, message, code = _sandbox_error(error)
    # The SDKs take resource_exhausted for a rate limit, and their users repeat the call.
    if code.endswith("_too_large") or code == "too_many_files":
        status = 400
    name = "already_exists" if code == "file_exists" else _RPC_CODES.get(status, "internal")
    return status, {"code": name, "message": _text(message)}
