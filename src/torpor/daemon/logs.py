"""The daemon's log: a JSON object on each line, or plain text for a terminal."""

from __future__ import annotations

import datetime
import json
import logging
import logging.handlers
import sys
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator

from torpor.settings import Section

_LOWER = BeforeValidator(lambda value: str(value).strip().lower())
# A log record's other attributes came through `extra=`.
_USUAL = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class LogSettings(Section):
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _LOWER] = "info"
    log_format: Annotated[Literal["auto", "json", "text"], _LOWER] = "auto"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _USUAL},
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure(path: Path | None) -> None:
    """Log to the file, or with none to standard error."""
    settings = LogSettings.load()
    handler: logging.Handler = logging.StreamHandler()
    if path is not None:
        handler = logging.handlers.RotatingFileHandler(path, maxBytes=16 << 20, backupCount=1)
    plain = settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())
    handler.setFormatter(
        logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s") if plain else _Json()
    )
    # Libraries stay at warnings: below that they log addresses, which may hold tokens.
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("torpor").setLevel(settings.log_level.upper())
