"""`--listen` beyond loopback, in a network that the test makes."""

import json
import os
import ssl
import subprocess
import sys

import httpx
import pytest
from egress.servers import Web
from support.fleets import ADDRESS, private_network
from support.homes import TORPOR
from support.serving import serve

E2B_CLIENT = (
    "from e2b import Sandbox; s = Sandbox.create(); print(s.commands.run('echo hi').stdout); s.kill()"
)


@pytest.fixture
def home(new_home, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with private_network():
        yield new_home(TORPOR_POOL_SIZE="0")


def client_of(server, tmp_path, scheme):
    """The environment of a user on another machine."""
    url = f"{scheme}://{ADDRESS}:{httpx.URL(server.url).port}"
    return os.environ | {"TORPOR_URL": url, "TORPOR_API_KEY": server.key(), "XDG_CONFIG_HOME": str(tmp_path)}


def test_it_serves_tls_that_a_client_trusts_by_its_fingerprint(home, tmp_path):
    def failure(*arguments, **more):
        done = home.cli(*arguments, env=env | more, check=False)
        assert done.returncode == 1
        return done.stderr

    with serve(home, "--listen", "0.0.0.0:8420") as server:
        env, fingerprint = client_of(server, tmp_path, "https"), home.json("daemon", "status")["fingerprint"]
        assert f"torpor trust {fingerprint}" in server.log_path.read_text()
        assert "another fingerprint" in failure("trust", "0" * 64)
        assert "`torpor trust`" in failure("doctor")
        assert "write https://" in failure("ls", TORPOR_URL=f"http://{ADDRESS}:8420")
        home.cli("trust", fingerprint.upper(), env=env)
        assert "[tls_untrusted]" in failure("ls", TORPOR_URL="https://127.0.0.1:8420")
        uncovered = {"TORPOR_URL": "https://127.0.0.2:8420", "TORPOR_CA_FILE": str(home.path / "ca.pem")}
        assert "--public-url" in failure("ls", **uncovered)

    with serve(home, "--listen", f"{ADDRESS}:8420") as server:  # the trust outlasts a restart
        assert "Everything works" in home.cli("doctor", env=env).stdout
        link = home.cli("open", "--no-browser", env=env).stdout.split()[-1]
        assert link.startswith(server.url) and server.url == env["TORPOR_URL"]
        e2b = json.loads(home.cli("e2b", "env", "--json", env=env).stdout)
        assert httpx.get(
            link, verify=ssl.create_default_context(cafile=e2b["NODE_EXTRA_CA_CERTS"])
        ).is_success
        assert len(ssl.create_default_context(cafile=e2b["SSL_CERT_FILE"]).get_ca_certs()) > 1
        argv = [sys.executable, "-c", E2B_CLIENT]
        assert subprocess.check_output(argv, env=env | e2b, text=True, timeout=120).split() == ["hi"]


def test_with_no_tls_the_doctor_says_that_the_key_is_in_the_clear(home, tmp_path):
    with serve(home, "--listen", "0.0.0.0:0", "--no-tls") as server:
        env = client_of(server, tmp_path, "http")
        for urls in (env["TORPOR_URL"], f"{server.url},{env['TORPOR_URL']}"):
            said = home.cli("doctor", env=env | {"TORPOR_URL": urls}).stdout
            assert "in the clear" in said and "Everything works" not in said
        assert "Everything works" in home.cli("doctor", env=env | {"TORPOR_URL": server.url}).stdout


@pytest.mark.parametrize(("options", "scheme"), [([], "https"), (["--no-tls"], "http")])
def test_the_mcp_server_follows_the_same_rule(home, options, scheme):
    argv = [*TORPOR, "mcp", "--listen", f"{ADDRESS}:0", *options]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            trust = not options and ssl.create_default_context(cafile=home.path / "mcp-ca.pem")
            assert url.startswith(f"{scheme}://")
            assert httpx.post(url, verify=trust, timeout=60).status_code == 401
        finally:
            server.terminate()


def test_a_host_with_another_certificate_is_passed_over_and_the_doctor_names_it(home, tmp_path):
    with serve(home, "--listen", "0.0.0.0:0") as server, Web() as other:
        env, fingerprint = client_of(server, tmp_path, "https"), home.json("daemon", "status")["fingerprint"]
        own, odd = env["TORPOR_URL"], other.url("", "127.0.0.1")
        env["TORPOR_URL"] = f"{odd},{own}"
        said = home.cli("trust", fingerprint, env=env, check=False)
        assert (said.returncode, own in said.stdout, odd in said.stderr) == (1, True, True)
        assert home.cli("ls", "--json", env=env).stdout.strip() == "[]"
        said = home.cli("doctor", env=env | {"TORPOR_URL": f"{own},{odd}"}, check=False)
        assert said.returncode == 1 and f"{odd} is not trusted" in said.stderr
        assert [each.headers["Authorization"] for each in other.seen] == [None]

        (kept,) = (tmp_path / "torpor/trusted").iterdir()  # as if that host had changed its certificate
        kept = kept.rename(kept.with_name(f"127.0.0.1_{other.port}.pem"))
        assert f"delete {kept}" in home.cli("ls", env=env | {"TORPOR_URL": odd}, check=False).stderr
