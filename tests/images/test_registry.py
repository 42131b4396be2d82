"""Pulls from a real registry on loopback."""

import contextlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import uuid
from pathlib import Path

import httpx
import pytest
from egress.servers import WEB_CA, CompanyProxy, Web, dead_port
from network.setting import daemon_variables
from support.archives import busybox, entry, oci, tar
from support.homes import Home
from support.ordinary import OrdinaryHome
from support.serving import serve
from support.waiting import refused, until

from torpor import Image, Sandbox, config
from torpor.toolchain import programs

pytestmark = pytest.mark.slow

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
    env = {"PATH": os.environ["PATH"]}  # it takes REGISTRY_AUTH_FILE for a setting of its own
    with subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as registry:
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
    with refused("registry_unavailable") as caught:
        Image.from_registry(f"{address}/app:1").build(pull=True)
    assert "connection refused" in str(caught.value)
    assert "never" not in [image.name for image in Image.list()]


def test_a_login_that_the_caller_gives(home, private):
    address, word = private
    recipe = Image.from_registry(f"{address}/app:1", username="me", password=PASSWORD)
    assert contents(recipe.build(pull=True)) == ["b", word]
    for login in ({}, {"username": "me", "password": "wrong"}):
        with refused("registry_login_refused"):
            Image.from_registry(f"{address}/app:1", **login).build()
    assert PASSWORD not in home.log()


def test_a_login_goes_to_one_registry_alone(home, private, tmp_path):
    own, other = private[0], private[0].replace("127.0.0.1", "localhost")
    copies = "".join(f"COPY --from={each}/app:1 /word /\n" for each in (own, other))
    (tmp_path / "Dockerfile").write_text(f"FROM scratch\n{copies}")
    with refused("login_ambiguous"):
        Image.from_dockerfile(tmp_path, username="me", password=PASSWORD).build()
    with refused("registry_login_refused") as caught:
        Image.from_dockerfile(tmp_path, username="me", password=PASSWORD, registry=own).build()
    assert "line 3" in str(caught.value)


class Front(Web):
    """A registry's public face, which sends its clients `elsewhere` for all but the first request."""

    def __init__(self, elsewhere, *, for_token=False):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                if self.path != "/v2/":
                    self.send_response(307)
                    self.send_header("Location", elsewhere + self.path)
                elif for_token:
                    self.send_response(401)
                    self.send_header("WWW-Authenticate", f'Bearer realm="{elsewhere}/token"')
                else:
                    self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

        super().__init__()
        self.RequestHandlerClass = Handler


@pytest.fixture(scope="module")
def server(shared_home, private, tmp_path_factory):
    """Its user is logged in to the private registry, in podman's way, in Docker's, and through a helper."""
    folder = tmp_path_factory.mktemp("user")
    env = daemon_variables(folder) | {"HOME": str(folder), "REGISTRY_AUTH_FILE": str(folder / "auth.json")}
    (helper := folder / "docker-credential-own").write_text(
        f"#!/bin/sh\necho '{json.dumps({'Username': 'me', 'Secret': PASSWORD})}'"
    )
    helper.chmod(0o755)
    env |= {"PATH": f"{folder}:{os.environ['PATH']}", "XDG_CONFIG_HOME": str(folder / ".config")}
    with Home(like=shared_home, **env) as home:
        argv = ["skopeo", "login", "--tls-verify=false", "-u", "me", "--password-stdin", private[0]]
        subprocess.run(argv, input=PASSWORD, text=True, check=True, capture_output=True, timeout=120)
        for path in (folder / ".docker/config.json", folder / ".config/containers/auth.json"):
            path.parent.mkdir(parents=True)
            shutil.copy(folder / "auth.json", path)
        path.with_name("registries.conf").write_text('credential-helpers = ["containers-auth.json", "own"]')
        with serve(home) as running:
            yield running


def test_the_logins_of_the_daemons_user_serve_only_the_hosts_owner(server, private):
    address, word = private
    recipe = Image.from_registry(f"{address}/app:1")
    assert contents(recipe.build(egress=[address])) == ["b", word]
    for key in (server.key(), server.key("agent", egress=["*", address])):
        with server.acting_as(key), refused("registry_login_refused"):
            recipe.build(egress=[address])
    with server.acting_as(server.key()):
        options = "--username=me", f"--egress={address}", "--name=own"
        server.home.cli("image", "import", f"{address}/app:1", *options, input=PASSWORD)
        assert contents("own") == ["b", word]


def test_a_pull_keeps_to_the_ceiling_though_it_is_cached(server, private, tmp_path):
    login = {"username": "me", "password": PASSWORD}
    (tmp_path / "Dockerfile").write_text(f"FROM {private[0]}/app:1")
    recipes = Image.from_registry(f"{private[0]}/app:1", **login), Image.from_dockerfile(tmp_path, **login)
    with server.acting_as(server.key("agent", egress=[private[0]])):
        recipes[0].build(egress=[])  # which is for its steps
    for key in (server.key(), server.key("agent"), server.key("agent", egress=[])):
        for recipe in recipes:
            with server.acting_as(key), refused("egress_denied"):
                Sandbox.create(image=recipe)


