"""Image references in Docker's form, such as `python:3.12` or `ghcr.io/owner/name@sha256:…`."""

from __future__ import annotations

import re

from torpor.errors import InvalidError

_REFERENCE = re.compile(
    r"(?:(?P<host>(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?|[\w-]+:[0-9]{1,5})/)?"
    r"(?P<path>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*)"
    r"(?P<tag>:\w[\w.-]{0,127})?(?P<digest>@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_HUB = "docker.io"
_MAX_LENGTH = 500


def _match(reference: str) -> re.Match[str] | None:
    return _REFERENCE.fullmatch(reference) if len(reference) < _MAX_LENGTH else None


def is_reference(text: str) -> bool:
    return _match(text) is not None


def _repository(match: re.Match[str]) -> str:
    host, path = (match["host"] or _HUB).lower(), match["path"]
    if host in (_HUB, f"index.{_HUB}"):
        return f"{_HUB}/{'' if '/' in path else 'library/'}{path}"
    return f"{host}/{path}"


def registry_of(reference: str) -> str | None:
    return _repository(match).partition("/")[0] if (match := _match(reference)) else None


def normalise(reference: str) -> str:
    """The full form of a reference: `python:3.12` becomes `docker.io/library/python:3.12`."""
    if (match := _match(reference.strip().removeprefix("docker://"))) is None:
        raise InvalidError(
            f"{reference[:100]!r} is not an image reference; write a form such as python:3.12 or "
            "ghcr.io/owner/name:tag, with the name in lower case",
            code="invalid_reference",
        )
    return _repository(match) + (match["digest"] or match["tag"] or ":latest")


def spellings(reference: str) -> list[str]:
    """The names that mean the same as a reference, beginning with its own."""
    if (match := _match(reference)) is None:
        return [reference]
    names = [full := _repository(match)]
    if full.startswith(f"{_HUB}/"):
        short = (path := full.removeprefix(f"{_HUB}/")).removeprefix("library/")
        forms = (short, path, f"{_HUB}/{short}")
        names += [form for form in forms if (same := _match(form)) and _repository(same) == full]
    tag, digest = match["tag"] or "", match["digest"] or ""
    endings = [tag + digest, digest] if digest else ["", ":latest"] if tag in ("", ":latest") else [tag]
    return list(dict.fromkeys([reference, *(name + ending for name in names for ending in endings)]))


def stem(name: str) -> str:
    """An image's name without its tag and digest. A port belongs to the name."""
    folder, slash, last = name.rpartition("/")
    return folder + slash + re.split("[:@]", last)[0]
