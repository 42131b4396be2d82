"""Pulls from a real registry on loopback."""

import contextlib
import socket
import subprocess
import uuid

import pytest
from support.archives import busybox, entry, oci, tar
from support.waiting import refused, until

from torpor import Image, Sandbox

PASSWORD = "pass: wörd"


@contextlib.contextmanager
def serving(folder, login):
    """A registry with `app:1`, and `app:other` for another processor. Yields its address and app's word."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, word = f"127.0.0.1:{port}", uuid.uuid4().hex
    settings = (
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {folder}}}}}\nhttp: {{addr: '{address}'}}\n"
    )
    if login:
        subprocess.run(
            ["htpasswd", "-Bbc", folder / "users", "me", PASSWORD], check=True, capture_output=True
        )
        settings += f"auth: {{htpasswd: {{realm: test, path: {folder}/users}}}}\n"
    (folder / "config.yml").write_text(settings)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    argv = ["docker-registry", "serve", folder / "config.yml"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as registry:
        try:
            until(listens)
            layer = tar(*busybox(), entry("word", word.encode()))
            for tag, data in {
                "1": oci([layer], Env=["A=b"]),
                "other": oci([tar(entry("a"))], "s390x"),
            }.items():
                (folder / "image.tar").write_bytes(data)
                options = ["--dest-tls-verify=false", f"--dest-creds=me:{PASSWORD}"][: 1 + login]
                ends = f"oci-archive:{folder}/image.tar", f"docker://{address}/app:{tag}"
                subprocess.run(["skopeo", "copy", "-q", *options, *ends], check=True, timeout=120)
            yield address, word
        finally:
            registry.kill()


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("registry"), login=True) as served:
        yield served


def contents(image):
    with Sandbox.create(image=image) as sandbox:
        return sandbox.exec("echo $A $(cat /word)", check=True).stdout.split()


def test_an_open_registry(new_home, tmp_path):
    home = new_home()
    with serving(tmp_path, login=False) as (address, word):
        for reference, code in [
            ("app:2", "image_not_found"),
            ("nothing:1", "image_not_found"),
            ("app:other", "wrong_architecture"),
        ]:
            with refused(code):
                Image.from_registry(f"{address}/{reference}").build("never")
        assert (
            home.cli("image", "import", f"{address}/app:1", "--name", "pulled", "--pull").stdout == "pulled\n"
        )
    assert contents("pulled") == ["b", word]
    (tmp_path / "Dockerfile").write_text(f"FROM {address}/app:1\nENV A=c\n")
    assert contents(Image.from_dockerfile(tmp_path)) == ["c", word]  # from the cache: the registry has gone
    with refused("registry_unavailable"):
        Image.from_registry(f"{address}/app:1").build(pull=True)
    assert "never" not in [image.name for image in Image.list()]


def test_a_login_that_the_caller_gives(home, private):
    address, word = private
    recipe = Image.from_registry(f"{address}/app:1", username="me", password=PASSWORD)
    assert contents(recipe.build(pull=True)) == ["b", word]
    for login in ({}, {"username": "me", "password": "wrong"}):
        with refused("registry_login_refused"):
            Image.from_registry(f"{address}/app:1", **login).build()
    assert PASSWORD not in home.log()


def test_the_login_of_the_daemons_user(new_home, private, tmp_path):
    address, word = private
    new_home(REGISTRY_AUTH_FILE=str(tmp_path / "auth.json"))
    argv = ["skopeo", "login", "--tls-verify=false", "-u", "me", "--password-stdin", address]
    subprocess.run(argv, input=PASSWORD, text=True, check=True, capture_output=True, timeout=120)
    assert contents(Image.from_registry(f"{address}/app:1").build(pull=True)) == ["b", word]
