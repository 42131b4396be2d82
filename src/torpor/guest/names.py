"""The synthetic address of each name that the guest has looked up. It is here to be in every checkpoint."""

from __future__ import annotations

import zlib
from collections import OrderedDict

_ADDRESSES = 1 << 17  # 198.18.0.0/15


class NameTable:
    def __init__(self, limit: int = 16384) -> None:
        self._limit = limit
        self._names: OrderedDict[str, str] = OrderedDict()  # by address, the least recently used first
        self._addresses: dict[str, str] = {}

    def address_of(self, name: str) -> str:
        # Starting from a hash gives a name the same address after a fresh boot, barring a collision.
        number = zlib.crc32(name.encode())
        while name not in self._addresses:
            number = (number + 1) % _ADDRESSES
            address = f"198.{18 + (number >> 16)}.{number >> 8 & 255}.{number & 255}"
            if address not in self._names and number & 255 not in (0, 255):
                self._names[address], self._addresses[name] = name, address
        self._names.move_to_end(self._addresses[name])
        if len(self._names) > self._limit:
            del self._addresses[self._names.popitem(last=False)[1]]
        return self._addresses[name]

    def name_of(self, address: str) -> str | None:
        if address in self._names:
            self._names.move_to_end(address)
        return self._names.get(address)
