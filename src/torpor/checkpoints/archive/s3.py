"""A bucket on S3, or on anything that speaks its protocol."""

from __future__ import annotations

import os
import random
import re
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from torpor.errors import InvalidError, TorporError, UnavailableError

T = TypeVar("T")

# With none of these the client would ask a cloud's metadata address, which on most hosts is a long silence.
_CREDENTIAL_SOURCES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
)
_SETTING_AT_FAULT = {
    "InvalidAccessKeyId": "AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "AWS_SECRET_ACCESS_KEY (and that it belongs to AWS_ACCESS_KEY_ID)",
    "ExpiredToken": "AWS_SESSION_TOKEN",
    "InvalidToken": "AWS_SESSION_TOKEN",
    "AuthorizationHeaderMalformed": "AWS_REGION",
    "PermanentRedirect": "AWS_REGION",
    "incorrectly configured region": "AWS_REGION",
    "NoSuchBucket": "TORPOR_ARCHIVE_URL, and that the bucket exists",
    "InvalidBucketName": "TORPOR_ARCHIVE_URL",
}
_FIRST_BACKOFF, _MAX_BACKOFF = 0.1, 5.0


def _bad_setting(message: str) -> InvalidError:
    return InvalidError(message, code="invalid_setting")


def _check_environment() -> None:
    if bool(os.environ.get("AWS_ACCESS_KEY_ID")) != bool(os.environ.get("AWS_SECRET_ACCESS_KEY")):
        raise _bad_setting("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for TORPOR_ARCHIVE_URL")
    if not any(os.environ.get(name) for name in _CREDENTIAL_SOURCES):
        raise _bad_setting(
            "TORPOR_ARCHIVE_URL names a bucket, but there are no credentials; set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_METADATA_ENDPOINT to use an instance's role"
        )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"):
        if not re.fullmatch(r"[!-~]*", os.environ.get(name, "")):
            raise _bad_setting(f"{name} holds a space, a line break or another character that it cannot")


def _endpoint() -> str | None:
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        if value := os.environ.get(name):
            if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", value, re.ASCII):
                raise _bad_setting(f"{name} must be a URL such as https://s3.example.com")
            return value
    return None


class S3:
    def __init__(self, url: str, *, patience: float, timeout: float) -> None:
        """A request may take `timeout` seconds, and a failing one is tried again for `patience` seconds."""
        _check_environment()
        self._url, self._patience = url, patience
        name, _, prefix = url.removeprefix("s3://").partition("/")
        endpoint = _endpoint()
        try:
            self._store = S3Store(
                name,
                prefix=prefix.strip("/") or None,
                config={"endpoint": endpoint} if endpoint else {},
                client_options={
                    "allow_http": bool(endpoint and endpoint.startswith("http://")),
                    "timeout": timedelta(seconds=timeout),
                    "connect_timeout": timedelta(seconds=min(timeout, 5)),
                },
                # The client's own retries leave out a write that timed out. Ours are all safe to repeat.
                retry_config={"max_retries": 0},
            )
        except (BaseError, ValueError) as error:
            raise _bad_setting(f"bad TORPOR_ARCHIVE_URL or AWS_* setting: {_summary(error)}") from None

    def _refusal(self, error: Exception) -> TorporError | None:
        fault = next((fix for code, fix in _SETTING_AT_FAULT.items() if code in str(error)), None)
        if fault is None and (
            isinstance(error, PermissionDeniedError | UnauthenticatedError)
            or re.search(r"status code: 40[13]", str(error))
        ):
            fault = (
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and that they may list, read, write and delete"
            )
        if fault is None:
            return None
        return InvalidError(
            f"the archive {self._url} refused the request ({_summary(error)}); check {fault}",
            code="archive_refused",
        )

    def _send(self, request: Callable[[], T]) -> T | None:
        """None if the object is absent."""
        deadline, backoff = None, _FIRST_BACKOFF
        while True:
            try:
                return request()
            except (BaseError, OSError) as error:
                if refusal := self._refusal(error):
                    raise refusal from None
                if isinstance(error, FileNotFoundError):
                    return None
                deadline = deadline or time.monotonic() + self._patience
                if time.monotonic() + backoff > deadline:
                    raise self._unreachable(_summary(error)) from None
            time.sleep(random.uniform(backoff / 2, backoff))
            backoff = min(2 * backoff, _MAX_BACKOFF)

    def _must(self, request: Callable[[], T]) -> T:
        """For requests to which "not found" is no answer."""
        if (answer := self._send(request)) is None:
            raise self._unreachable("it answered 404 Not Found")
        return answer

    def _unreachable(self, why: str) -> UnavailableError:
        return UnavailableError(f"cannot reach the archive {self._url}: {why}", code="archive_unavailable")

    def put(self, key: str, data: bytes) -> None:
        self._must(lambda: self._store.put(key, data, use_multipart=False))

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes | None:
        def request() -> bytes:
            if end is None:
                return bytes(self._store.get(key).bytes())[start:]
            try:
                return bytes(self._store.get_range(key, start=start, end=end))
            except BaseError as error:
                if "status code: 416" in str(error):
                    return b""
                raise

        return self._send(request)

    def delete(self, key: str) -> None:
        self._send(lambda: self._store.delete(key))

    def sizes(self, folder: str) -> dict[str, int]:
        listing = self._must(lambda: self._store.list_with_delimiter(folder))
        return {entry["path"].rpartition("/")[2]: entry["size"] for entry in listing["objects"]}

    def folders(self, folder: str) -> list[str]:
        listing = self._must(lambda: self._store.list_with_delimiter(folder))
        return [prefix.rstrip("/").rpartition("/")[2] for prefix in listing["common_prefixes"]]

    def tidy(self, folder: str) -> None:
        """Each write is a single request, which leaves nothing behind."""


def _summary(error: Exception) -> str:
    """The client's messages run to many lines, and a server's answer can quote the request's credentials."""
    text = str(error)
    found = [re.search(pattern, text) for pattern in (r"status code: (\d+[\w ]*)", r"<Code>(\w+)</Code>")]
    if any(found):
        return ", ".join(match[1].strip() for match in found if match)
    cause = re.search(r"Connection refused|Connection reset|TimedOut|dns error|InvalidCertificate", text)
    return cause[0].replace("TimedOut", "timed out") if cause else text.partition("\n")[0][:200]
