"""Reading Compose files, which needs no daemon."""

import textwrap

import pytest

from torpor import TorporError
from torpor.compose.project import load, name_of

WHOLE = """
name: shop
x-shared: &shared
  restart: unless-stopped
  environment: {SHARED: 'yes'}
services:
  web:
    <<: *shared
    build: {context: app, dockerfile: Web.dockerfile, target: last, args: [TAG, B=2]}
    command: serve --greeting "good day" $$HOME
    env_file: [web.env, {path: missing.env, required: false}]
    environment: {DEBUG: no, MODE: 010, URL: "db:${PORT:-5432}", TAG: , UNSET: }
    ports: [22:22, "0.0.0.0:8080-8081:80-81", {target: 3000, app_protocol: http}]
    volumes: [./site:/srv/site:ro, /var/cache]
    depends_on: {db: {condition: Service_Healthy}, gone: {required: false}}
    deploy: {resources: {limits: {cpus: '0.5', memory: 256M}}}
    privileged: False
  db:
    image: postgres:${TAG}
    container_name: Database
    entrypoint: []
    healthcheck: {test: pg_isready, interval: 1m30s, retries: 5}
    volumes: [data:/var/lib/data/, old:/old:ro]
    secrets: [password]
  debug: {image: base, profiles: [tools]}
volumes: {data: , old: {external: true, name: archive}}
secrets: {password: {environment: TAG}}
"""


