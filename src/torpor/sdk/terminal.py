"""A blocking connection to a process's terminal. One thread may read while another types."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Callable, Generator
from typing import Any
from urllib.parse import urlencode

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from torpor import errors
from torpor.errors import RateLimitError, TorporError, UnavailableError
from torpor.sdk import backoff, websocket
from torpor.sdk.processes import BaseProcess, ProcessInfo
from torpor.sdk.transport import finish


def terminal_env(kind: str) -> dict[str, str]:
    """The variables for a process that is shown on this kind of terminal.

    The image may lack the description of a rarer terminal, and nearly all understand xterm's codes.
    """
    return {"TERM": kind} if kind.split("-")[0] in ("screen", "tmux", "linux", "vt100", "dumb") else {}


class Terminal:
    def __init__(
        self,
        process: BaseProcess,
        offset: int | None = None,
        *,
        owner: bool = False,
        on_refusal: Callable[[TorporError], object] = lambda error: None,
    ) -> None:
        """Prepare to attach. Without `offset`, output begins with the scrollback.

        `on_refusal` is called when input was lost.
        """
        self.ending: ProcessInfo | None = None
        self._client, self._path = process._client, f"{process._path}/terminal"
        self._params: dict[str, Any] = {"owner": owner} | ({} if offset is None else {"offset": offset})
        self._on_refusal = on_refusal
        self._connection: ClientConnection | None = None
        self._closed = False
        self._changed = threading.Condition()

    @property
    def offset(self) -> int:
        """The offset of the next byte of output."""
        return int(self._params.get("offset", 0))

    def output(self) -> Generator[bytes, None, None]:
        """Yield what the process prints, across reconnections, until it exits or `close` is called."""
        attempt, waited = 0, 0.0
        while not self._closed:
            try:
                try:
                    with self._connect() as connection:
                        self._switch(connection)
                        while not self._closed and self.ending is None:
                            message = connection.recv()
                            attempt, waited = 0, 0.0
                            if isinstance(message, bytes):
                                self._params["offset"] += len(message)
                                yield message
                            else:
                                self._handle_control(json.loads(message))
                        return
                except InvalidStatus as error:
                    raise websocket.refusal(error) from None
                except (WebSocketException, OSError) as error:
                    if self._closed:
                        return
                    message = f"the terminal's connection broke: {error}"
                    raise UnavailableError(message, code="connection_lost") from error
                finally:
                    self._switch(None)
            except RateLimitError as error:
                if waited >= backoff.DEFAULT_TIMEOUT:
                    raise
                waited += (pause := backoff.delay(error.retry_after or 1, int(waited)))
                finish(self._client.sleep(pause))
            except UnavailableError as error:
                finish(self._client.before_retry(error, attempt))
                attempt += 1

    def write(self, data: bytes) -> None:
        """Send input. This waits while there is no connection, so another thread must be reading `output`."""
        self._send(data)

    def resize(self, rows: int, cols: int) -> None:
        self._send(json.dumps({"type": "resize", "rows": rows, "cols": cols}))

    def end_input(self) -> None:
        self._send(json.dumps({"type": "close"}))

    def close(self) -> None:
        """Detach. The process goes on."""
        with self._changed:
            self._closed, connection = True, self._connection
            self._changed.notify_all()
        if connection is not None:
            connection.close()

    def _send(self, message: bytes | str) -> None:
        broken = None
        while True:
            with self._changed:
                while self._connection in (None, broken) and not self._closed and self.ending is None:
                    self._changed.wait()
                connection = self._connection
            if connection is None or connection is broken:
                return
            with contextlib.suppress(WebSocketException, OSError):
                return connection.send(message)
            broken = connection

    def _switch(self, connection: ClientConnection | None) -> None:
        with self._changed:
            self._connection = connection
            self._changed.notify_all()

    def _handle_control(self, message: dict[str, Any]) -> None:
        if message["type"] == "attached":
            self._params["generation"] = message["process"]["generation"]
        elif message["type"] == "offset":
            self._params["offset"] = message["offset"]
        elif message["type"] == "exited":
            self.ending = ProcessInfo.from_json(message["process"])
        elif message["type"] == "refused":
            self._on_refusal(errors.from_json(message["error"]))
        elif message["type"] == "error":
            raise errors.from_json(message["error"])

    def _connect(self) -> ClientConnection:
        with websocket.dialling(self._client, f"{self._path}?{urlencode(self._params)}") as (url, options):
            connection: ClientConnection = connect(url, **options)
        return connection
