"""Keeps the registry logins of the daemon's user from a skopeo that pulls for somebody else.

No option does that: whatever `--authfile` says, skopeo goes on to Docker's files and to credential helpers,
and `--no-creds` does not cover mirrors.
"""

from __future__ import annotations

import os
from pathlib import Path

from torpor.images.mirrors import with_mirrors

_SETTINGS = ".config/containers"
_SHARED = ("policy.json", "registries.conf", "registries.d", "registries.conf.d/*.conf")
_CERTIFICATES = (Path("/etc/containers/certs.d"), Path("/etc/docker/certs.d"))
_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "TMPDIR", "CONTAINERS_REGISTRIES_CONF")


def without_logins(home: Path, reference: str) -> tuple[list[str], dict[str, str]]:
    """Fill a new `home` with the user's mirrors, policy and authorities, but no logins.

    Returns skopeo's options and environment. Blocks.
    """
    own, copy = Path.home() / _SETTINGS, home / _SETTINGS
    (copy / "registries.conf.d").mkdir(parents=True)
    for path in (path for pattern in _SHARED for path in own.glob(pattern)):
        (copy / path.relative_to(own)).symlink_to(path)
    # The last file by name has the last word.
    (copy / "registries.conf.d/~torpor.conf").write_text('credential-helpers = ["containers-auth.json"]\n')
    (certificates := home / "certificates").mkdir()
    # A client certificate, `*.cert` with `*.key`, is a login too.
    folders, registries = (own / "certs.d", *_CERTIFICATES), with_mirrors(reference)
    found = (path for folder in folders for each in registries for path in (folder / each).glob("*.crt"))
    for number, path in enumerate(found):
        (certificates / f"{number}.crt").symlink_to(path)
    env = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return [f"--src-cert-dir={certificates}"], env | {"HOME": str(home)}
