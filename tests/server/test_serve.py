"""`torpor serve`: addresses, certificates, logs, and living beside a daemon that a client started."""

import codecs
import json
import os
import socket

import httpx
import pytest
from support.counter import add, start_counter
from support.serving import serve
from support.waiting import refused, until

from torpor import Sandbox
from torpor.network.authority import Authority


def write_certificate(folder, *names, saved=lambda pem: pem):
    """Writes cert.pem and key.pem, and returns the file of the new authority that signed them."""
    authority = Authority(os.urandom(32))
    key, begin, certificate = authority.issue(*names).partition(b"-----BEGIN CERTIFICATE")
    files = {"key.pem": key, "cert.pem": begin + certificate, f"{authority.id}.pem": authority.certificate}
    for name, pem in files.items():
        (folder / name).write_bytes(saved(pem))
    return folder / f"{authority.id}.pem"


def tls_options(folder):
    return "--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem"


def test_it_takes_over_from_a_clients_daemon_with_its_sandboxes_and_keys(new_home):
    home = new_home()
    sandbox, key = Sandbox.create(), home.json("key", "create")["key"]
    _, program = start_counter(sandbox)
    with serve(home) as server:
        with server.acting_as(key):
            assert add(Sandbox.get(sandbox.id), 1) == (1, program)
        assert "[daemon_running]" in home.cli("serve", "--listen", "127.0.0.1:0", check=False).stderr
    assert add(sandbox, 1) == (2, program)


def test_a_certificate_is_checked_and_can_be_renewed_in_place(new_home, tmp_path):
    def as_on_windows(pem):
        return codecs.BOM_UTF8 + pem.replace(b"\n", b"\r\n")

    first = write_certificate(tmp_path, "127.0.0.1", saved=as_on_windows)
    with serve(new_home(), *tls_options(tmp_path), ca_file=first) as server:
        key = server.key()
        with server.acting_as(key):
            assert Sandbox.list() == []
        (tmp_path / "key.pem").write_text("half of a renewal")
        assert server.http().get("/health").json() == {"status": "ok"}
        second = write_certificate(tmp_path, "127.0.0.1")
        with pytest.raises(httpx.ConnectError):
            server.http().get("/health")
        server.ca_file = None
        with server.acting_as(key), refused("tls_untrusted"):
            Sandbox.list()
        server.ca_file = second
        with server.acting_as(key):
            assert Sandbox.list() == []


def test_the_config_file_makes_a_clients_daemon_listen(new_home):
    home = new_home()
    (folder := home.root / "config/torpor").mkdir(parents=True)
    ca_file = write_certificate(folder, "localhost")
    (folder / "config.toml").write_text(
        'listen = "localhost:0"\ntls_cert = "cert.pem"\ntls_key = "key.pem"\n'
    )
    key, url = home.json("key", "create")["key"], home.json("daemon", "status")["url"]
    assert url.startswith("https://localhost:")
    env = os.environ | {"TORPOR_URL": url, "TORPOR_API_KEY": key, "TORPOR_CA_FILE": str(ca_file)}
    assert json.loads(home.cli("ls", "--json", env=env).stdout) == []


def test_listeners_share_the_port_under_their_domain(new_home):
    with serve(new_home(), "--tls-self-signed", "--listener-domain", "Boxes.test") as server:
        with server.acting_as(server.key("agent")):
            sandbox = Sandbox.create()
            sandbox.spawn("echo inside > index.html; exec python3 -m http.server 3000")
            url = httpx.URL(sandbox.listener(3000, public=True).url)
        assert str(url) == f"https://3000-{sandbox.id}.boxes.test:{httpx.URL(server.url).port}"
        named = {"headers": {"host": url.host}, "extensions": {"sni_hostname": url.host}}
        until(lambda: server.http().get("/", **named).text == "inside\n")
        assert server.http().get("/v1/sandboxes").status_code == 401


def test_the_loopback_port_opens_on_demand_and_stays_the_same(new_home):
    home = new_home()
    with serve(home) as server:
        key, url = server.key(), server.local.post("/v1/daemon/loopback").json()["url"]
    home.start_daemon()
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        assert client.get("/v1/sandboxes").status_code == 401
        assert client.get("/v1/sandboxes", headers={"x-api-key": key}).status_code == 200
    home.stop_daemon()
    with socket.create_server(("127.0.0.1", httpx.URL(url).port)), serve(home) as server:
        moved = server.local.post("/v1/daemon/loopback").json()["url"]
        assert moved != url and httpx.get(f"{moved}/v1/health", trust_env=False, timeout=60).is_success


def test_each_request_is_a_line_of_json_with_nothing_that_the_caller_put_in_the_url(server):
    key = server.key("agent", name="logged")
    server.http(key).delete(f"/v1/keys/{key}", params={"token": key})

    def found():
        lines = map(json.loads, server.log_path.read_text().splitlines())
        return next((line for line in lines if line.get("actor") == "logged"), None)

    line = until(found)
    assert (line["level"], line["route"], line["status"]) == ("info", "/v1/keys/{key}", 403)
    assert key not in server.log_path.read_text()


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ("--listen nowhere", "invalid_setting"),
        ("--listen 127.0.0.1:70000", "invalid_setting"),
        ("--listen 127.0.0.1:{taken}", "listen_failed"),
        ("--listen 127.0.0.1:0 --tls-key key.pem", "invalid_setting"),
        ("--listen 127.0.0.1:0 --tls-cert absent.pem", "invalid_certificate"),
        ("--listen 127.0.0.1:0 --public-url https://a.test/path", "invalid_setting"),
        ("--listen 127.0.0.1:0 --tls-self-signed --listener-domain é/", "invalid_setting"),
        ("--tls-self-signed", "invalid_setting"),
        ("--listen 127.0.0.1:0 --tls-self-signed --no-tls", "invalid_setting"),
    ],
)
def test_a_bad_option_is_one_line(new_home, options, code):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = new_home().cli("serve", *options.format(taken=taken.getsockname()[1]).split(), check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.endswith(f"[{code}]")
