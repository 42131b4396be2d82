"""Projects share no image, step, upload or warm memory, and an agent key changes nothing of an admin's."""

import asyncio
import io
import json
import os
import sqlite3
import uuid

import pytest
from egress.servers import Web
from support.archives import entry
from support.homes import Home
from support.images import busybox_recipe, cache_without_steps
from support.serving import serve
from support.waiting import refused

from torpor import Image, Sandbox
from torpor.checkpoints.archive import export
from torpor.images.cache import Blob, BuildCache, StepCache

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(shared_home):
    with Home(like=shared_home, TORPOR_POOL_SIZE="1") as home, serve(home) as running:
        yield running


@pytest.fixture
def tiny(tmp_path):
    return busybox_recipe(tmp_path)


def read(image, path="/got"):
    with Sandbox.create(image=image) as sandbox:
        return sandbox.files.read_text(path).strip()


def test_a_step_is_reused_only_in_its_project_and_under_its_rules(server, tiny):
    with Web() as web:
        url, rules = web.url(f"/?{uuid.uuid4()}", "host.torpor.internal", "http"), ["a.test", "127.0.0.1"]
        recipe = tiny.run(f"wget -qO /got '{url}' || echo refused > /got")
        with server.acting_as(admin := server.key(project="alpha")):
            assert read(first := recipe.build(egress=rules)) == "hello"
        with server.acting_as(server.key("agent", project="alpha", egress=[])):
            assert read(recipe.build()) == "refused"
        with server.acting_as(server.key(project="beta")):
            recipe.build(egress=rules)
        assert len(web.seen) == 2
        with server.acting_as(admin):
            assert recipe.build(egress=rules[::-1]).digest == first.digest and len(web.seen) == 2


def test_an_upload_belongs_to_its_project(server):
    with server.http(server.key(project="alpha")) as ours, server.http(server.key(project="beta")) as theirs:
        digest = ours.post("/v1/image-uploads", content=os.urandom(100)).json()["digest"]
        assert not theirs.get(f"/v1/image-uploads/{digest}").json()["present"]
        built = theirs.post("/v1/images", json={"recipe": {"source": {"kind": "archive", "upload": digest}}})
        assert json.loads(built.text.splitlines()[-1])["error"]["code"] == "upload_not_found"
        assert ours.get(f"/v1/image-uploads/{digest}").json()["present"]


def test_each_project_warms_an_image_for_itself(server, tiny):
    recipe, drawn = tiny.start("head -c12 /dev/urandom | base64 > /got", ready="test -s /got"), []
    for project in ("alpha", "beta", "alpha"):
        with server.acting_as(server.key(project=project)):
            drawn.append(read(recipe.build("warm")))
    assert drawn[0] == drawn[2] != drawn[1]


def exported(sandbox, tmp_path):
    """An export's header, and the path of each of its trees."""
    sandbox.export(file := io.BytesIO())

    async def unpack():
        async def stream():
            yield file.getvalue()

        about = await (reader := export.Reader(stream())).read_header()
        await reader.unpack(trees := {label: tmp_path / label for label in reader.trees})
        return about, trees

    return asyncio.run(unpack())


def rewritten(about, trees):
    sources = {label: export.Source.at(path) for label, path in trees.items()}
    return io.BytesIO(b"".join(export.write(about, sources)))


def test_an_images_digest_in_an_export_does_not_give_its_files(server, tmp_path):
    recipe = busybox_recipe(tmp_path, entry("got", b"private"))
    with server.acting_as(server.key(project="alpha")), Sandbox.create(image=recipe) as sandbox:
        sandbox.stop()
        about, trees = exported(sandbox, tmp_path)
    with server.acting_as(server.key(project="beta")):
        with Sandbox.import_(rewritten(about, trees)) as whole:
            assert whole.files.read_text("/got") == "private"
        other = json.loads(json.dumps(about))
        other["build"]["image_config"]["digest"] = "0" * 64
        with refused("export_damaged"):
            Sandbox.import_(rewritten(other, trees))
        (image := trees[about["build"]["image"]]).unlink()
        image.write_bytes(b"not the image")
        with refused("export_damaged"):
            Sandbox.import_(rewritten(about, trees))


