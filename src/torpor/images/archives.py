"""Reads an OCI layout, a `docker save` archive, a pulled image or a root tarball."""

from __future__ import annotations

import json
import platform
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torpor.errors import InvalidError
from torpor.images import layers
from torpor.images.layers import Budget
from torpor.images.recipe import HealthCheck, ImageConfig
from torpor.images.tree import Extent, Tree, split
from torpor.units import MIB

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())

_MAX_JSON = 4 * MIB
_MAX_LAYERS = 500
_MAX_NESTING = 4
_ELF_MACHINES = {
    3: "386",
    20: "ppc",
    21: "ppc64le",
    22: "s390x",
    40: "arm",
    62: "amd64",
    183: "arm64",
    243: "riscv64",
}
_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_TIMINGS = {
    "Interval": "interval",
    "Timeout": "timeout",
    "StartPeriod": "start_period",
    "StartInterval": "start_interval",
}
_MALFORMED = (KeyError, IndexError, TypeError, AttributeError, ValueError, OverflowError, RecursionError)

Blobs = Callable[[str], Extent]


def wrong_architecture(found: str) -> InvalidError:
    return InvalidError(
        f"the image is for {found[:200]}, and this host runs linux/{ARCHITECTURE}; "
        f"build or save it with --platform linux/{ARCHITECTURE}",
        code="wrong_architecture",
    )


def _invalid(reason: object) -> InvalidError:
    return InvalidError(f"this is not a usable image: {str(reason)[:300]}", code="archive_invalid")


def _json(extent: Extent) -> Any:
    if extent.size > _MAX_JSON:
        raise _invalid("a manifest is larger than 4 MiB")
    return json.loads(b"".join(extent.chunks()))


def _checked(extent: Extent, digest: str) -> Extent:
    if layers.sha256(extent.chunks()) != digest:
        raise layers.damaged(f"{digest[:19]} does not match its digest")
    return extent


def _hex(digest: str) -> str:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
        raise _invalid(f"{digest!r} is not a SHA-256 digest")
    return digest.removeprefix("sha256:")


def _platform(described: dict[str, Any]) -> str:
    return f"{described.get('os') or 'linux'}/{described.get('architecture') or ARCHITECTURE}"


def _flatten(described: Any, blobs: list[Extent], budget: Budget) -> tuple[Tree, ImageConfig]:
    if _platform(described) != f"linux/{ARCHITECTURE}":
        raise wrong_architecture(_platform(described))
    digests = described["rootfs"].get("diff_ids") or []
    if len(digests) != len(blobs) or len(blobs) > _MAX_LAYERS:
        raise _invalid(f"it has {len(blobs)} layers, lists {len(digests)}, and may have {_MAX_LAYERS}")
    tree = Tree()
    for blob, digest in zip(blobs, digests, strict=True):
        layers.apply(tree, _checked(layers.decompressed(blob, budget), digest), budget, verified=True)
    return tree, _settings(described.get("config") or {}, described.get("author") or None)


def _health_check(described: Any, shell: list[str]) -> HealthCheck | None:
    """Read Docker's form, in which times are nanoseconds and 0 means the default."""
    kind, *command = described.get("Test") or ["NONE"]
    if kind not in ("CMD", "CMD-SHELL") or not command:
        return None
    given = {name: (described.get(key) or 0) / 1e9 for key, name in _TIMINGS.items()}
    given["retries"] = described.get("Retries") or 0
    return HealthCheck(
        command=command if kind == "CMD" else [*shell, *command],
        **{name: value for name, value in given.items() if value > 0},
    )


def _settings(config: Any, author: str | None) -> ImageConfig:
    user = config.get("User") or "root"
    given = {"shell": config.get("Shell"), "cmd": config.get("Cmd"), "entrypoint": config.get("Entrypoint")}
    return ImageConfig(
        env=dict(entry.split("=", 1) for entry in config.get("Env") or [] if "=" in entry),
        workdir="/" + (config.get("WorkingDir") or "").lstrip("/"),
        user=user,
        build_user=user,
        labels=config.get("Labels") or {},
        ports=sorted(config.get("ExposedPorts") or {}),
        volumes=sorted(filter(None, config.get("Volumes") or {})),
        healthcheck=_health_check(config.get("Healthcheck") or {}, given["shell"] or ImageConfig().shell),
        stop_signal=config.get("StopSignal") or None,
        maintainer=author,
        **{key: value for key, value in given.items() if value},
    )


