"""The base class of features."""

from __future__ import annotations

from torpor.core.hooks import Hooks
from torpor.core.host import Host


class Feature(Hooks):
    """A part of the daemon that joins the lifecycle through hooks. `features.registry` lists them all."""

    def __init__(self, host: Host) -> None:
        self.host = host
