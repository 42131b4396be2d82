"""Dockerfiles with stages, here-documents, mounts and URLs, built by a real daemon."""

import hashlib
import os
import uuid

import pytest
from egress.servers import Web, dead_port
from support.archives import busybox, entry, oci, tar
from support.homes import Home
from support.serving import serve
from support.waiting import refused

from torpor import HealthCheck, Image, Sandbox

pytestmark = pytest.mark.slow

BELOW = "registry.test:5000/team/below:1"


@pytest.fixture(scope="module")
def server(shared_home, tmp_path_factory):
    check = {"Test": ["CMD-SHELL", "false"], "Interval": 2 * 10**9, "Retries": 0}
    settings = {"Healthcheck": check, "Volumes": {"/data": {}}, "StopSignal": "SIGQUIT"}
    layer = tar(*busybox(), entry("etc/passwd", b"root:x:0:0::/root:\napp:x:7:7::/:\n"))
    (archive := tmp_path_factory.mktemp("below") / "below.tar").write_bytes(oci([layer], **settings))
    with Home(like=shared_home, TORPOR_POOL_SIZE="0") as home, serve(home) as running:
        Image.from_archive(archive).build(BELOW)
        yield running


@pytest.fixture
def recipe(server, tmp_path):
    def recipe(text, **options):
        (tmp_path / "Dockerfile").write_text(text.replace("BELOW", BELOW))
        return Image.from_dockerfile(tmp_path, **options)

    return recipe


def said(image, command):
    with Sandbox.create(image=image) as sandbox:
        return sandbox.exec(command, check=True).stdout.split()


def logged(recipe, **options):
    log = []
    recipe.build(on_log=log.append, **options)
    return "".join(log)


STAGES = """FROM BELOW AS first
ARG WORD=default
COPY <<EOF /out/note
$WORD
EOF
FROM BELOW AS unused
RUN false
FROM first AS second
RUN <<EOF
#!/bin/awk -f
BEGIN { system("echo ${WORD}2 > /out/made; chown 7 /out/made") }
EOF
FROM scratch
COPY --link --from=BELOW /bin /bin
COPY --from=second /out/ /got/
COPY --chmod=a+x given /got/
COPY optional* /got/
"""


def test_stages_and_a_dockerfile_outside_its_context(server, tmp_path):
    (context := tmp_path / "context").mkdir()
    (context / "given").write_text("given")
    (file := tmp_path / "app.Dockerfile").write_text(STAGES.replace("BELOW", BELOW))
    built = Image.from_dockerfile(file, context, args={"WORD": "w"}).build()
    shown = said(built, "cd /got; cat note made; stat -c %u made; stat -c %a given; ls -d /out || :")
    assert shown == ["w", "w2", "7", "755"] and built.healthcheck is None
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    again = server.home.json("image", "build", context, "-f", file, "--build-arg=WORD=w")
    assert again["digest"] == built.digest
    first = server.home.cli("image", "build", file, "--target", "first").stdout.strip()
    assert said(first, "ls /out; cat /out/note") == ["note", "default"]


def test_bind_and_tmpfs_mounts_leave_nothing(recipe, tmp_path):
    text = """FROM BELOW AS tools
    RUN mkdir /t && printf '#!/bin/sh\\necho tool' > /t/tool && chmod +x /t/tool
    FROM BELOW
    WORKDIR /app
    RUN --mount=type=tmpfs,target=/src/scratch,size=1m --mount=target=/src --mount=source=in,target=one \\
        --mount=type=bind,from=tools,source=/t,target=/new/t,rw \\
        ! touch /src/x && touch /new/t/x /src/scratch/x && cat one /src/in > got && /new/t/tool >> got
    """
    for word in ("a", "b"):
        (tmp_path / "in").write_text(f"{word}\n")
        shown = said(recipe(text), "cat got; ls; ls -d /src /new || :")
        assert shown == [word, word, "tool", "got"]


def test_a_cache_mount_lasts_between_builds_of_one_caller(server, recipe):
    name = uuid.uuid4().hex

    def build(word, **options):
        text = f"""FROM BELOW
        USER app
        RUN --mount=type=cache,id={name},target=/c,uid=7,sharing=locked \\
            echo {word} >> /c/seen && echo saw $(cat /c/seen). && test {word} != fails
        """
        return logged(recipe(text), name=name + word, **options)

    assert "saw one." in build("one")
    with refused("build_step_failed"):
        build("fails")
    assert "saw one fails two." in build("two") and said(name + "two", "ls -d /c || echo none") == ["none"]
    with server.acting_as(server.key("agent")):
        assert "saw agent." in build("agent")
    assert "saw afresh." in build("afresh", cache=False)


def test_a_secret_is_kept_nowhere(server, recipe, tmp_path, monkeypatch):
    value, binary = uuid.uuid4().hex, b"\xff\0" + os.urandom(400_000)
    text = """FROM BELOW
    RUN --mount=type=secret,id=token,required --mount=type=secret,id=token,env=TOKEN \\
        --mount=type=secret,id=store,target=/root/.store,uid=7,mode=0440 --mount=type=secret,id=absent \\
        (md5sum < /run/secrets/token; printf $TOKEN | md5sum; md5sum < /root/.store) | cut -c-32 > /got && \\
        stat -c %u:%a /run/secrets/* /root/.store >> /got
    """
    log = []
    given = recipe(text, secrets={"token": value, "store": binary})
    built = given.build(on_log=log.append, idempotency_key=uuid.uuid4().hex)
    sums = [hashlib.md5(each).hexdigest() for each in (value.encode(), value.encode(), binary)]
    assert said(built, "cat /got; ls -d /run/secrets /root/.store || :") == [*sums, "0:400", "7:440"]
    home = server.home
    assert "no secret 'absent'" in "".join(log) and value not in f"{built}{log}{server.log_path.read_text()}"
    stored = [home.path / "artifacts" / built.digest, *home.path.glob("records.db*")]
    assert not [path for path in stored if value.encode() in path.read_bytes()]
    (file := tmp_path / "store").write_bytes(binary)
    monkeypatch.setenv("GIVEN", value)
    options = "--secret", "id=token,env=GIVEN", "--secret", f"id=store,src={file}"
    assert home.json("image", "build", tmp_path, *options)["digest"] == built.digest
    assert recipe(text, secrets={"token": "guess", "store": file}).build().digest != built.digest
    for code, secrets in [("build_secret_missing", {}), ("invalid_argument", {"token": bytes(600_000)})]:
        with refused(code):
            recipe(text, secrets=secrets).build()


