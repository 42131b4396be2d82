"""All that a microVM is made of, from Debian, as one folder: a checkpoint restores only on the same one.

qemu-system-x86_64, qemu-img, lib/, firmware/    what runs on the host
vmlinux, initramfs                               what boots
system.erofs                                     the kernel's modules, and mke2fs
"""

from __future__ import annotations

import lzma
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from torpor.errors import SetupError
from torpor.toolchain import cpio, debian
from torpor.toolchain.cache import (
    Artifact,
    Effort,
    Progress,
    ensure,
    key_for,
    lookup,
    recall,
    remember,
    require_writable,
    silent,
)
from torpor.toolchain.process import run
from torpor.toolchain.programs import ensure_program

QEMU = "qemu-system-x86_64"
OLDEST = 10

_RECIPE = 2
# The suites that have a QEMU new enough, best first, each with the one that has its libraries.
_SUITES = {"trixie": "trixie", "bookworm-backports": "bookworm"}
_FIRMWARE = ("seabios/bios-256k.bin", "qemu/pvh.bin", "qemu/kvmvapic.bin")
_FIRST_MODULES = ("virtio_blk", "erofs")  # enough to mount the others
# Any edit to this script, even to a comment, makes a new build, into which former exports do not import.
_INIT = Path(__file__).with_name("initramfs.sh")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


@dataclass(frozen=True)
class _Packages:
    """What a build is made of: for each archive, its packages."""

    parts: list[tuple[debian.Archive, list[debian.Package]]]

    def key(self) -> str:
        versions = sorted((each["Package"], each["Version"]) for _, listed in self.parts for each in listed)
        return key_for("qemu", _RECIPE, _INIT.read_text(), versions)


def ensure_qemu(cache: Path, progress: Progress | None = None, effort: Effort = Effort.USUAL) -> Artifact:
    """The build that was made last, or with `Effort.UPGRADE` one of Debian's present packages."""
    if platform.machine() != "x86_64":
        message = f"microVMs need an x86-64 host, and this is {platform.machine()}; use the runtime gvisor"
        raise SetupError(message, code="unsupported_host")
    report, note = progress or silent, key_for("qemu", _RECIPE, _INIT.read_text())
    if effort is not Effort.UPGRADE and (found := lookup(cache, recall(cache, note).get("key", ""))):
        return found
    require_writable(cache, "qemu")
    try:
        packages = debian.from_first(list(_SUITES), lambda suite: _select(suite, report))
    except SetupError:  # with no mirror, the newest earlier build serves
        records = sorted(cache.glob("records/qemu-*.json"), key=lambda record: -record.stat().st_mtime)
        if effort is Effort.UPGRADE or not records or not (found := lookup(cache, records[0].stem)):
            raise
        return found
    made = ensure(cache, packages.key(), lambda work: _build(cache, packages, work, report), report)
    remember(cache, note, {"key": packages.key()})
    return made


def refuse_old(version: str) -> None:
    """Refuse a QEMU that is too old. `version` is what `qemu --version` prints."""
    found = re.search(r"version ((\d+)[\d.]*)", version)
    if found is None or int(found[2]) < OLDEST:
        raise SetupError(
            f"QEMU {found[1] if found else 'of an unknown version'} is too old: microVMs need {OLDEST}.0 "
            f"or later; set TORPOR_DEBIAN_MIRROR to a mirror with Debian 13, then "
            "run `torpor setup --runtime microvm`",
            code="qemu_too_old",
        )


def command(program: Path, name: str) -> list[str | Path]:
    """Run one of the folder's programs on the folder's own libraries."""
    return [program / "lib" / debian.machine().loader, "--library-path", program / "lib", program / name]


def _build(cache: Path, packages: _Packages, work: Path, progress: Progress) -> Path:
    tree, result = work / "tree", work / "qemu"
    for name in ("bin", "sbin", "lib"):  # the suites differ in whether they put these files under /usr
        (tree / "usr" / name).mkdir(parents=True)
        (tree / name).symlink_to(f"usr/{name}")
    for archive, listed in packages.parts:
        archive.unpack(listed, tree)
    progress("assembling QEMU")
    _copy_programs(tree, [f"usr/bin/{QEMU}", "usr/bin/qemu-img"], result)
    refuse_old(_output("run QEMU", [*command(result, QEMU), "--version"]))
    (result / "firmware").mkdir()
    for name in _FIRMWARE:
        shutil.copyfile(tree / "usr/share" / name, result / "firmware" / Path(name).name)
    progress("unpacking the kernel")
    _unpack_kernel(next(tree.glob("boot/vmlinuz-*")), result / "vmlinux")
    progress("building the initramfs")
    modules = _make_system(cache, tree, work / "system", result / "system.erofs")
    _make_initramfs(tree, modules, result / "initramfs")
    _open_up(result)
    return result


