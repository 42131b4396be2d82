"""A bucket on S3, or on anything that speaks its protocol."""

from __future__ import annotations

import random
import re
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from torpor.checkpoints.archive import aws
from torpor.errors import InvalidError, TorporError, UnavailableError

T = TypeVar("T")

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


class S3:
    def __init__(self, url: str, *, patience: float, timeout: float) -> None:
        """A request may take `timeout` seconds, and a failing one is tried again for `patience` seconds."""
        self._credentials, config = aws.read_settings()
        self._url, self._retry_seconds = url, patience
        name, _, prefix = url.removeprefix("s3://").partition("/")
        try:
            self._store = S3Store(
                name,
                prefix=prefix.strip("/") or None,
                credential_provider=self._credentials,
                disable_bulk_delete=True,  # some stores lack DeleteObjects, and ours go one at a time anyway
                **config,
                client_options={
                    "allow_http": config.get("endpoint", "").startswith("http://"),
                    "timeout": timedelta(seconds=timeout),
                    "connect_timeout": timedelta(seconds=min(timeout, 5)),
                },
                # The client's own retries leave out a write that timed out. Ours are all safe to repeat.
                retry_config={"max_retries": 0},
            )
        except (BaseError, ValueError) as error:
            raise aws.bad_setting(f"bad TORPOR_ARCHIVE_URL or AWS_* setting: {_summary(error)}") from None

    def _refusal(self, error: Exception) -> TorporError | None:
        """The error for a request that retrying cannot mend, or None.

        The exceptions of obstore hold the HTTP status and S3's error code only in their text, so that is
        searched where the type does not tell.
        """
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
        """Make a request, with retries. Returns None if the object is absent."""
        deadline, backoff = None, _FIRST_BACKOFF
        while True:
            try:
                if self._credentials is not None:
                    self._credentials()  # here, since the client would wrap its errors
                return request()
            except (BaseError, OSError) as error:
                if refusal := self._refusal(error):
                    raise refusal from None
                if isinstance(error, FileNotFoundError):
                    return None
                deadline = deadline or time.monotonic() + self._retry_seconds
                if time.monotonic() + backoff > deadline:
                    raise self._unreachable(_summary(error)) from None
            time.sleep(random.uniform(backoff / 2, backoff))
            backoff = min(2 * backoff, _MAX_BACKOFF)

    def _must(self, request: Callable[[], T]) -> T:
        """Like `_send`, for a request to which "not found" is an error."""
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
                if "status code: 416" in str(error):  # past the end; obstore has no type for it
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
        """Do nothing: each write is a single request, which leaves nothing behind."""


def _summary(error: Exception) -> str:
    """A short cause from obstore's message.

    The whole runs to many lines, and a server's answer in it can quote the request's credentials.
    """
    text = str(error)
    found = [re.search(pattern, text) for pattern in (r"status code: (\d+[\w ]*)", r"<Code>(\w+)</Code>")]
    if any(found):
        return ", ".join(match[1].strip() for match in found if match)
    cause = re.search(r"Connection refused|Connection reset|TimedOut|dns error|InvalidCertificate", text)
    return cause[0].replace("TimedOut", "timed out") if cause else text.partition("\n")[0][:200]
