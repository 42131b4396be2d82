"""Set-up against a signed mirror on loopback, which each test spoils in one way."""

import hashlib
import lzma
import os
import subprocess

import pytest
from support.releases import fake_runsc, script, serving

from torpor.errors import InvalidError, SetupError
from torpor.toolchain import Effort, debian, ensure_program, mirror, programs, qemu
from torpor.toolchain.cache import ensure, key_for, silent
from torpor.toolchain.runsc.sources import from_debian

pytestmark = pytest.mark.slow  # they need gpg

SUITE = "bookworm-backports"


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
    script(package / "usr/bin/runsc", fake_runsc("20240729.0", note="from Debian"))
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

    with serving(root) as files:
        monkeypatch.setenv("TORPOR_DEBIAN_MIRROR", files.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(mirror, "KEYRING", tmp_path / "keyring.gpg")
        yield root


def refusal(tmp_path):
    with pytest.raises(SetupError) as caught:
        from_debian(tmp_path / "cache", silent)
    assert list(tmp_path.glob("cache/artifacts/*")) == []
    return caught.value.code


def test_debians_runsc_becomes_a_folder(served, tmp_path):
    assert "from Debian" in (from_debian(tmp_path / "cache", silent).path / "runsc").read_text()


def test_the_runsc_that_an_earlier_release_cached_needs_no_mirror(served, tmp_path):
    (served / "runsc.deb").unlink()
    key = key_for("runsc", "20240729.0", os.uname().machine)
    alone = ensure(
        tmp_path / "cache", key, lambda work: script(work / "runsc", fake_runsc("20240729.0")), silent
    )
    assert (from_debian(tmp_path / "cache", silent).path / "runsc").read_text() == alone.path.read_text()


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


def test_qemu_comes_from_the_first_suite_that_has_it_and_follows_an_upgrade(tmp_path, monkeypatch):
    suites = {"bookworm-backports": "10.0.1", "bookworm": "7.2"}

    class Archive:
        def __init__(self, _progress, suite):
            if suite not in suites:
                raise SetupError("it is gone", code="download_failed")
            self._version = suites[suite]

        def select(self, names, follow=None):
            return [{"Package": name, "Version": self._version, "Depends": "libc6"} for name in names]

    def build(_cache, packages, work, _progress):
        return script(work / "qemu", packages.parts[0][1][0]["Version"])

    def version(effort):
        return qemu.ensure_qemu(tmp_path, None, effort).path.read_text()

    monkeypatch.setattr(debian, "Archive", Archive)
    monkeypatch.setattr(qemu, "_build", build)
    assert version(Effort.USUAL) == "10.0.1"
    for newer in ("10.0.2", "10.0.3"):
        suites = {"trixie": newer}
        assert version(Effort.SETUP) != newer
        assert version(Effort.UPGRADE) == version(Effort.USUAL) == newer
    suites = {}
    next(tmp_path.glob("records/*.note")).unlink()
    assert version(Effort.USUAL) == newer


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
