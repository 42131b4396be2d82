"""Settings for where the archive is, when checkpoints move into it, and how long they are kept."""

from __future__ import annotations

import re
from pathlib import Path
from urllib.parse import unquote

from pydantic import Field, field_validator

from torpor.checkpoints.archive.location import Location
from torpor.settings import Duration, Section, Size

# In a restored home: the folder below TORPOR_ARCHIVE_URL that it uses. Its checkpoints have the same ids as
# those of the home that was backed up, so in one place each would collect what the other needs.
OWN_ARCHIVE = "archive.folder"

_DAY = 86400


def normalise_url(url: str) -> str:
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower() == "s3" and re.fullmatch(r"[\w.-]+(/[\w.=-]+)*/?", rest, re.ASCII):
        return f"s3://{rest.rstrip('/')}"
    path = scheme if "://" not in url else rest.removeprefix("localhost") if scheme.lower() == "file" else ""
    if path.startswith("/") and "\0" not in unquote(path):
        return f"file://{unquote(path) if '://' in url else path}"
    raise ValueError("write s3://BUCKET/PREFIX, or file:// and an absolute path")


class StorageSettings(Section):
    archive_url: str | None = None
    archive_encrypt: bool = False
    archive_transfers: int = Field(default=4, ge=1, le=32)  # requests at once, for each checkpoint
    archive_patience: Duration = 30  # how long a failing request is tried again
    disk_tier_time: Duration = _DAY
    disk_tier_size: Size | None = None
    disk_tier_min_free: Size = 1 << 30
    resting_retention: Duration | None = Field(default=None, gt=0)
    checkpoint_retention: Duration | None = Field(default=None, gt=0)
    gc_delay: Duration = _DAY

    @field_validator("archive_url")
    @classmethod
    def _normalised(cls, url: str | None) -> str | None:
        return None if url is None else normalise_url(url)

    def location(self, home: Path, operator_key: bytes) -> Location:
        url = self.archive_url
        if url is not None and (home / OWN_ARCHIVE).exists():
            url = f"{url.rstrip('/')}/{(home / OWN_ARCHIVE).read_text().strip()}"
        return Location(
            url=url or f"file://{home / 'archive'}",
            index_folder=str(home / "archive-index"),
            key=operator_key.hex() if self.archive_encrypt else None,
            transfers=self.archive_transfers,
            patience=self.archive_patience,
        )
