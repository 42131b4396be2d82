"""A guest that waits for a model: its timers, and its meter with the real clients of two APIs."""

from __future__ import annotations

import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from torpor import Sandbox, TorporError
from torpor.bench import node
from torpor.bench.measure import Bench, Row
from torpor.bench.model import Json, Model, Reply

# Each client makes one streaming call for each line of input, and prints the text and the time at its end.
_PYTHON = """
import json, sys, time
def call(prompt):
    asked = {{"model": "stand-in", "max_tokens": 999, "stream": True}}
    asked["messages"] = [{{"role": "user", "content": prompt}}]
    return "".join({texts})
import {package}
client = {client}
for line in sys.stdin:
    print(json.dumps([call(line), time.time()]), flush=True)
"""
_NODE = """
import Client from "{package}";
import readline from "node:readline";
const client = new Client({{baseURL: {url}, apiKey: "none"}});
for await (const content of readline.createInterface({{input: process.stdin}})) {{
  const asked = {{model: "stand-in", max_tokens: 999, stream: true, messages: [{{role: "user", content}}]}};
  let text = "";
  for await (const each of await client.{method}.create(asked)) text += each.{field} ?? "";
  console.log(JSON.stringify([text, Date.now() / 1000]));
}}
"""
_PYTHON_CLIENTS = {
    "openai": _PYTHON.format(
        package="openai",
        client='openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none")',
        texts='each.choices[0].delta.content or "" for each in client.chat.completions.create(**asked)',
    ),
    "anthropic": _PYTHON.format(
        package="anthropic",
        client='anthropic.Anthropic(base_url=sys.argv[1], api_key="none")',
        texts='e.delta.text for e in client.messages.create(**asked) if e.type == "content_block_delta"',
    ),
}
_NODE_CLIENTS = {
    "openai": _NODE.format(
        package="openai",
        url='process.argv[1] + "/v1"',
        method="chat.completions",
        field="choices[0].delta.content",
    ),
    "anthropic": _NODE.format(
        package="@anthropic-ai/sdk", url="process.argv[1]", method="messages", field="delta?.text"
    ),
}
_SLEEPS = """
import sys, time
length, count, late = float(sys.argv[1]), int(sys.argv[2]), []
for _ in range(count):
    began = time.monotonic()
    time.sleep(length)
    late.append(1000 * (time.monotonic() - began - length))
print(late)
"""
_WAITER = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], sys.argv[2].encode()).read()"


def _script(request: Json) -> Reply:
    think, tokens = map(int, request["messages"][0]["content"].split())
    return Reply(" ".join(map(str, range(tokens))), think=think)


def run(bench: Bench) -> Iterator[Row]:
    with Model(_script) as model, Sandbox.create(idle_timeout=None) as sandbox:
        sandbox.exec("pip install --quiet --target lib openai anthropic", check=True)
        clients = {f"{name} in Python": ["python3", "-c", code] for name, code in _PYTHON_CLIENTS.items()}
        if program := shutil.which("node"):
            _install_node(bench, sandbox, Path(program))
            argv = [node.NODE, "--input-type=module", "-e"]
            clients |= {f"{name} in Node": [*argv, code] for name, code in _NODE_CLIENTS.items()}
        sandbox.stop()  # so that no background save is due
        sandbox.start()
        sandbox.set_egress([model.rule])
        for name, argv in clients.items():
            yield from _metered(bench, sandbox, model, name, argv)
        yield from _timers(bench, sandbox, model)


def _install_node(bench: Bench, sandbox: Sandbox, program: Path) -> None:
    node.pack(program, archive := bench.scratch / "node.tar")
    sandbox.files.upload(archive, "/tmp/node.tar")
    sandbox.exec("tar -xf /tmp/node.tar -C /tmp && rm /tmp/node.tar", check=True)
    argv = ["npm", "install", "--silent", "--prefix", str(bench.scratch), "openai", "@anthropic-ai/sdk"]
    subprocess.run(argv, check=True, timeout=600)
    sandbox.files.upload(bench.scratch / "node_modules", "node_modules")


def _metered(bench: Bench, sandbox: Sandbox, model: Model, name: str, argv: list[str]) -> Iterator[Row]:
    client = sandbox.spawn([*argv, model.url], env={"PYTHONPATH": "lib"})
    output = client.output()

    def call(think: int, tokens: int) -> tuple[float, float]:
        """The metered share of a call in percent, and how late its last token was, in ms."""
        before, began, line = sandbox.usage().active_seconds, time.monotonic(), b""
        client.write(f"{think} {tokens}\n")
        while not line.endswith(b"\n"):
            line += chunk.data if (chunk := next(output)).stream == "stdout" else b""
        share = (sandbox.usage().active_seconds - before) / (time.monotonic() - began)
        text, ended_at = json.loads(line)
        if text.split() != list(map(str, range(tokens))):
            raise TorporError(f"{name} got another reply than was sent: {text[:200]}", code="bench_failed")
        return 100 * share, 1000 * (ended_at - model.finished_at)

    call(0, 1)  # which loads the client
    rounds = min(3, bench.rounds)
    waits, streams = [call(10, 1) for _ in range(rounds)], [call(0, 300 + 5 * n) for n in range(rounds)]
    client.kill()
    yield Row(
        f"{name}: metered, 10 s to the first token", [each[0] for each in waits], "%", target="15%", limit=15
    )
    yield Row(
        f"{name}: metered, 30 tokens a second", [each[0] for each in streams], "%", target="35%", limit=35
    )
    yield Row(f"{name}: last token late by", [each[1] for each in streams], target="500 ms", limit=500)


def _timers(bench: Bench, sandbox: Sandbox, model: Model) -> Iterator[Row]:
    """How late timers are beside a waiting program. The baseline is the same with none."""
    cases = [(0.01, 200), (0.1, 20), *([] if bench.quick else [(0.5, 10), (2, 5), (5, 2)])]

    def lateness(length: float, count: int) -> list[float]:
        printed = sandbox.exec(["python3", "-c", _SLEEPS, str(length), str(count)], check=True).stdout
        return list(json.loads(printed))

    alone = [median(lateness(*case)) for case in cases]
    request = json.dumps({"messages": [{"content": "600 1"}]})
    waiter = sandbox.spawn(["python3", "-c", _WAITER, model.url, request])
    time.sleep(2)
    for (length, count), noise in zip(cases, alone, strict=True):
        most = min(100 * length, 300)
        name, target = f"a sleep of {1000 * length:,.0f} ms is late by", f"{most:g} ms more than alone"
        yield Row(name, lateness(length, count), baseline=noise, target=target, limit=noise + most)
    waiter.kill()
