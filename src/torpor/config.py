"""Where settings come from: `TORPOR_*` variables first, then `config.toml`.

Clients need only the few values here, so this module keeps to the standard library. The daemon's
typed settings are in `torpor.settings`.
"""

from __future__ import annotations

import codecs
import errno
import os
import tomllib
from pathlib import Path
from typing import Any

from torpor.errors import InvalidError, SetupError

_MAX_FILE_BYTES = 1 << 20


def xdg_folder(variable: str, fallback: str) -> Path:
    value = os.environ.get(variable, "")
    return Path(value) if os.path.isabs(value) else Path.home() / fallback


def config_file() -> Path:
    return xdg_folder("XDG_CONFIG_HOME", ".config") / "torpor" / "config.toml"


def file_values() -> dict[str, Any]:
    """The file's keys in lower case. `home`, `HOME` and `TORPOR_HOME` are the same key."""
    path = config_file()
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
        if len(raw) > _MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
        table = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidError(f"cannot read {path}: {error}", code="invalid_setting") from error
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_").removeprefix("torpor_")
        if name in values:
            raise InvalidError(f"{path} sets {name} twice; remove one", code="invalid_setting")
        values[name] = value
    return values


def text(name: str) -> str | None:
    """One setting that holds text. An empty value counts as unset."""
    value = os.environ.get(f"TORPOR_{name.upper()}") or file_values().get(name)
    if value is not None and not isinstance(value, str):
        raise InvalidError(f"{name} in {config_file()} must be text in quotes", code="invalid_setting")
    return value or None


def _folder(name: str, default: Path) -> Path:
    value = text(name)
    if value is None:
        return default
    # The daemon and its clients have different working folders, so the file cannot mean either one.
    base = Path() if os.environ.get(f"TORPOR_{name.upper()}") else config_file().parent
    return (base / Path(value).expanduser()).resolve()


def home() -> Path:
    return _folder("home", xdg_folder("XDG_DATA_HOME", ".local/share") / "torpor")


def ensure_home(path: Path) -> Path:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(path, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        message = f"cannot use {path} ({error.strerror}); set TORPOR_HOME to a folder that you can write"
        raise SetupError(message, code="home_unusable") from error
    return path


def cache() -> Path:
    return _folder("cache", xdg_folder("XDG_CACHE_HOME", ".cache") / "torpor")