def write(folder, text, **others):
    for name, content in {"compose.yaml": textwrap.dedent(text).lstrip("\n"), **others}.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.mark.parametrize("saved", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_file_with_every_form(tmp_path, saved):
    env_file = "# a note\nA='$TAG'\nexport B=\"${TAG}\\n\"\nC=$A # more\nMODE=lost\n"
    write(
        tmp_path, "", **{"compose.yaml": saved(WHOLE), ".env": saved("TAG=15\n"), "web.env": saved(env_file)}
    )
    project = load(tmp_path)
    db, web = project.services
    assert (project.name, db.image, db.aliases, db.entrypoint) == ("shop", "postgres:15", ["database"], [])
    assert db.health == {"command": ["/bin/sh", "-c", "pg_isready"], "interval": 90, "retries": 5}
    assert (db.storage.kept, db.storage.volumes) == ({"/var/lib/data": "data"}, {"/old": "archive:ro"})
    assert (db.storage.files, db.restart, web.restart) == (
        {"/run/secrets/password": b"15"},
        "never",
        "always",
    )
    assert web.command == ["serve", "--greeting", "good day", "$HOME"]
    from_file = {"A": "$TAG", "B": "15\n", "C": "$TAG"}
    assert web.env == from_file | {"DEBUG": "no", "MODE": "010", "URL": "db:5432", "TAG": "15"}
    assert (web.build.dockerfile, web.build.args) == (
        tmp_path / "app/Web.dockerfile",
        {"TAG": "15", "B": "2"},
    )
    ports = [(each.port, each.host_port, each.public, each.tcp) for each in web.ports]
    assert ports == [
        (22, 22, False, True),
        (80, 8080, True, True),
        (81, 8081, True, True),
        (3000, None, False, False),
    ]
    mount = web.storage.mounts["/srv/site"]
    assert (mount.source, mount.writable, web.storage.scratch) == (tmp_path / "site", False, ["/var/cache"])
    assert (web.depends_on, web.limits) == ({"db": "service_healthy"}, {"cpus": 0.5, "memory_mb": 256})
    assert len(load(tmp_path, profiles=["tools"]).services) == 3
    assert load(tmp_path, {"TAG": "16"}).services[0].image == "postgres:16"


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("$A ${A}} $ 5$ $$A $$$A $NONE.", "a a} $ 5$ $A $a ."),
        ("${EMPTY:-x}${EMPTY-y}${NONE-z}${A:-w}", "xza"),
        ("${A:+x}${EMPTY:+y}${EMPTY+z}${NONE+w}", "xz"),
        ("${NONE:-${EMPTY:-${A}!}}", "a!"),
        ("${A:-${NONE:?unused}} ${A:?no} ${EMPTY?no}.", "a a ."),
        ("$DOLLAR", "${A}"),
    ],
)
def test_variables(tmp_path, text, expanded):
    write(tmp_path, f"services: {{a: {{image: base, environment: {{V: '{text}'}}}}}}")
    assert load(tmp_path, {"A": "a", "EMPTY": "", "DOLLAR": "${A}"}).services[0].env == {"V": expanded}


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("privileged: true", "unsupported", "`privileged`"),
        ("cap_add: [NET_ADMIN]", "unsupported", "`cap_add`"),
        ("comand: x", "unsupported", "did you mean `command`"),
        ("network_mode: host", "unsupported", "network_mode: host"),
        ("network_mode: none", "unsupported", "keeps b from a"),
        ("networks: [back]", "unsupported", "keeps b from a"),
        ("networks: [other]", "invalid", "not among the file's `networks`"),
        ("deploy: {replicas: 2}", "unsupported", "one sandbox"),
        ("volumes: ['/var/run/docker.sock:/d']", "unsupported", "relative"),
        ("volumes: ['data:/d']", "unsupported", "b has the volume data too"),
        ("volumes: ['none:/d']", "invalid", "not among the file's `volumes`"),
        ("volumes: ['.:/app', /app/node_modules]", "unsupported", "inside the mount at /app"),
        ("volumes: ['own:/app', '.:/app/src']", "unsupported", "inside the mount at /app"),
        ("stop_signal: SIGTREM", "invalid", "not a signal"),
        ("volumes: ['.:app']", "invalid", "absolute"),
        ("ports: ['53:53/udp']", "unsupported", "udp"),
        ("ports: ['70000:80']", "invalid", "65535"),
        ("ports: [1-9999]", "unsupported", "at most 64"),
        ("ports: [web]", "invalid", "not a port"),
        ("ports: [{published: 80}]", "invalid", "not a port"),
        ("depends_on: [c]", "invalid", "no service 'c'"),
        ("depends_on: {b: {condition: up}}", "invalid", "service_healthy"),
        ("depends_on: [a]", "cycle", "a -> a"),
        ("hostname: B", "invalid", "b also has the name"),
        ("image: again", "invalid", "twice"),
        ("command: echo 'open", "invalid", "quotation"),
        ("command: ${NONE:?set it}", "invalid", "NONE needs a value: set it"),
        ("command: ${A", "invalid", "$$"),
        ("command: ${A:-x", "invalid", "not closed"),
        ("command: !reset", "unsupported", "!reset"),
        ("command: a: b", "invalid", "not YAML"),
        ("command: \0", "invalid", "not YAML"),
        ("cpus: many", "invalid", "number"),
        ("cpus: nan", "invalid", "number"),
        ("environment: [[a]]", "invalid", "single value"),
        ("healthcheck: {test: [CMD]}", "invalid", "missing"),
        ("command: &self [*self]", "too_large", "too large"),
    ],
)
def test_a_refusal_names_its_line(tmp_path, line, code, said):
    head = (
        "volumes: {data: , own: }\nnetworks: {back: }\nservices:\n  b: {image: base, volumes: ['data:/d']}\n"
    )
    with pytest.raises(TorporError) as caught:
        load(write(tmp_path, f"{head}  a:\n    {'image: base'}\n    {line}\n"))
    error, number = caught.value, 5 if "hostname" in line else 7
    assert error.code == f"compose_{code}" and said in str(error)
    assert str(error).startswith(f"compose.yaml, line {number}:")


def laughs():
    rows = (f"x-{n + 1}: &n{n + 1} [{', '.join([f'*n{n}'] * 9)}]\n" for n in range(12))
    return "x-0: &n0 ha\n" + "".join(rows)


ONE = "services: {a: {image: base, env_file: a.env}}"