def _select(suite: str, progress: Progress) -> _Packages:
    own = debian.Archive(progress, suite)
    kernel = own.select(["linux-image-cloud-amd64"])[0]["Depends"].split()[0]
    programs = own.select(["qemu-system-x86", "qemu-utils"])
    libraries = {
        name for each in programs for name in re.findall(r"(?:^|, )(z?lib[\w.+-]+)", each["Depends"])
    }
    base = own if _SUITES[suite] == suite else debian.Archive(progress, _SUITES[suite])
    names = [*sorted(libraries), "busybox-static", "e2fsprogs", "kmod"]
    return _Packages(
        [
            (own, [*programs, *own.select(["qemu-system-data", "seabios", kernel])]),
            (base, base.select(names, follow="lib|zlib")),
        ]
    )


def _output(step: str, argv: list[str | Path]) -> str:
    lines: list[str] = []
    run(step, argv, env={}, on_line=lines.append)
    return "\n".join(lines)


def _copy_programs(tree: Path, programs: list[str], target: Path) -> None:
    """Copy programs out of the tree, with the libraries that they load and no others."""
    (target / "lib").mkdir(parents=True)
    folders = debian.library_folders(tree)
    names = {debian.machine().loader, "libgcc_s.so.1"}  # glibc loads libgcc_s by name when a thread exits
    for program in programs:
        shutil.copyfile(tree / program, target / Path(program).name)
        loader, *arguments = debian.command_in(tree, program)
        listed = _output(f"list the libraries of {program}", [loader, "--list", *arguments])
        names.update(re.findall(r"^(lib\S+) =>", listed, re.MULTILINE))
    for name in names:
        source = next((folder / name for folder in folders if (folder / name).exists()), None)
        if source is None:
            raise SetupError(f"Debian's packages of QEMU lack {name}; upgrade Torpor", code="build_failed")
        shutil.copyfile(source, target / "lib" / name)
    _open_up(target)


def _open_up(folder: Path) -> None:
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)


def _unpack_kernel(packed: Path, target: Path) -> None:
    """Extract the uncompressed kernel. QEMU enters that directly, which spares every boot a decompression."""
    import zstandard

    data = packed.read_bytes()
    # The boot protocol's header has the number of setup sectors, and the payload's offset after them.
    start = (data[0x1F1] + 1) * 512 + int.from_bytes(data[0x248:0x24C], "little")
    if not data.startswith(_ZSTD_MAGIC, start):
        raise SetupError(f"{packed.name} is not packed with zstd; upgrade Torpor", code="build_failed")
    target.write_bytes(zstandard.ZstdDecompressor().decompressobj().decompress(data[start:]))


def _make_system(cache: Path, tree: Path, system: Path, target: Path) -> Path:
    """Pack the kernel's modules and mke2fs into `target`. Returns the folder of the modules."""
    depmod = tree / "sbin/depmod"  # kmod goes by the name that it is called by
    depmod.unlink()
    shutil.copy(tree / "bin/kmod", depmod)
    version = next((tree / "lib/modules").iterdir()).name
    run(
        "index the kernel's modules",
        [*debian.command_in(tree, "usr/sbin/depmod"), "-b", tree, version],
        env={},
    )
    _copy_programs(tree, ["usr/sbin/mke2fs"], system)
    shutil.copyfile(tree / "etc/mke2fs.conf", system / "mke2fs.conf")
    (tree / "lib/modules").rename(system / "modules")
    _open_up(system)
    # The same bytes on every host, so that their checkpoints name the same program.
    fixed = ["--quiet", "--all-root", "-x-1", "-T0", "-U", "00000000-0000-0000-0000-000000000001"]
    run("pack the kernel's modules", [ensure_program(cache, "mkfs.erofs"), *fixed, target, system])
    return system / "modules" / version


def _make_initramfs(tree: Path, modules: Path, target: Path) -> None:
    needs = dict(line.split(":") for line in (modules / "modules.dep").read_text().splitlines())
    ordered: dict[str, None] = {}
    for name in _FIRST_MODULES:
        path = next(path for path in needs if path.endswith(f"/{name}.ko.xz"))
        ordered |= dict.fromkeys([*reversed(needs[path].split()), path])
    files = {"init": _INIT.read_bytes(), "bin/busybox": (tree / "bin/busybox").read_bytes()}
    for number, path in enumerate(ordered):
        files[f"first/{number:02}.ko"] = lzma.decompress((modules / path).read_bytes())
    with target.open("wb") as file:
        cpio.write(file, files.items())