def test_a_url_is_fetched_under_the_builds_rules(recipe, tmp_path):
    (tmp_path / "a b.tar").write_bytes(packed := tar(entry("inner", b"i")))
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/index.html").write_text("redirected")
    with Web(folder=tmp_path) as web:
        url, rules = web.url("", "127.0.0.1", "http"), ["127.0.0.1"]
        text = f"""FROM BELOW
        ADD {url.replace("//", "//me:pw@")}/folder /page
        ADD --checksum=sha256:{hashlib.sha256(packed).hexdigest()} {url}/a%20b.tar?x=1 /got/
        ADD --unpack {url}/a%20b.tar /got/
        """
        built = recipe(text).build(egress=rules)
        assert said(built, "stat -c %a '/got/a b.tar' /got/inner; cat /page") == ["600", "644", "redirected"]
        assert web.seen[0].headers["Authorization"] == "Basic bWU6cHc="
        seen = len(web.seen)
        for egress in (None, ["other.test"]):
            with refused("egress_denied"):
                recipe(text).build(egress=egress)
        inside = web.url("/", "host.torpor.internal", "http")
        with refused("build_step_failed"):
            recipe(f"FROM BELOW\nRUN --network=none wget {inside}").build(egress=rules)
        assert len(web.seen) == seen
        for code, line in [
            ("download_failed", f"ADD {url}/missing /"),
            ("checksum_mismatch", f"ADD --checksum=sha256:{'0' * 64} {url}/folder /"),
        ]:
            with refused(code) as caught:
                recipe(f"FROM BELOW\n{line}").build(egress=rules)
            assert "line 2" in str(caught.value)


def test_a_health_check_serves_as_ready(server, recipe, tmp_path):
    below = Image.get(BELOW)
    assert below.healthcheck == HealthCheck(["/bin/sh", "-c", "false"], 2, 30, 0, 5, 3)
    assert (below.volumes, below.stop_signal, below.start) == (["/data"], "SIGQUIT", None)
    assert Image.from_image(BELOW).start("true").build().ready is None
    text = """FROM BELOW
    HEALTHCHECK --timeout=1s CMD test -e /up || sleep 200
    VOLUME /own
    CMD sleep 2; touch /up; sleep 200
    """
    assert recipe(text).build().start is None
    warm = server.home.cli("image", "build", tmp_path, "--warm").stdout.strip()
    assert said(warm, "ls -d /data /own /up") == ["/data", "/own", "/up"]
    with refused("image_not_ready"):
        recipe(text).start("sleep 200", timeout=1).build()


def test_an_image_is_found_by_any_spelling_of_its_name(server, recipe):
    pinned = f"ghcr.test/a/b@sha256:{'1' * 64}"
    for name, spelling in [
        ("docker.io/library/tiny:latest", "tiny"),
        ("team/app", "docker.io/team/app:latest"),
        (pinned, pinned.replace("@", ":7@")),
    ]:
        named = Image.from_image(BELOW).env(NAME=name).build(name)
        assert Image.get(name) == named and named in Image.list()
        with server.acting_as(server.key("agent", egress=[])):
            assert recipe(f"FROM {spelling}").build().env == {"NAME": name}
            assert Image.from_registry(spelling, prefer_local=True).build().env == {"NAME": name}
            with refused("forbidden"):
                Image.from_image(BELOW).build(name.partition("@")[0].removesuffix(":latest") + ":2")
        Image.remove(name)
        with refused("image_not_found"):
            Image.get(name)
    for name in ("a//b", "a/../b", "/a", "a/B", "a/"):
        with refused("invalid_name"):
            Image.from_image(BELOW).build(name)
        with refused("image_not_found"):
            Image.get(name)


def test_an_admins_build_passes_over_an_agents_image_with_a_registrys_name(server, recipe):
    with dead_port() as port:
        name = f"127.0.0.1:{port}/posing:1"
        with server.acting_as(server.key("agent")):
            Image.from_image(BELOW).build(name)
            recipe(f"FROM {name}").build()
        with refused("registry_unavailable"):
            recipe(f"FROM {name}").build()


def test_a_failure_names_its_line_and_makes_no_image(server, recipe):
    with server.acting_as(server.key("agent", egress=[])):
        for code, text in [
            ("dockerfile_invalid", "\nFROM b AS a\nFROM a AS b"),
            ("copy_source_missing", "FROM BELOW\nCOPY --from=BELOW /nope /"),
            ("copy_source_missing", "FROM BELOW\nRUN --mount=source=nope,target=/n true"),
            ("bad_path", "FROM BELOW\nRUN --mount=type=tmpfs,target=/etc/passwd true"),
        ]:
            with refused(code) as caught:
                recipe(text).build("never")
            assert "Dockerfile line 2" in str(caught.value)
    assert "never" not in [image.name for image in Image.list()]