def _from_manifest(manifest: Any, blob: Blobs, budget: Budget) -> tuple[Tree, ImageConfig]:
    if "config" not in manifest:
        raise _invalid("its manifest is of Docker's first schema; push it again with a current tool")
    described = _json(_checked(blob(manifest["config"]["digest"]), manifest["config"]["digest"]))
    if "rootfs" not in described:
        raise _invalid("it is an artifact, not a container image")
    return _flatten(described, [blob(layer["digest"]) for layer in manifest.get("layers") or []], budget)


def _choose(candidates: list[tuple[list[str], Any]], tag: str | None) -> Any:
    """The one image that `tag` names, from pairs of an image's names and the image."""
    names = ", ".join(name for known, _ in candidates for name in known)[:500] or "no names"
    if tag:
        wanted = {tag, f"{tag}:latest"}
        candidates = [
            (known, image)
            for known, image in candidates
            if any(name == one or name.endswith(f"/{one}") for name in known for one in wanted)
        ]
    if not candidates:
        raise InvalidError(f"the archive holds no image {tag or ''} (it has {names})", code="image_not_found")
    if len(candidates) > 1:
        raise InvalidError(
            f"the archive holds several images ({names}); choose one with tag", code="archive_ambiguous"
        )
    return candidates[0][1]


def _from_layout(index: Any, blob: Blobs, tag: str | None, budget: Budget) -> tuple[Tree, ImageConfig]:
    for _ in range(_MAX_NESTING):
        platforms = {entry["digest"]: _platform(entry.get("platform") or {}) for entry in index["manifests"]}
        names: dict[str, list[str]] = {}
        for entry in index["manifests"]:
            if platforms[entry["digest"]] == f"linux/{ARCHITECTURE}":
                notes = entry.get("annotations") or {}
                names.setdefault(entry["digest"], []).extend(notes[key] for key in _NAMES if key in notes)
        if platforms and not names:
            raise wrong_architecture(", ".join(sorted(set(platforms.values()))))
        digest = _choose([(known, digest) for digest, known in names.items()], tag)
        index, tag = _json(_checked(blob(digest), digest)), None
        if "manifests" not in index:
            return _from_manifest(index, blob, budget)
    raise _invalid("its indexes are nested too deeply")


def _check_programs(tree: Tree) -> None:
    """Refuse a root tarball for another architecture. It states none, so its shell's ELF header decides."""
    node = tree.find(split("/bin/sh"))
    head = next(node.chunks(), b"") if node else b""
    if head.startswith(b"\x7fELF") and len(head) >= 20:
        found = _ELF_MACHINES.get(int.from_bytes(head[18:20], "little" if head[5] == 1 else "big"), "unknown")
        if found != ARCHITECTURE:
            raise wrong_architecture(f"linux/{found}")


def from_archive(path: Path, tag: str | None, budget: Budget) -> tuple[Tree, ImageConfig]:
    extent = layers.decompressed(layers.whole(path), budget)
    if not layers.is_tar(extent):
        raise _invalid("it is not a tar archive; give an OCI layout, `docker save` output or a root tarball")
    outer = Tree()
    layers.apply(outer, extent, budget, whiteouts=False)
    budget.contents = 0  # layers are counted as they are unpacked
    if len(tops := list(outer.root.children.values())) == 1 and b"oci-layout" in tops[0].children:
        outer = Tree(tops[0])

    def file(name: str) -> Extent:
        node = outer.find(split(name))
        if node is None or not stat.S_ISREG(node.mode):
            raise layers.damaged(f"it lacks {name[:100]!r}")
        return node.data if isinstance(node.data, Extent) else Extent(path, 0, 0)

    top = outer.root.children
    try:
        if b"manifest.json" in top and not top.keys() & {b"bin", b"usr", b"etc"}:
            listed = _json(file("manifest.json"))
            if isinstance(listed, list):
                image = _choose([(entry.get("RepoTags") or [], entry) for entry in listed], tag)
                return _flatten(
                    _json(file(image["Config"])), [file(name) for name in image["Layers"]], budget
                )
        if b"oci-layout" in top:
            index = _json(file("index.json"))
            return _from_layout(index, lambda digest: file(f"blobs/sha256/{_hex(digest)}"), tag, budget)
    except _MALFORMED as error:
        raise _invalid(f"its manifest is malformed ({error!r})") from error
    _check_programs(outer)
    return outer, ImageConfig()


def from_pulled(folder: Path, budget: Budget) -> tuple[Tree, ImageConfig]:
    """Read what skopeo's `dir:` transport wrote."""
    try:
        manifest = _json(layers.whole(folder / "manifest.json"))
        return _from_manifest(manifest, lambda digest: layers.whole(folder / _hex(digest)), budget)
    except (*_MALFORMED, FileNotFoundError) as error:
        raise _invalid(f"its manifest is malformed ({error!r})") from error