@pytest.mark.parametrize("for_token", [False, True])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "other.test"])
def test_a_registry_cannot_send_a_pull_to_a_private_address(server, host, for_token):
    with Web() as inner, Front(inner.url("", host, "http"), for_token=for_token) as front:
        key = server.key("agent", egress=["*", f"127.0.0.1:{front.port}"])
        with server.acting_as(key), refused("egress_denied") as caught:
            Image.from_registry(f"api.test:{front.port}/app:1").build()
    assert f":{inner.port} is refused" in str(caught.value) and not inner.seen


def test_a_pull_follows_a_redirect_only_within_the_ceiling(server, tmp_path):
    with serving(tmp_path, login=False) as (address, word):
        port = address.partition(":")[2]
        with Front(f"http://other.test:{port}") as front:
            recipe, ceiling = Image.from_registry(f"api.test:{front.port}/app:1"), ["api.test", "127.0.0.1"]
            recipe.build()  # the owner needs no rule for the machine that they name
            with server.acting_as(server.key("agent", egress=ceiling)), refused("egress_denied"):
                recipe.build()
            with server.acting_as(server.key("agent", egress=[*ceiling, "other.test"])):
                assert contents(recipe.build()) == ["b", word]


class Hub(Web):
    """Like Docker Hub, over TLS: git.test gives the token, and other.test the blobs of the `registry`."""

    def __init__(self, registry):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                host, status, headers, body = self.headers["Host"].partition(":")[0], 200, {}, b""
                if host == "git.test":
                    body = b'{"token": "given"}'
                elif host != "other.test" and self.headers["Authorization"] != "Bearer given":
                    realm = self.server.url("/token", "git.test")
                    status, headers = 401, {"WWW-Authenticate": f'Bearer realm="{realm}"'}
                elif host != "other.test" and "/blobs/" in self.path:
                    status, headers = 307, {"Location": self.server.url(self.path, "other.test")}
                else:
                    kind = {"Accept": "application/vnd.oci.image.manifest.v1+json"}
                    url = f"http://{registry}{self.path}"
                    answer = httpx.get(url, headers=kind, auth=("me", PASSWORD), trust_env=False)
                    headers, body = {"Content-Type": answer.headers["Content-Type"]}, answer.content
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        super().__init__()
        self.RequestHandlerClass = Handler


def test_a_pull_uses_the_hosts_proxy_mirror_and_authority(shared_home, private, tmp_path):
    with Hub(private[0]) as hub, CompanyProxy(b"dTpw") as proxy, dead_port() as dead:
        settings, mirror = tmp_path / ".config/containers", f"api.test:{hub.port}"
        (settings / "certs.d" / mirror).mkdir(parents=True)
        (settings / "certs.d" / mirror / "ca.crt").write_bytes(WEB_CA.certificate)
        (settings / "registries.conf").write_text(
            f'[[registry]]\nlocation = "pkg.test:{dead}"\nmirror = [{{location = "{mirror}"}}]\n'
        )
        env = {"HOME": str(tmp_path), "HTTPS_PROXY": f"http://u:p@127.0.0.1:{proxy.port}"}
        env |= dict.fromkeys(("https_proxy", "no_proxy", "NO_PROXY", "SSL_CERT_FILE"), "")
        names = "api", "git", "other"
        # 0.0.0.0 is this machine too, but unlike 127.0.0.1 it is reached through the proxy.
        env["TORPOR_STATIC_HOSTS"] = ",".join(["pkg.test=127.0.0.1", *(f"{n}.test=0.0.0.0" for n in names)])
        with Home(like=shared_home, TORPOR_POOL_SIZE="0", **env) as home, serve(home) as server:
            recipe = Image.from_registry(f"pkg.test:{dead}/app:1")
            assert recipe.build(pull=True).env == {"A": "b"}
            assert set(proxy.seen) == {f"CONNECT {name}.test:{hub.port}" for name in names}
            with server.acting_as(server.key()):
                with refused("egress_denied"):
                    recipe.build(pull=True)
                assert recipe.build(pull=True, egress=["0.0.0.0"]).env == {"A": "b"}


def test_an_ordinary_user_pulls_on_a_host_without_skopeo(shared_home, private, tmp_path):
    programs.fetch_program(config.cache(), "skopeo", lambda _: None)  # as `torpor setup` does
    (folder := tmp_path / "bin").mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name != "skopeo":
            (folder / program.name).symlink_to(program)
    with OrdinaryHome(like=shared_home, reach=[folder], PATH=str(folder)):
        recipe = Image.from_registry(f"{private[0]}/app:1", username="me", password=PASSWORD)
        assert recipe.build().env == {"A": "b"}
        (tmp_path / "Dockerfile").write_text(f"FROM scratch\nCOPY --from={private[0]}/app:1 /word /")
        with refused("registry_login_refused"):
            Image.from_dockerfile(tmp_path).build()
        assert Image.from_dockerfile(tmp_path, username="me", password=PASSWORD).build().env == {}