@pytest.mark.parametrize(
    ("text", "others", "code", "said"),
    [
        ("", {}, "compose_invalid", "no service"),
        ("[1]", {}, "compose_invalid", "mapping"),
        ("services: {a: }", {}, "compose_invalid", "`image` or a `build`"),
        (
            "services: {a: {image: i, links: [b]}, b: {image: i, depends_on: [a]}}",
            {},
            "compose_cycle",
            "b -> a",
        ),
        (
            "services:\n" + "".join(f"  s{n}: {{image: i}}\n" for n in range(33)),
            {},
            "compose_too_large",
            "32",
        ),
        ("#" * (257 << 10), {}, "compose_too_large", "256 KiB"),
        ("[" * 5000, {}, "compose_too_large", "deeply"),
        (laughs(), {}, "compose_too_large", "aliases"),
        (ONE, {}, "path_not_found", "line 1: services.a.env_file"),
        (ONE, {"a.env": "A=1\n\nB='open\n"}, "compose_invalid", "a.env, line 3"),
        (ONE, {"a.env": b"A=1\nB=\xe9\n"}, "compose_invalid", "a.env, line 2"),
        (ONE, {"a.env": "A=ha\n" + "A=$A$A$A$A\n" * 40}, "compose_too_large", "a.env, line 10"),
        (ONE, {"compose.override.yml": ""}, "compose_unsupported", "compose.override.yml"),
    ],
    ids=range(13),
)
def test_a_broken_project(tmp_path, text, others, code, said):
    with pytest.raises(TorporError) as caught:
        load(write(tmp_path, text, **others))
    assert caught.value.code == code and said in str(caught.value)


def test_the_name_needs_no_valid_service(tmp_path):
    (folder := tmp_path / "My Shop!").mkdir()
    assert name_of(write(folder, "services: {a: {image: '${NONE:?}', privileged: true}}")) == "myshop"
    assert name_of(write(folder, "name: shop-$N", **{".env": "N=2"})) == "shop-2"


def test_later_files_are_merged_into_earlier_ones(tmp_path):
    first = {
        "build": "app",
        "command": ["first", "words"],
        "environment": ["KEPT=$$1", "CHANGED=1"],
        "depends_on": ["b"],
        "volumes": ["./one:/data:ro", "/scratch"],
        "ports": ["80"],
        "tmpfs": "/first",
        "cpus": 2,
    }
    later = """
    services:
      a:
        build: {target: last}
        command: [second]
        environment: {CHANGED: "${TAG}"}
        depends_on: {c: {condition: service_completed_successfully}}
        volumes: [{type: bind, source: ./two, target: /data}]
        ports: ["80", "81"]
        tmpfs: [/second]
        cpus:
      c: {image: base}
    """
    write(tmp_path, later)
    files = [{"services": {"a": first, "b": {"image": "base"}}}, "compose.yaml", {}]
    a = load(tmp_path, {"TAG": "2"}, files=files).services[-1]
    assert (a.build.context, a.build.target, a.command) == (tmp_path / "app", "last", ["second"])
    assert (a.env, a.limits, list(a.depends_on)) == ({"KEPT": "$1", "CHANGED": "2"}, {"cpus": 2}, ["b", "c"])
    assert [(each.source.name, each.writable) for each in a.storage.mounts.values()] == [("two", True)]
    assert (a.storage.scratch, [each.port for each in a.ports]) == (
        ["/first", "/second", "/scratch"],
        [80, 81],
    )


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ("compose.yaml", "takes a list"),
        ([], "takes a list"),
        ([{}] * 33, "1 to 32"),
        ([7], r"files\[0\] is neither"),
        ([{"services": object()}], r"files\[0\]: this takes only"),
        (["absent.yaml"], "cannot read"),
        (["compose.yaml", {"services": {"a": {"privileged": True}}}], r"files\[1\], line 3: services.a.priv"),
    ],
)
def test_bad_files_to_merge(tmp_path, files, said):
    with pytest.raises(TorporError, match=said):
        load(write(tmp_path, ONE), files=files)
