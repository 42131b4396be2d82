"""Where an archive is."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Location:
    """An archive's address and the settings needed to open it. It is sent to a worker as JSON."""

    url: str
    """`s3://BUCKET/PREFIX`, or `file://` and a path as it is."""
    index_folder: str
    key: str | None = field(default=None, repr=False)
    """The operator's key in hex, if the archive is encrypted."""
    transfers: int = 4
    patience: float = 30
    """TORPOR_ARCHIVE_PATIENCE: the seconds for which a failing request is retried."""
    timeout: float = 120
    """The seconds that one request may take."""
