"""Builds and transfers by a client that has only a URL and a key."""

import pytest
from support.images import busybox_recipe
from support.serving import serve
from support.waiting import refused

from torpor import Sandbox

pytestmark = pytest.mark.slow


@pytest.fixture
def server(new_home):
    with serve(new_home()) as running:
        yield running


def test_an_agent_key_builds_within_its_ceiling_and_names_no_file_of_the_server(server, tmp_path):
    key = server.key("agent", egress=["allowed.test"])
    (tmp_path / "note").write_text("sent")
    recipe = busybox_recipe(tmp_path).copy(tmp_path / "note", "/note")
    with server.acting_as(key):
        with refused("forbidden"):
            recipe.build(egress=["other.test"])
        with Sandbox.create(image=recipe.start("true").build("remote")) as sandbox:
            sandbox.files.download("/note", tmp_path / "back")
    assert (tmp_path / "back").read_text() == "sent"
    with server.http(key) as http:
        assert http.get("/v1/images/remote").json()["egress"] == ["allowed.test"]
        for field in ("upload", "local"):
            source = {"kind": "archive", field: str(tmp_path / "busybox.tar")}
            assert http.post("/v1/images", json={"recipe": {"source": source}}).status_code == 400
