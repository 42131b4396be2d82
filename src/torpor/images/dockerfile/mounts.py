"""The options of `RUN --mount`, as Docker's reference gives them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable

from torpor.errors import InvalidError
from torpor.images.steps import Files, InStage, Mount
from torpor.units import parse_size

_SYNONYMS = {"src": "source", "dst": "target", "destination": "target", "readonly": "ro", "readwrite": "rw"}
_OWNED = ("id", "uid", "gid", "mode")
_OPTIONS = {
    "bind": ("source", "from"),
    "cache": ("source", "from", "sharing", *_OWNED),
    "tmpfs": ("size",),
    "secret": ("source", "env", "required", *_OWNED),
    "ssh": ("required", *_OWNED),
}


def _switch(options: dict[str, str], name: str, default: bool = False) -> bool:
    if (value := options.get(name, str(default)).lower()) not in ("true", "t", "1", "false", "f", "0"):
        raise ValueError(f"a mount's {name} is true or false")
    return value[0] in "t1"


def _number(options: dict[str, str], name: str, default: int = 0) -> int:
    octal = name == "mode"
    if name in options and not re.fullmatch("0*[0-7]{1,4}" if octal else "[0-9]{1,10}", options[name]):
        raise ValueError(f"a mount's {name} is {'an octal' if octal else 'a'} number")
    return int(options[name], 8 if octal else 10) if name in options else default


def _size(text: str) -> int:
    try:
        return parse_size(text, unit=1)
    except InvalidError as error:
        raise ValueError(error.message) from None


def read(given: dict[str, str], workdir: str, context: Callable[[], Files]) -> Mount | None:
    """One mount. None for an SSH agent, which Docker too leaves out when the build has none."""
    options = {_SYNONYMS.get(name, name): value for name, value in given.items()}
    if (kind := options.pop("type", "bind").lower()) not in _OPTIONS:
        raise ValueError(f"a mount's type is one of {', '.join(_OPTIONS)}")
    if unknown := options.keys() - {"target", "ro", "rw", *_OPTIONS[kind]}:
        raise ValueError(f"a mount of the type {kind} has no option {min(unknown)[:40]!r}")
    if (sharing := options.get("sharing", "shared").lower()) not in ("shared", "private", "locked"):
        raise ValueError("a mount's sharing is shared, private or locked")
    if kind == "ssh":
        if _switch(options, "required"):
            raise ValueError("a build has no SSH agent; pass a key with --mount=type=secret")
        return None
    target, name = options.get("target", ""), options.get("id", "")
    if kind == "secret":
        if not (name := options.pop("source", "") or name or posixpath.basename(target)):
            raise ValueError("give the secret's id")
        target = target or ("" if "env" in options else f"/run/secrets/{posixpath.basename(name)}")
    elif not target:
        raise ValueError("give the mount's target")
    if target and (target := "/" + posixpath.normpath(posixpath.join(workdir, target)).lstrip("/")) == "/":
        raise ValueError("nothing can be mounted at /")
    files = InStage(name=options["from"]) if options.get("from") else context() if kind == "bind" else None
    return Mount.model_validate(
        {
            "kind": kind,
            "target": target,
            "files": files,
            "source": options.get("source") or ".",
            "id": name or target,
            "read_only": _switch(options, "ro", not _switch(options, "rw", kind in ("cache", "tmpfs"))),
            "locked": sharing == "locked",
            "uid": _number(options, "uid"),
            "gid": _number(options, "gid"),
            "mode": _number(options, "mode", 0o400 if kind == "secret" else 0o755),
            "size": _size(options.get("size", "0")),
            "variable": (options["env"] or name) if "env" in options else None,
            "required": _switch(options, "required"),
        }
    )
