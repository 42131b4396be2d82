"""Everyday programs, with no set-up, against servers that need a secret."""

import base64
import hashlib
import importlib.metadata
import io
import json
import os
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from network.setting import ALLOWED, curl, daemon_variables
from support.ordinary import OrdinaryHome

from torpor import Sandbox, Secret
from torpor.bench import node

LOGIN = "Basic " + base64.b64encode(b"me:the-password").decode()


@pytest.fixture
def sandbox(home):
    Secret.set("login", "the-password", hosts=["pkg.test", "git.test"], basic_user="me")
    return Sandbox.create(egress=ALLOWED, secrets=["login"])


def tar_gz(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


def test_pip_and_httpx(sandbox, web, tmp_path):
    """The wheel holds the httpx that these tests run with."""
    with zipfile.ZipFile(tmp_path / "bundle-1-py3-none-any.whl", "w") as wheel:
        for name in ("httpx", "httpcore", "h11", "idna", "certifi"):
            for file in importlib.metadata.files(name):
                if file.parts[0] == name and file.suffix != ".pyc":
                    wheel.write(file.locate(), str(file))
        wheel.writestr("bundle-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: bundle\nVersion: 1\n")
        wheel.writestr("bundle-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("bundle-1.dist-info/RECORD", "")
    web.password = LOGIN
    url = web.url("/bundle-1-py3-none-any.whl", "pkg.test")
    sandbox.exec(["pip", "install", "--no-index", "--no-compile", url], check=True)
    script = "import httpx, sys; print([httpx.get(url, timeout=60).status_code for url in sys.argv[1:]])"
    done = sandbox.exec(["python3", "-c", script, web.url(host="pkg.test"), web.url()], check=True)
    assert done.stdout == "[200, 401]\n"


def test_git(sandbox, web, tmp_path):
    script = """git init -q work && cd work && echo hello > file && git add file &&
        git -c user.name=a -c user.email=a@a.test commit -qm one &&
        git clone -q --bare . ../repo.git && git -C ../repo.git update-server-info"""
    subprocess.run(script, shell=True, cwd=tmp_path, check=True)
    web.password = LOGIN
    assert (
        sandbox.exec(f"git clone -q {web.url('/repo.git', 'git.test')} && cat repo/file").stdout == "hello\n"
    )


@pytest.mark.parametrize(("scheme", "host"), [("http", "api.test"), ("https", "pkg.test")])
def test_sudo_apt_get_install(sandbox, web, tmp_path, scheme, host):
    control = "Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: a <a@a.test>\nDescription: hi\n"
    members = {
        "debian-binary": b"2.0\n",
        "control.tar.gz": tar_gz({"./control": control}),
        "data.tar.gz": tar_gz({"./opt/greeting": "hello"}),
    }
    deb = b"!<arch>\n" + b"".join(
        f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n".encode() + data + b"\n" * (len(data) % 2)
        for name, data in members.items()
    )
    (tmp_path / "g.deb").write_bytes(deb)
    listed = f"Filename: g.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    (tmp_path / "Packages").write_text(control + listed)
    script = f"""echo 'deb [trusted=yes] {web.url("/", host, scheme)} ./' | sudo tee /etc/apt/sources.list &&
        sudo apt-get update && sudo apt-get install -y greeting && cat /opt/greeting"""
    assert sandbox.exec(script, check=True).stdout.endswith("hello")


@pytest.mark.slow
@pytest.mark.long
def test_npm_and_nodes_fetch(sandbox, web, tmp_path):
    node.pack(Path(os.environ["TORPOR_TEST_TOOLS"], "conda/bin/node"), tmp_path / "node.tar")
    sandbox.exec(f"curl -fsS {web.url('/node.tar')} | tar -xC /tmp", check=True)
    package = {"name": "greeting", "version": "1.0.0"}
    files = {"package/package.json": json.dumps(package), "package/index.js": "module.exports = 'hello'"}
    (tmp_path / "g.tgz").write_bytes(tar_gz(files))
    versions = {"1.0.0": package | {"dist": {"tarball": web.url("/g.tgz", "pkg.test")}}}
    (tmp_path / "greeting").write_text(json.dumps({"name": "greeting", "versions": versions}))
    web.password = LOGIN
    install = [
        "install",
        "--no-audit",
        "--no-update-notifier",
        "--registry",
        web.url(host="pkg.test"),
        "greeting",
    ]
    sandbox.exec([node.NODE, "/tmp/node/npm/bin/npm-cli.js", *install], check=True)
    script = """(async () => { console.log(require("greeting"))
        for (const url of process.argv.slice(1)) console.log((await fetch(url)).status) })()"""
    urls = [web.url(host="pkg.test"), web.url(), web.url(host="pkg.test", scheme="http")]
    assert sandbox.exec([node.NODE, "-e", script, *urls], check=True).stdout.split() == [
        "hello",
        "200",
        "401",
        "200",
    ]


@pytest.fixture
def open_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def test_as_an_ordinary_user(shared_home, web, open_folder):
    with OrdinaryHome(like=shared_home, **daemon_variables(open_folder)) as user:
        Secret.set("login", "the-password", hosts=["pkg.test"], basic_user="me")
        sandbox, web.password = Sandbox.create(egress=ALLOWED, secrets=["login"]), LOGIN
        for disturb in (lambda: sandbox.sleep(tier="disk"), user.kill_daemon):
            disturb()
            for options in ([], ["--noproxy", "*"]):
                assert curl(sandbox, *options, web.url(host="pkg.test")).stdout == "hello"
                assert curl(sandbox, *options, web.url(host="unlisted.test")).exit_code != 0
