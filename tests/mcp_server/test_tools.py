"""`torpor mcp`, driven by the official client."""

import base64
import json
import re
import subprocess

import httpx
import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from support.homes import TORPOR
from support.mcp_client import Model, conversation, in_process
from support.waiting import refused, until

from torpor import Approval, Sandbox
from torpor.mcp.server import serve_http
from torpor.mcp.toolbox import PAGE, as_agent

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


async def test_a_task_over_two_conversations(home):
    async with conversation() as model:
        hints = {
            tool.name: tool.annotations
            for tool in (await model.client.list_tools()).tools
            if tool.description
        }
        assert {name for name, hint in hints.items() if hint.read_only_hint} == {
            *(
                "list_sandboxes",
                "list_checkpoints",
                "list_processes",
                "read_output",
                "read_file",
                "search_files",
                "list_groups",
                "list_group_checkpoints",
                "check_approval",
            )
        }
        assert [hints[name].destructive_hint for name in ("terminate", "rollback", "promote", "fork")] == [
            True
        ] * 3 + [False]
        made = await model("create_sandbox", name="task")
        await model("write_file", sandbox="task", path="site/index.html", content="one\r\ntwo\r\ntwo\r\n")
        assert "2 times" in await model.error(
            "edit_file", sandbox="task", path="site/index.html", old_text="two", new_text=""
        )
        await model("checkpoint", sandbox="task", name=None)
        await model("edit_file", sandbox="task", path="site/index.html", old_text="one\ntwo", new_text="1\n2")
        await model(
            "start_process", sandbox="task", name="web", command="python3 -u -m http.server 8000", cwd="site"
        )
        await model("run_code", sandbox="task", code="x = 41")
        await model("run_code", sandbox="task", code="x=6", language="bash")
        assert (await model("sleep", sandbox="task"))["state"] == "sleeping"

    async with conversation(mode="legacy") as model:
        assert [each["name"] for each in (await model("list_sandboxes"))["sandboxes"]] == ["task"]
        assert (await model("create_sandbox", name="task"))["id"] == made["id"]
        assert await model("run_code", sandbox="task", code="x + 1") == "42"
        assert await model("run_code", sandbox="task", code="echo $((x + 1))", language="bash") == "7"
        assert "`node`" in await model.error("run_code", sandbox="task", code="1", language="javascript")
        assert "ZeroDivisionError" in await model("run_code", sandbox="task", code="1 / 0")
        url = (await model("expose_port", sandbox="task", port=8000))["url"]
        page = until(
            lambda: (reply := httpx.get(url, follow_redirects=True, trust_env=False)).is_success and reply
        )
        assert page.text == "1\r\n2\r\ntwo\r\n"
        assert "is running" in await model("read_output", sandbox="task", process="web")
        await model("kill_process", sandbox="task", process="web")
        assert "exit code" in await model("read_output", sandbox="task", process="web", wait=60)

        (fork,) = (await model("fork", sandbox="task"))["forks"]
        assert (
            await model("exec", sandbox=fork["id"], command="tee note; exit 3", stdin="won")
            == "exit code 3\nwon"
        )
        await model("promote", sandbox=fork["id"])
        assert await model("read_file", sandbox="task", path="note") == "won"
        first = (await model("list_checkpoints", sandbox="task"))["checkpoints"][0]
        await model("rollback", sandbox="task", checkpoint=first["id"])
        assert "write_file" in await model.error("read_file", sandbox="task", path="note")
        await model("terminate", sandbox="task")
        assert "list_sandboxes" in await model.error("exec", sandbox="task", command="true")


async def test_long_output_is_cut_and_paged_and_pictures_are_pictures(sandbox):
    whole = "".join(f"{number} \N{SNOWMAN}\n" for number in range(6000))
    sandbox.files.write("long.txt", whole)
    sandbox.files.write("dot.png", PNG)
    async with conversation() as model:
        for tool, arguments in [
            ("run_code", {"code": "print(open('long.txt').read())"}),
            ("read_file", {"path": "long.txt"}),
            ("exec", {"command": "cat long.txt"}),
        ]:
            said = await model(tool, sandbox=sandbox.id, **arguments)
            assert (
                len(said.encode()) < PAGE + 300 and "\n1 " in said and "\n5999 " in said and "offset=" in said
            )
        process, offset = re.search(r'process="(\w+)" and offset=(\d+)', said).groups()
        text = said.removeprefix("exit code 0\n").partition("\n[...")[0]
        for _ in range(5):
            status, _, page = (
                await model("read_output", sandbox=sandbox.id, process=process, offset=int(offset))
            ).partition("\n")
            text, offset = text + page, status.rpartition("=")[2]
        assert text == whole
        (picture,) = (
            await model.client.call_tool("read_file", {"sandbox": sandbox.id, "path": "dot.png"})
        ).content
        assert (picture.type, picture.mime_type, base64.b64decode(picture.data)) == (
            "image",
            "image/png",
            PNG,
        )
        assert "timeout" in await model("exec", sandbox=sandbox.id, command="sleep 60", timeout=0.2)


