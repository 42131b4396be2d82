"""Compose projects that run."""

import json
import textwrap

import httpx
import pytest
from support.ports import free_port
from support.serving import serve
from support.waiting import refused, until

from torpor import Group, Sandbox, TorporError

SHOP = """
services:
  store:
    image: base
    user: nobody
    working_dir: /tmp
    command: python3 -u -m http.server 8000 --directory /data
    volumes: [data:/data]
    healthcheck: {test: [CMD, curl, -fsS, "localhost:8000"]}
    ports: ["${PORT}:8000"]
    mem_limit: 512m
  seed:
    image: base
    command: sh -c 'curl -fsS store:8000 > /out/listing'
    volumes: [./out:/out]
    depends_on: {store: {condition: service_healthy}}
  app:
    build: {context: ., target: first}
    environment: [GREETING]
    volumes: [./out:/out:ro]
    depends_on: {seed: {condition: service_completed_successfully}}
volumes: {data: }
"""
DOCKERFILE = """
FROM base AS first
ENTRYPOINT ["sh", "-c"]
CMD ["echo $GREETING; grep -c '<h1>' /out/listing; exec sleep 3600"]
FROM first
CMD ["false"]
"""


def project(folder, text):
    (folder / "compose.yaml").write_text(textwrap.dedent(text).lstrip("\n"))
    return folder


def test_up_fork_down_and_up_again(home, tmp_path):
    port, file = free_port(), ("-f", str(project(tmp_path, SHOP)), "-p", "compose-shop")
    (tmp_path / "Dockerfile").write_text(DOCKERFILE)
    (tmp_path / ".env").write_text(f"PORT={port}\nGREETING='good day'\n")

    def published(name):
        return httpx.get(f"http://127.0.0.1:{port}/{name}", trust_env=False)

    assert f"tcp://127.0.0.1:{port} -> 8000" in home.cli("compose", "up", "-d", *file).stdout
    group = Group.get("compose-shop")
    store = group["store"]
    until(lambda: home.cli("compose", "logs", *file, "app").stdout == "app | good day\napp | 1\n")
    states = {
        each["service"]: each["state"]
        for each in json.loads(home.cli("compose", "ps", *file, "--json").stdout)
    }
    assert states == {"store": "running", "seed": "exited (0)", "app": "running"}
    assert (store.exec("echo $(id -un) $PWD").stdout, store.info().memory_mb) == ("nobody /tmp\n", 512)
    store.exec("echo kept > /data/note; chown 77:88 /data/note", user="root", check=True)

    (fork,) = group.fork()
    fork["store"].exec("echo forked >> /data/note", user="root", check=True)
    assert fork["app"].exec("curl -s store:8000/note").stdout == "kept\nforked\n"
    assert published("note").text == "kept\n"
    fork.terminate()

    for alias in ("store", "seed"):
        group[alias].stop()
    (tmp_path / "out/listing").unlink()
    home.cli("compose", "up", *file)
    assert published("note").text == "kept\n" and not group["seed"].processes()

    project(tmp_path, SHOP.replace("/data", "/moved"))
    assert "compose down" in home.cli("compose", "up", *file, check=False).stderr
    group.pause()
    home.cli("compose", "down", *file)
    assert group.info().state == "terminated"
    # An `up` that is killed leaves members with none of their data, which must not replace what is kept.
    labels = {"compose.volumes": "data", "compose.stop": '["TERM", 1]'}
    Sandbox.create(group=Group.create("compose-shop", labels=group.labels), alias="store", labels=labels)
    assert "has not finished starting" in home.cli("compose", "up", *file, check=False).stderr
    home.cli("compose", "down", *file)
    home.cli("compose", "up", *file)
    assert Group.get("compose-shop")["store"].exec("stat -c %u:%g /moved/note").stdout == "77:88\n"
    assert published("note").text == "kept\n"
    home.cli("compose", "down", "-v", *file)
    home.cli("compose", "up", *file)
    assert published("note").status_code == 404
    home.cli("compose", "down", "-v", *file)


