"""Opens the place where backups are kept, and reads their descriptions. Everything here blocks."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ValidationError

from torpor.checkpoints.archive import manifests
from torpor.checkpoints.archive.chunk_store import ChunkStore
from torpor.checkpoints.archive.location import Location
from torpor.checkpoints.archive.manifests import Manifest
from torpor.checkpoints.archive.store import Archive
from torpor.checkpoints.chunks import codec
from torpor.errors import DamagedError, InvalidError, UnavailableError
from torpor.features.storage.settings import StorageSettings, normalise_url

VERSION = 1
HOME = "home"  # the label of the records, the key and the journal's files; an artifact's is its digest

_STORE_NAME = "torpor-backups"
_NAME = r"\d{8}T\d{6}Z-\d+"
# The chunk store's errors speak of the archive and its settings.
_REWORDED = {
    r" \(TORPOR_ARCHIVE_URL\)|; run `torpor verify`": "",
    "TORPOR_ARCHIVE_URL": "the backup's location",
}
_REWORDED |= {"the archive": "the backup", r"^checkpoint (?=\d{8}T)": "backup "}


class About(BaseModel):
    version: int = VERSION
    home: str  # the first run in its records, which a repair or a restore keeps
    key_check: str
    key_in_home: bool = False  # as a file, and not only in the daemon's settings
    problems: list[str]


def checkpoint_label(digest: str) -> str:
    return f"checkpoint-{digest}"


def volume_label(volume_id: str) -> str:
    return f"volume-{volume_id}"


def key_check(key: bytes) -> str:
    return codec.derive(key, "backup key check").hex()


def url_of(text: str) -> str:
    try:
        return normalise_url(text if "://" in text or not text else str(Path(text).expanduser().resolve()))
    except ValueError:
        raise InvalidError(f"{text[:200]!r} is neither a folder nor s3://BUCKET/PREFIX") from None


def folder_of(url: str) -> Path | None:
    return Path(url.removeprefix("file://")).resolve() if url.startswith("file://") else None


def reword(message: str) -> str:
    for pattern, replacement in _REWORDED.items():
        message = re.sub(pattern, replacement, message)
    return message


@contextlib.contextmanager
def backup_errors() -> Iterator[None]:
    try:
        yield
    except (DamagedError, InvalidError, UnavailableError) as error:
        message = reword(error.message)
        if error.code in ("archive_damaged", "archive_missing"):
            raise DamagedError(message, code="backup_damaged") from error
        if error.code in ("archive_unavailable", "archive_full"):
            raise UnavailableError(message, code="backup_unavailable") from error
        if error.code in ("archive_refused", "invalid_setting"):
            raise InvalidError(message, code="backup_refused") from error
        raise


@contextlib.contextmanager
def opened(url: str, key: bytes | None, *, encrypt: bool | None = None) -> Iterator[ChunkStore]:
    """Open the chunk store at `url`. A writer says whether to `encrypt`; a reader goes by what is there."""
    settings = StorageSettings.load()
    with tempfile.TemporaryDirectory(prefix="torpor-index-") as index:

        def archive(key: bytes | None) -> Archive:
            own = key.hex() if key else None
            return Archive(Location(url, index, own, settings.archive_transfers, settings.archive_patience))

        with backup_errors():
            keys = [None, key] if encrypt is None else [key if encrypt else None]
            found = next(
                (each for each in map(archive, keys) if _fits(each, writing=encrypt is not None)), None
            )
        if found is None:
            raise _wrong_key(url, encrypt)
        with found.chunk_store(_STORE_NAME) as chunk_store:
            yield chunk_store


def _fits(archive: Archive, *, writing: bool) -> bool:
    try:
        archive.check(writing=writing)
    except InvalidError as error:
        if error.code != "archive_key_mismatch":
            raise
        return False
    return True


def _wrong_key(url: str, encrypt: bool | None) -> InvalidError:
    problem = {
        None: "is encrypted; set TORPOR_OPERATOR_KEY to the key of the host that wrote it",
        False: "is encrypted; pass --encrypt, or choose another place",
        True: "is not encrypted with this host's key; choose another place",
    }[encrypt]
    return InvalidError(f"{url} {problem}", code="backup_key_mismatch")


def names(chunk_store: ChunkStore) -> list[str]:
    """The backups' names, oldest first.

    They sort by the number at their end, so a clock step does no harm.
    """
    return sorted(chunk_store.names("manifests", _NAME), key=number_of)


def number_of(name: str) -> int:
    return int(name.rpartition("-")[2])


def read(chunk_store: ChunkStore, name: str) -> tuple[Manifest, About]:
    if (manifest := manifests.read(chunk_store, name)) is None:
        raise codec.damaged(f"backup {name}", "it has just been deleted")
    if isinstance(version := manifest.about.get("version"), int) and version > VERSION:
        raise codec.newer(f"backup {name}", "backup", version, VERSION)
    try:
        return manifest, About.model_validate(manifest.about)
    except ValidationError:
        raise codec.damaged(f"backup {name}", "its description cannot be read") from None
