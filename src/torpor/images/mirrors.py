"""The mirrors that the host's `registries.conf` gives a registry. skopeo chooses among them itself."""

from __future__ import annotations

import contextlib
import os
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path


def _files() -> list[Path]:
    """The configuration files.

    As in containers-registries.conf.d(5), a user's own main file hides the system's.
    """
    own = Path.home() / ".config/containers"
    folders = [own] if os.path.exists(own / "registries.conf") else [Path("/etc/containers"), own]
    main = os.environ.get("CONTAINERS_REGISTRIES_CONF") or folders[0] / "registries.conf"
    return [Path(main), *(path for folder in folders for path in folder.glob("registries.conf.d/*.conf"))]


def with_mirrors(reference: str) -> list[str]:
    """The registry of a normalised reference, and those that may stand in for it, as `host[:port]`.

    It blocks.
    """
    locations = [reference]
    registry = reference.partition("/")[0]
    for path in _files():
        # A bad file is skipped here, since skopeo will report it.
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, KeyError):
            for entry in tomllib.loads(path.read_text()).get("registry", []):
                if fnmatchcase(registry, (entry.get("prefix") or entry["location"]).partition("/")[0]):
                    locations += [each.get("location") for each in (entry, *entry.get("mirror", []))]
    return list(dict.fromkeys(each.partition("/")[0] for each in locations if each and isinstance(each, str)))
