"""The list of runtimes."""

from __future__ import annotations

from torpor.runtime.gvisor import Gvisor
from torpor.runtime.microvm import Microvm

RUNTIMES = (Gvisor, Microvm)
