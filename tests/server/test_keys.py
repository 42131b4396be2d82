import json
import sqlite3

import httpx
import pytest
from support.in_process import fake_host
from support.waiting import refused, until

from torpor import Sandbox
from torpor.core.principal import LOCAL, Role
from torpor.features.auth.keys import Keys


def code_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


def test_a_key_is_an_admins_by_default_and_is_stored_nowhere(server):
    made = server.home.json("key", "create", "laptop")
    assert (made["role"], made["project"]) == ("admin", "default")
    with server.acting_as(made["key"]), Sandbox.create() as sandbox:
        assert sandbox.exec("echo hi").stdout == "hi\n"
        assert next(iter(sandbox.events())).actor == "laptop"
        assert server.home.json("daemon", "status")["url"] == server.url
        assert server.home.json("doctor")["ok"]
        listed = server.home.cli("key", "list", "--json").stdout
    assert next(key for key in json.loads(listed) if key["id"] == made["id"])["last_used_at"]
    digits = made["key"].removeprefix("torpor_")
    assert digits not in listed
    for path in (server.log_path, *server.home.path.glob("records.db*")):
        assert digits.encode() not in path.read_bytes()


def test_a_repeated_create_gives_the_same_key_and_its_seed_is_not_stored(server):
    first, second = (server.home.json("key", "create", "--idempotency-key", "the seed") for _ in range(2))
    assert first == second
    with sqlite3.connect(server.home.path / "records.db") as records:
        assert "the seed" not in "".join(records.iterdump())


@pytest.mark.parametrize("by", ["id", "name", "key"])
def test_a_revoked_key_is_refused(server, by):
    made = server.home.json("key", "create", "--name", f"by-{by}")
    for _ in range(2):
        assert server.home.json("key", "revoke", made[by])["status"] == "revoked"
    with server.acting_as(made["key"]), refused("key_revoked"):
        Sandbox.list()


def test_a_key_can_revoke_itself(server):
    key = server.key()
    assert server.http(key).delete(f"/v1/keys/{key}").json()["status"] == "revoked"


@pytest.mark.parametrize("end", ["revoked", "expired"])
def test_a_stream_ends_with_its_key(server, end):
    key = server.key(expires_in=4 if end == "expired" else None)
    with server.http(key) as client:
        with client.stream("GET", "/v1/events/follow") as reply, pytest.raises(httpx.TransportError):
            assert reply.status_code == 200
            if end == "revoked":
                server.local.delete(f"/v1/keys/{key}")
            reply.read()
        until(lambda: client.get("/v1/whoami").status_code == 401)
        assert code_of(client.get("/v1/whoami")) == (401, f"key_{end}")


def test_a_key_is_taken_in_each_form_and_binds_the_local_socket_too(server):
    key = server.key("reviewer")
    for headers in ({"x-api-key": key.replace("torpor_", "e2b_")}, {"authorization": f"bearer  {key}"}):
        for client in (server.http(), server.local):
            assert client.get("/v1/whoami", headers=headers).json()["role"] == "reviewer"
    with server.acting_as(f"\ufeff{key}\r\n"):
        assert Sandbox.list() == []
    for wrong in (key[:-1], key + "0", "", "é".encode()):
        assert server.http().get("/v1/whoami", headers={"x-api-key": wrong}).status_code == 401


def test_only_the_local_socket_reaches_another_projects_keys(server):
    with server.http(server.key(project="a")) as client:
        assert client.post("/v1/keys", json={"project": "b"}).status_code == 403
        assert client.get("/v1/keys", params={"project": "default"}).status_code == 403
        assert client.delete("/v1/daemon/pool").status_code == 403
        assert client.post("/v1/keys").json()["project"] == "a"
    assert {"a", "default"} <= {key["project"] for key in server.home.json("key", "list")}


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("create --role king", "invalid_argument"),
        ("create --expires-in soon", "invalid_duration"),
        ("create --expires-in 0", "invalid_duration"),
        ("create --project a/b", "invalid_name"),
        ("create Local", "invalid_name"),
        ("create --egress example.com", "invalid_argument"),
        ("create --role agent --egress example.com/path", "invalid_rule"),
        ("revoke nothing", "key_not_found"),
    ],
)
def test_bad_input_changes_nothing(server, arguments, code):
    before = server.local.get("/v1/keys").json()
    (line,) = server.home.cli("key", *arguments.split(), check=False).stderr.splitlines()
    assert line.endswith(f"[{code}]")
    assert server.local.get("/v1/keys").json() == before


def test_a_shared_name_revokes_nothing(server):
    server.key(name="twin"), server.key(name="twin")
    assert code_of(server.local.delete("/v1/keys/twin")) == (409, "ambiguous_name")


async def test_a_session_acts_as_its_key_and_ends_with_it(fake_home):
    async with fake_host(fake_home) as host:
        keys, key = host.use(Keys), "torpor_" + "1" * 40
        record = await keys.create(keys.plan("p", Role.REVIEWER, name="ada"), key)
        session = await keys.open_session(await keys.identify(key), 60)
        who = await keys.identify(session)
        assert (who.project_id, who.role, who.name) == ("p", "reviewer", "ada")
        renewed = await keys.open_session(who, 60)
        assert (await keys.identify(await keys.open_session(LOCAL, 60))).role == "admin"
        assert [each.id for each in await keys.listed(None)] == [record.id]
        await keys.revoke("p", "ada")
        for each in (session, renewed):
            with refused("key_revoked"):
                await keys.identify(each)
