"""A stand-in for a language model on loopback. It streams as OpenAI's and Anthropic's APIs do."""

from __future__ import annotations

import contextlib
import http.server
import json
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

HOST = "host.torpor.internal"

Json = dict[str, Any]


@dataclass
class Reply:
    """What to say, one word a token, and then perhaps a tool to call. Only OpenAI's API gets the tool."""

    text: str
    tool: tuple[str, Json] | None = None
    think: float = 0  # seconds between the headers and the first token
    rate: float = 30  # tokens a second


class Model(http.server.ThreadingHTTPServer):
    """Answers each request's JSON with what `script` makes of it. Use it in a `with` block."""

    def __init__(self, script: Callable[[Json], Reply]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.requests: list[Json] = []
        self.keys: set[str] = set()  # each `Authorization` header that it has seen
        self.finished_at = 0.0  # when it sent its latest token, as Unix time
        self.rule = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{HOST}:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def tokens(self, reply: Reply) -> Iterator[str]:
        began = time.monotonic() + reply.think
        for number, word in enumerate(reply.text.split(" ")):
            time.sleep(max(0, began + number / reply.rate - time.monotonic()))
            self.finished_at = time.time()
            yield f" {word}" if number else word


def _openai(tokens: Iterator[str], reply: Reply, number: int) -> Iterator[str]:
    def chunk(delta: Json, finish: str | None = None) -> str:
        head = {"id": f"chat-{number}", "object": "chat.completion.chunk", "created": 0, "model": "stand-in"}
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return "data: " + json.dumps(head | {"choices": [choice]})

    yield from (chunk({"role": "assistant", "content": token}) for token in tokens)
    if reply.tool:
        function = {"name": reply.tool[0], "arguments": json.dumps(reply.tool[1])}
        yield chunk({"tool_calls": [{"index": 0, "id": f"call-{number}", "function": function}]})
    yield chunk({}, "tool_calls" if reply.tool else "stop")
    yield "data: [DONE]"


def _anthropic(tokens: Iterator[str], reply: Reply, number: int) -> Iterator[str]:
    def event(kind: str, **fields: object) -> str:
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}"

    usage = {"input_tokens": 1, "output_tokens": len(reply.text.split())}
    head: Json = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": "stand-in"}
    yield event("message_start", message=head | {"content": [], "usage": usage})
    yield event("content_block_start", index=0, content_block={"type": "text", "text": ""})
    for token in tokens:
        yield event("content_block_delta", index=0, delta={"type": "text_delta", "text": token})
    yield event("content_block_stop", index=0)
    yield event("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
    yield event("message_stop")


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Model

    def log_message(self, *_: object) -> None:
        pass

    def do_POST(self) -> None:
        model, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model.requests.append(request)
        model.keys.add(self.headers.get("Authorization", ""))
        reply, encode = model.script(request), _anthropic if self.path.endswith("/messages") else _openai
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for event in encode(model.tokens(reply), reply, len(model.requests)):
                self.wfile.write(b"%x\r\n%s\n\n\r\n" % (len(data := event.encode()) + 2, data))
            self.wfile.write(b"0\r\n\r\n")