@pytest.mark.parametrize(
    ("first", "condition", "code", "said"),
    [
        ("healthcheck: {test: 'echo cold; false', interval: 0.2s}", "healthy", "service_unhealthy", "1 cold"),
        ("command: sh -c 'echo oh; exit 3'", "completed_successfully", "service_failed", "with 3: oh"),
        ("command: missing", "started", "command_not_found", "missing"),
    ],
)
def test_a_service_that_fails_leaves_nothing(home, tmp_path, first, condition, code, said):
    second = f"  b: {{image: base, depends_on: {{a: {{condition: service_{condition}}}}}}}"
    project(tmp_path, f"services:\n  a:\n    image: base\n    {first}\n{second}")
    with refused(code) as caught:
        Group.from_compose(tmp_path, labels=(mark := {"compose-test": code}))
    assert "compose.yaml, line 2: services.a: " in str(caught.value) and said in str(caught.value)
    assert not Group.list(mark) and not Sandbox.list(labels=mark)


def test_a_name_or_a_port_that_is_taken_harms_nobody_and_a_key_makes_one_group(home, tmp_path):
    project(
        tmp_path,
        f"services:\n  a:\n    image: base\n    command: sleep 3600\n    ports: ['{free_port()}:80']",
    )
    with Group.from_compose(tmp_path, "compose-taken", idempotency_key="compose-once") as group:
        assert Group.from_compose(tmp_path, "compose-taken", idempotency_key="compose-once") == group
        with refused("name_taken"):
            Group.from_compose(tmp_path, "compose-taken")
        with refused("host_port_taken") as caught:
            Group.from_compose(tmp_path)
        assert "line 5" in str(caught.value)
        assert [each.last_info.state for each in group["a"].processes()] == ["running"]


def test_a_server_gets_a_copy_of_a_folder_and_chooses_the_port(new_home, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/page").write_text("hello")
    text = "services:\n  a:\n    image: base\n    ports: ['1:80']\n    volumes: ['./site:/site:ro']\n"
    with serve(new_home()) as server, server.acting_as(server.key("agent")):
        member = Group.from_compose(project(tmp_path, text))["a"]
        (listener,) = member.listeners()
        assert member.files.read_text("/site/page") == "hello" and not listener.url.endswith(":1")
        with refused("forbidden"):
            member.listener(81, tcp=True, host_port=free_port())
        with refused("compose_unsupported") as caught:
            Group.from_compose(project(tmp_path, text.replace(":ro", "")))
        assert "line 5" in str(caught.value) and len(Group.list()) == 1


def test_a_service_restarts_as_it_is_told_and_comes_back_after_a_stop(sandbox):
    third_time = "echo >> runs; test $(wc -l < runs) = 3"
    retried = sandbox.spawn(third_time, service=True, restart="on-failure")
    once = sandbox.spawn("exit 4", service=True, restart="never")
    sandbox.spawn("sleep 3600", "lasting", service=True, restart="never")
    assert (retried.wait(60).exit_code, retried.info().restarts, once.wait(60).exit_code) == (0, 2, 4)
    sandbox.pause("disk")
    sandbox.stop()
    sandbox.start()
    assert [each.name for each in sandbox.processes()] == ["lasting"]


def test_builds_can_have_other_rules_than_members(home, tmp_path):
    rules = [f"127.0.0.1:{(port := free_port())}"]
    (tmp_path / "Dockerfile").write_text(f"FROM base\nADD http://host.torpor.internal:{port}/file /")
    files = [{"services": {"a": {"build": "."}}}]
    with refused("egress_denied"):
        Group.from_compose(tmp_path, files=files, egress=rules, build_egress=[])
    with pytest.raises(TorporError, match="connection refused"):  # it was allowed, and nothing listens there
        Group.from_compose(tmp_path, files=files, egress=[], build_egress=rules)
