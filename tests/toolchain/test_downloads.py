"""Set-up against a signed mirror on loopback, which each test spoils in one way."""

import functools
import hashlib
import http.server
import lzma
import os
import subprocess
import threading

import pytest

from torpor.errors import InvalidError, SetupError
from torpor.toolchain import debian, ensure_program, ensure_runsc, mirror, programs, runsc

pytestmark = pytest.mark.slow  # they need gpg

SUITE = "bookworm-backports"
OLD = "#!/bin/sh\necho '  -ignore-cgroups'\n"
NEW = f"{OLD}printf '  -overlay2 value\\n  -net-disconnect-ok\\n'\n"


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def gpg(tmp_path_factory):
    home = tmp_path_factory.mktemp("gpg")

    def run(*arguments, text=None):
        command = ["gpg", "--homedir", home, "--batch", "--passphrase=", *arguments]
        return subprocess.run(command, input=text, capture_output=True, check=True).stdout

    for name in ("archive", "stranger"):
        run("--quick-generate-key", name, "ed25519", "sign")
    yield run
    subprocess.run(["gpgconf", "--homedir", home, "--kill", "gpg-agent"], check=True)


@pytest.fixture
def served(tmp_path, monkeypatch, gpg):
    root, package = tmp_path / "served", tmp_path / "package"
    script(package / "usr/bin/runsc", f"{NEW}# from Debian\n")
    script(package / "DEBIAN/control", "Package: runsc\nVersion: 1\nArchitecture: all\n").parent.chmod(0o755)
    name = f"main/binary-{debian.machine().debian}/Packages.xz"
    index = root / "dists" / SUITE / name
    index.parent.mkdir(parents=True)
    subprocess.run(["dpkg-deb", "--build", package, root / "runsc.deb"], check=True, capture_output=True)

    def sha256(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    stanza = f"Package: runsc\nFilename: runsc.deb\nSHA256: {sha256(root / 'runsc.deb')}\n"
    index.write_bytes(lzma.compress(stanza.encode()))
    release = f"Origin: Debian\nCodename: {SUITE}\nSHA256:\n {sha256(index)} 1 {name}\n".encode()
    (root / "Release").write_bytes(release)
    (root / "dists" / SUITE / "InRelease").write_bytes(gpg("-u", "archive", "--clearsign", text=release))
    (tmp_path / "keyring.gpg").write_bytes(gpg("--export", "archive"))

    handler = functools.partial(Quiet, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("TORPOR_DEBIAN_MIRROR", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
        monkeypatch.setattr(mirror, "KEYRING", tmp_path / "keyring.gpg")
        monkeypatch.setattr(runsc, "_RELEASES_URL", f"{url}/releases")
        script(tmp_path / "bin/runsc", OLD)
        yield root
        server.shutdown()


def refusal(tmp_path):
    with pytest.raises(SetupError) as caught:
        ensure_runsc(tmp_path / "cache")
    assert list(tmp_path.glob("cache/artifacts/*")) == []
    return caught.value.code


def test_a_runsc_that_is_too_old_is_passed_over(served, tmp_path):
    said = []
    assert "from Debian" in ensure_runsc(tmp_path / "cache", said.append).path.read_text()
    assert "too old to have --net-disconnect-ok" in said[0]


def test_the_hosts_runsc_is_copied_and_followed_through_an_upgrade(served, tmp_path):
    script(tmp_path / "bin/runsc", NEW)
    before = ensure_runsc(tmp_path / "cache")
    script(tmp_path / "bin/runsc", f"{NEW}# upgraded\n")
    assert "upgraded" in ensure_runsc(tmp_path / "cache").path.read_text()
    assert before.path.read_text() == NEW


@pytest.mark.parametrize("pattern", ["runsc.deb", "Packages.xz"])
def test_an_altered_file_is_refused(served, tmp_path, pattern):
    with next(served.rglob(pattern)).open("ab") as file:
        file.write(b"\0")
    assert refusal(tmp_path) == "checksum_mismatch"


@pytest.mark.parametrize("fault", ["altered", "unsigned", "stranger", "appended", "no keyring"])
def test_a_package_list_that_debian_did_not_sign_is_refused(served, tmp_path, gpg, fault):
    path, release = served / "dists" / SUITE / "InRelease", (served / "Release").read_bytes()
    signed, forged = path.read_bytes(), gpg("-u", "stranger", "--clearsign", text=release)
    spoiled = {
        "altered": signed.replace(b"Origin: Debian", b"Origin: Other"),
        "unsigned": release,
        "stranger": forged,
        "appended": signed + forged,
    }
    path.write_bytes(spoiled.get(fault, signed))
    if fault == "no keyring":
        mirror.KEYRING.unlink()
    assert refusal(tmp_path) == "bad_signature"


def test_gvisors_release_serves_when_debian_does_not(served, tmp_path):
    (served / "runsc.deb").unlink()
    binary = script(served / "releases" / runsc._RELEASE / os.uname().machine / "runsc", NEW)
    checksum = binary.with_suffix(".sha512")
    checksum.write_text(f"{'0' * 128}  runsc\n")
    assert refusal(tmp_path) == "download_failed"
    checksum.write_text(f"{hashlib.sha512(NEW.encode()).hexdigest()}  runsc\n")
    assert ensure_runsc(tmp_path / "cache").path.read_text() == NEW


def test_a_program_that_cannot_be_fetched_names_its_package(served, tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "on_host", lambda name: name == "dnf")
    with pytest.raises(SetupError, match=r"sudo dnf install nftables$") as caught:
        ensure_program(tmp_path / "cache", "nft")
    assert caught.value.code == "program_missing"


@pytest.mark.parametrize(
    "value", ["mirror.test", "ftp://mirror.test", "http://a:secret@b", "http://a b", "http://["]
)
def test_a_malformed_mirror_is_refused(monkeypatch, value):
    monkeypatch.setenv("TORPOR_DEBIAN_MIRROR", value)
    with pytest.raises(InvalidError, match="TORPOR_DEBIAN_MIRROR") as caught:
        mirror.choose()
    assert "secret" not in str(caught.value)
