"""Where settings come from: `TORPOR_*` variables first, then `config.toml`.

Clients need only the few values here, so this module keeps to the standard library. The daemon's
typed settings are in `torpor.settings`.
"""

from __future__ import annotations

import errno
import os
import tomllib
from collections.abc import Mapping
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
        table = _parse(raw.decode("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = f"cannot read {path}: line {line} is not UTF-8; save the file as UTF-8"
        raise InvalidError(message, code="invalid_setting") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidError(f"cannot read {path}: {error}", code="invalid_setting") from error
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_").removeprefix("torpor_")
        if name in values:
            raise InvalidError(f"{path} sets {name} twice; remove one", code="invalid_setting")
        if isinstance(value, dict):
            message = (
                f"{path} has the table {key[:80]!r}; write each setting as name = value, under no [heading]"
            )
            raise InvalidError(message, code="invalid_setting")
        if any(
            "\0" in each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)
        ):
            raise InvalidError(
                f"{key[:80]!r} in {path} holds a NUL (\\u0000); remove it", code="invalid_setting"
            )
        values[name] = value
    return values


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        from torpor.toml_errors import explain

        raise ValueError(explain(text, error)) from None


def text(name: str) -> str | None:
    """One setting that holds text. An empty value counts as unset."""
    value = os.environ.get(f"TORPOR_{name.upper()}") or file_values().get(name)
    if value is not None and not isinstance(value, str):
        raise InvalidError(f"{name} in {config_file()} must be text in quotes", code="invalid_setting")
    return value or None


def path_of(name: str, value: str | Path) -> Path:
    """The absolute path that a setting's value stands for."""
    # The daemon and its clients have different working folders, so the file cannot mean either one.
    base = Path() if os.environ.get(f"TORPOR_{name.upper()}") else config_file().parent
    try:
        os.fsencode(value)
        return (base / Path(value).expanduser()).absolute()
    except RuntimeError:
        reason = "is in the home of an unknown user; your own is ~/"
    except UnicodeEncodeError:
        reason = "cannot be spelt in this locale; set LANG=C.UTF-8"
    raise InvalidError(
        f"bad setting TORPOR_{name.upper()}: {str(value)[:200]!r} {reason}", code="invalid_setting"
    )


def runsc_variables() -> dict[str, str]:
    """The choice of gVisor's build, as variables for a daemon that gets none of the other settings."""
    found = {name: value for name in ("runsc", "runsc_mirror") if (value := text(name))}
    if "/" in found.get("runsc", ""):
        found["runsc"] = str(path_of("runsc", found["runsc"]))
    return {f"TORPOR_{name.upper()}": value for name, value in found.items()}


def with_absolute_paths(env: Mapping[str, str]) -> dict[str, str]:
    """The variables, with their paths made to mean the same to a daemon in another working folder."""
    names = {"TORPOR_TLS_CERT", "TORPOR_TLS_KEY"}
    if "/" in env.get("TORPOR_RUNSC", ""):
        names.add("TORPOR_RUNSC")
    paths = {name: os.path.abspath(os.path.expanduser(env[name])) for name in names if env.get(name)}
    if "PYTHONPATH" in env:
        paths["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep)))
    return {**env, **paths}


def _folder(name: str, default: Path) -> Path:
    value = text(name)
    return default if value is None else Path(os.path.realpath(path_of(name, value)))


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