async def test_a_model_asks_but_cannot_decide_or_widen(home):
    sandbox = Sandbox.create(egress=[])
    async with conversation() as model:
        asked = await model("ask", sandbox=sandbox.id, question="Drop the table?")
        assert (asked["status"], "http" in json.dumps(asked)) == ("pending", False)
        assert "Tell the user" in await model.error("create_sandbox", egress=["10.0.0.0/8"])
        with refused("forbidden"):
            await as_agent(None).json("POST", f"/approvals/{asked['id']}/approve", {})
        with refused("forbidden"):
            await as_agent(None).json("PUT", f"/sandboxes/{sandbox.id}/egress", {"egress": ["example.test"]})
        Approval.get(asked["id"]).approve("go on")
        answer = await model("check_approval", id=asked["id"], wait=20)
        assert (answer["status"], answer["comment"]) == ("approved", "go on")


async def test_every_tool_refuses_an_unknown_argument(home):
    before = Sandbox.list()
    async with in_process() as model:
        tools = (await model.client.list_tools()).tools
        assert {tool.input_schema["additionalProperties"] for tool in tools} == {False}
        for tool in tools:
            said = await model.error(tool.name, ctx=1, memory=512)
            assert "no argument 'ctx', 'memory'" in said
            assert all(name in said for name in tool.input_schema["properties"])
    assert Sandbox.list() == before


def check_origins(url, key):
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    keyed = {"authorization": f"Bearer {key}", "accept": "application/json, text/event-stream"}
    own, port = url.removesuffix("/mcp"), httpx.URL(url).port
    with httpx.Client(trust_env=False, timeout=60) as http:
        others = ["null", "", "http://app.test", "https://app.test.other.test", "http://127.0.0.1:1"]
        rebound = {"origin": f"http://other.test:{port}", "host": f"other.test:{port}"}
        for headers in [rebound, *({"origin": each} for each in others)]:
            for method, more in (("POST", keyed), ("POST", {}), ("GET", keyed), ("OPTIONS", {})):
                reply = http.request(method, url, json=body, headers=headers | more)
                assert (reply.status_code, reply.json()["error"]["code"]) == (403, "wrong_origin")
        for origin in (own, "https://app.test"):
            reply = http.post(url, json=body, headers=keyed | {"origin": origin})
            assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, origin)
            assert http.post(url, json=body, headers={"origin": origin}).status_code == 401
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        assert http.options(url, headers=asked | {"origin": "https://app.test"}).status_code == 200


@pytest.mark.parametrize("origin", ["*", "app.test", "https://app.test/page", "https://*.test"])
def test_what_is_not_an_origin_cannot_be_allowed(origin):
    with refused("invalid_argument"):
        serve_http("127.0.0.1:0", None, None, lambda url: pytest.fail(url), None, origins=[origin])


@pytest.mark.slow
async def test_over_http_each_caller_needs_a_key_and_an_allowed_origin_and_has_its_project(sandbox, home):
    key = home.json("key", "create", "--project", "elsewhere")["key"]
    with subprocess.Popen(
        [*TORPOR, "mcp", "--listen", "127.0.0.1:0", "--allow-origin", "HTTPS://App.test:443/"],
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            url = server.stdout.readline().strip()
            for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "Basic x"}):
                assert (
                    httpx.post(url, json={}, headers=headers, trust_env=False, timeout=60).status_code == 401
                )
            check_origins(url, key)
            http = httpx2.AsyncClient(
                headers={"authorization": f"Bearer {key}"}, trust_env=False, timeout=120
            )
            async with http, Client(streamable_http_client(url, http_client=http)) as client:
                model = Model(client)
                assert (await model("list_sandboxes"))["sandboxes"] == []
                assert "sandbox_not_found" in await model.error("exec", sandbox=sandbox.id, command="true")
                await model("create_sandbox", name="remote")
                assert await model("exec", sandbox="remote", command="echo hi") == "exit code 0\nhi\n"
                await model("terminate", sandbox="remote")
        finally:
            server.kill()
