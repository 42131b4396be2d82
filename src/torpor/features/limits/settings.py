"""Settings for each guest's processes and for the host's memory."""

from __future__ import annotations

from pydantic import Field

from torpor.settings import Section, Size
from torpor.units import MIB


class LimitSettings(Section):
    max_processes: int = Field(default=512, ge=16, le=1 << 16)  # for each user of a sandbox; threads count
    memory_budget: Size | None = None  # the most RAM that all guests together may be measured to hold
    memory_reserve: Size = 256 * MIB  # what stays available to the rest of the host
