"""The guest's end of the channel, and its half of the handshake.

The daemon sends filler and a HELLO frame: version, nonce, session, received, config. The guest agent
answers with the nonce as raw text, by which the daemon finds the start of a frame in whatever came
before, and a HELLO frame of its own: version, continued, received.
"""

from __future__ import annotations

import logging
from typing import Any

from .agent import Agent
from .frames import VERSION, Decoder, FrameKind, ProtocolError, dump, encode, load
from .pipe import Pipe
from .streams import Session, reset_error

_MAX_CALLS = 4096

log = logging.getLogger(__name__)


class HostPipe:
    def __init__(self, agent: Agent, reader: int, writer: int) -> None:
        self._agent = agent
        self._decoder = Decoder()
        self._session_name = ""
        self.pipe = Pipe(reader, writer, self._received)

    def _received(self, data: bytes) -> None:
        try:
            for frame in self._decoder.feed(data):
                if frame.kind is FrameKind.HELLO:
                    self._handshake(load(frame.payload))
                elif self._agent.session is not None:
                    self._agent.session.accept(frame)
        except ProtocolError:
            log.exception("the daemon's frame was not understood")

    def _handshake(self, hello: dict[str, Any]) -> None:
        session = self._agent.session
        continued = hello["session"] == self._session_name and bool(
            session and session.can_continue(hello["received"])
        )
        if session is None or not continued:
            if session is not None:
                session.close(reset_error("the daemon has begun a new session"))
            session = self._agent.session = Session(
                self._agent.dispatch, is_host=False, max_incoming=_MAX_CALLS
            )
        self._session_name = hello["session"]
        session.disconnect()
        self.pipe.discard()
        self._agent.configure(hello["config"])
        answer = {"version": VERSION, "continued": continued, "received": session.received}
        self.pipe.write(hello["nonce"].encode() + encode(FrameKind.HELLO, 0, 0, dump(answer)))
        session.connect(self.pipe.write, hello["received"] if continued else 0)
