"""An archive as a whole: where it is, and whether this host's settings fit it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from torpor.checkpoints.archive.bucket import Bucket, FolderBucket
from torpor.checkpoints.archive.chunk_store import ChunkStore
from torpor.checkpoints.archive.location import Location
from torpor.checkpoints.chunks import codec
from torpor.errors import DamagedError, InvalidError

MARKER = "torpor-archive.json"
VERSION = 1


def _open_bucket(location: Location) -> Bucket:
    if location.url.startswith("s3://"):
        from torpor.checkpoints.archive.s3 import S3

        return S3(location.url, patience=location.patience, timeout=location.timeout)
    return FolderBucket(Path(location.url.removeprefix("file://")))


class Archive:
    def __init__(self, location: Location, bucket: Bucket | None = None) -> None:
        self.location = location
        self.bucket = bucket or _open_bucket(location)
        self._key = bytes.fromhex(location.key) if location.key else None

    def check(self, *, writing: bool) -> None:
        """Refuse an archive that is newer, or encrypted otherwise than the settings say.

        A damaged marker stops no reader: every object is checked by itself.
        """
        try:
            marked = self.read_marker()
        except DamagedError as error:
            if writing or error.code != "archive_damaged":
                raise
            return
        if not marked and writing:
            marker = {"version": VERSION, "key_check": self._key_check()}
            self.bucket.put(MARKER, json.dumps(marker).encode())

    def _key_check(self) -> str | None:
        return codec.derive(self._key, "key check").hex() if self._key else None

    def read_marker(self) -> bool:
        raw = self.bucket.get(MARKER)
        if raw is None:
            return False
        where = f"the archive {self.location.url}"
        try:
            marker = json.loads(raw)
            if marker["version"] > VERSION:
                raise codec.newer(where, "archive", marker["version"], VERSION)
            found = marker["key_check"]
        except (ValueError, KeyError, TypeError):
            raise codec.damaged(f"{MARKER} in {where}", "delete it, and it will be written again") from None
        if found == self._key_check():
            return True
        if found is None:
            problem = "is not encrypted; unset TORPOR_ARCHIVE_ENCRYPT, or give TORPOR_ARCHIVE_URL a new place"
        elif self._key is None:
            problem = "is encrypted; set TORPOR_ARCHIVE_ENCRYPT=true"
        else:
            problem = "was encrypted with another key; set TORPOR_OPERATOR_KEY to that key"
        raise InvalidError(f"{where} {problem}", code="archive_key_mismatch")

    @contextmanager
    def chunk_store(self, project: str) -> Iterator[ChunkStore]:
        index_folder = Path(self.location.index_folder)
        with closing(
            ChunkStore(self.bucket, project, self._key, index_folder, self.location.transfers)
        ) as chunk_store:
            yield chunk_store
