"""Debian images, `base` among them.

mmdebstrap needs root, a range of subordinate uids, or a host with the image's own glibc. This build needs
only what a sandbox needs: the essential packages are unpacked, and then Debian's own dpkg and apt take over.
"""

from __future__ import annotations

import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from torpor.errors import InvalidError, SetupError
from torpor.toolchain import debian, download, erofs, host
from torpor.toolchain.cache import Artifact, Progress, ensure, key_for, silent
from torpor.toolchain.mirror import Mirror
from torpor.toolchain.process import run

BASE_PACKAGES = (
    *("bash", "ca-certificates", "curl", "git", "netbase", "procps", "rsync"),
    *("python-is-python3", "python3", "python3-pip", "python3-venv"),
)

_RECIPE = 3
_HERE = Path(__file__).parent
_GUEST_MIRROR = Mirror("http://deb.debian.org/debian", "http://deb.debian.org/debian-security")
_APT_CONFIG = """
Dir::Etc::SourceList "/mnt/build.list";
Acquire::https::CAInfo "/mnt/certificates.pem";
Acquire::Languages "none";
Acquire::Retries "3";
APT::Install-Recommends "false";
APT::Sandbox::User "root";
Dpkg::Use-Pty "false";
Dpkg::Options { "--force-unsafe-io"; };
"""
_STEP = re.compile(r"torpor: (.*)|(Unpacking|Setting up) (\S+)|Get:\d+ \S+ \S+/\S+ \S+ (\S+) \S+ \S+ \[")


def ensure_base(cache: Path, progress: Progress | None = None) -> Artifact:
    return build_debian_image(cache, "base", BASE_PACKAGES, progress)


def build_debian_image(
    cache: Path, name: str, packages: Sequence[str], progress: Progress | None = None, *, script: str = ""
) -> Artifact:
    """A minimal Debian with `packages` and the user `user`. `script` runs last, in `sh -e`, as its root."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
        raise InvalidError(f"{name!r} cannot name an image; use letters, digits, '.', '_' and '-'")
    report = progress or silent
    key = key_for(f"image-{name}", _RECIPE, debian.machine().debian, sorted(packages), script)
    log_path = cache.absolute() / f"build-{name}.log"
    return ensure(cache, key, lambda work: _build(work, name, packages, script, report, log_path), report)


def _build(
    work: Path, name: str, packages: Sequence[str], script: str, progress: Progress, log_path: Path
) -> Path:
    host.try_user_namespaces()
    host.require_space(work, host.BUILD_BYTES)
    mirror = _unpack(work, progress)
    _write_inputs(work, mirror, script, progress)

    def show(line: str) -> None:
        print(line, file=log)
        if step := _STEP.match(line):
            progress(step[1] or (f"{step[2].lower()} {step[3]}" if step[2] else f"downloading {step[4]}"))

    tools = "/mnt/tools/usr"
    library = f"{tools}/lib/{debian.machine().triplet}/libfakeroot/libfakeroot-sysv.so"
    fakeroot = [f"{tools}/bin/fakeroot-sysv", "--lib", library, "--faked", f"{tools}/bin/faked-sysv", "--"]
    jail: list[str | Path] = [sys.executable, "-IS", _HERE / "jail.py", work]
    command = [*jail, "/bin/sh", *fakeroot, "/bin/sh", "-e", "/mnt/bootstrap.sh", *packages]
    with log_path.open("w", encoding="utf-8") as log:
        advice = f"the whole log is in {log_path}"
        run(f"build the image {name}", command, env=_environment(), on_line=show, advice=advice)
    return work / "image"


def _unpack(work: Path, progress: Progress) -> Mirror:
    tree = work / "tree"
    (work / "debs").mkdir()
    merged = ["bin", "sbin", "lib", *(["lib64"] if debian.machine().debian == "amd64" else [])]
    for folder in ("", "mnt", "usr", *(f"usr/{name}" for name in merged)):
        (tree / folder).mkdir()
        (tree / folder).chmod(0o755)
    for name in merged:
        (tree / name).symlink_to(f"usr/{name}")
    archive = debian.Archive(progress)
    first = [*archive.essential(), "apt", "mawk", "mount", "passwd", "tzdata", "usr-is-merged"]
    archive.unpack(archive.select(first, follow="."), tree, keep_in=work / "debs")
    archive.unpack(archive.select(["fakeroot", "libfakeroot", "erofs-utils"]), work / "tools")
    erofs.add_mount_points(tree)
    return archive.mirror


def _write_inputs(work: Path, mirror: Mirror, script: str, progress: Progress) -> None:
    """Write the build's scripts and settings.

    They stay outside the tree, except for two files that the build resets, so the image says nothing of the
    host.
    """
    try:
        download.fetch(f"{mirror.security_url}/dists/{debian.SUITE}-security/InRelease")
        sources = _sources(mirror)
    except SetupError:
        progress(f"building without security updates, which {mirror.security_url} does not serve")
        sources = _sources(mirror)[:1]
    pack = ["/mnt/tools/usr/bin/mkfs.erofs", *erofs.OPTIONS, "/mnt/image", "/mnt/tree"]
    (work / "build.list").write_text("".join(sources))
    (work / "guest.list").write_text("".join(_sources(_GUEST_MIRROR)))
    (work / "apt.conf").write_text(_APT_CONFIG)
    (work / "script.sh").write_text(script, encoding="utf-8")
    (work / "pack.sh").write_text(shlex.join(pack))
    shutil.copyfile(_HERE / "bootstrap.sh", work / "bootstrap.sh")
    if bundle := download.certificates():
        shutil.copyfile(bundle, work / "certificates.pem")
    for name in ("etc/resolv.conf", "etc/hosts"):
        source = Path("/", name)
        (work / "tree" / name).write_bytes(source.read_bytes() if source.exists() else b"")
        (work / "tree" / name).chmod(0o644)


def _sources(mirror: Mirror) -> list[str]:
    suite = debian.SUITE
    return [
        f"deb {mirror.url} {suite} main\n",
        f"deb {mirror.url} {suite}-updates main\n",
        f"deb {mirror.security_url} {suite}-security main\n",
    ]


def _environment() -> dict[str, str]:
    return {
        **{f"{scheme}_proxy": address for scheme, address in download.proxies().items()},
        "APT_CONFIG": "/mnt/apt.conf",
        "DEBIAN_FRONTEND": "noninteractive",
        # A real chown to an unmapped uid fails with EINVAL, which fakeroot does not expect.
        "FAKEROOTDONTTRYCHOWN": "1",
        "HOME": "/root",
        "LC_ALL": "C.UTF-8",
        "PATH": "/usr/sbin:/usr/bin",
        "PIP_CERT": "/mnt/certificates.pem",
    }