def test_an_agent_changes_only_images_that_agents_made(server, tiny, tmp_path):
    admin, agent = server.key(project="gamma"), server.key("agent", project="gamma")
    other = tiny.env(BY="agent")
    with server.acting_as(admin):
        golden, unnamed = tiny.build("golden:1"), tiny.build()
    with server.acting_as(agent):
        for name in ("golden:1", "golden", "golden:latest", "base:latest", "code-interpreter", unnamed.name):
            with refused("forbidden"):
                other.build(name)
        with refused("forbidden"):
            Image.remove("golden:1")
        assert tiny.build().name != unnamed.name and Image.get("golden:1") == golden
        for name in ("own", "own", "Golden:1", "python:3.12"):
            other.build(name)
    with server.acting_as(server.key("agent", project="gamma")):
        Image.remove("own")
    (tmp_path / "Dockerfile").write_text("FROM python:3.12\n")
    with server.acting_as(admin):
        with refused("image_ambiguous"):
            Image.from_dockerfile(tmp_path).build()
        Image.from_image("python:3.12").build("python:3.12")
        assert Image.from_dockerfile(tmp_path).build().env == {"BY": "agent"}
    with server.acting_as(agent), refused("forbidden"):
        Image.remove("python:3.12")


def test_a_build_argument_is_kept_nowhere(server, tiny, tmp_path):
    value, log = uuid.uuid4().hex, []
    (tmp_path / "Dockerfile").write_text("FROM below\nARG TOKEN\nRUN echo ${#TOKEN} > /got\nCMD sleep 200\n")
    with server.acting_as(server.key()):
        tiny.build("below")
        recipe = Image.from_dockerfile(tmp_path, args={"TOKEN": value})
        built = recipe.build("argued", ready="true", on_log=log.append, idempotency_key=uuid.uuid4().hex)
        assert read(built) == "32" and value not in f"{built}{log}{server.log_path.read_text()}"
    home = server.home.path
    stored = [home / "artifacts" / built.digest, *home.glob("records.db*"), *home.glob("booted/*/*")]
    assert not [path for path in stored if value.encode() in path.read_bytes()]


def test_an_earlier_releases_images_keep_their_makers_and_its_steps_are_not_reused(new_home, tiny, tmp_path):
    home = new_home(TORPOR_CACHE=cache_without_steps(cache := tmp_path / "cache"))
    recipe = tiny.run("head -c12 /dev/urandom | base64 > /got")
    drawn = read(built := recipe.build("old"))
    Image.from_image("old").build("agents")
    home.cli("key", "create", "builder", "--role", "agent")
    home.stop_daemon()
    with sqlite3.connect(home.path / "records.db") as records:
        records.execute(
            "UPDATE images SET description = json_remove(description, '$.agent_id', '$.start_env')"
        )
        records.execute("UPDATE events SET actor = 'builder' WHERE data ->> 'image' = 'agents'")
        records.execute(
            "UPDATE alembic_version SET version_num = 'images' WHERE version_num = 'image_makers'"
        )
        records.execute("DELETE FROM applied_revisions")
    (cache / "builds/v2/default").rename(cache / "builds/v1")
    (home.path / "artifacts" / built.digest).unlink()
    with serve(home) as server, server.acting_as(server.key("agent")):
        assert read("old") == drawn != read(recipe.build())
        with refused("forbidden"):
            Image.remove("old")
        Image.remove("agents")


def test_a_project_that_fills_the_cache_takes_no_others_share(tmp_path):
    cache, older = BuildCache(tmp_path), StepCache(tmp_path / "builds/v1")
    for part, count in ((cache.of("small"), 2), (cache.of("large"), 20), (older, 3)):
        for _ in range(count):
            (path := tmp_path / uuid.uuid4().hex).write_bytes(bytes(100))
            part.put(path.name, Blob(path, path.name))
    assert cache.trim(1050) == 1500
    assert [len(part.sizes()) for part in (cache.of("small"), cache.of("large"), older)] == [2, 8, 0]
    assert cache.trim(0) == 1000
