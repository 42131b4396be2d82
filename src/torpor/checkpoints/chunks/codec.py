"""How bytes are named, compressed, encrypted and framed."""

from __future__ import annotations

import os
import struct
import threading
from typing import TypeVar

import zstandard
from blake3 import blake3

from torpor.checkpoints.chunks.chunker import MAX_CHUNK
from torpor.errors import DamagedError

# Every version keeps this frame, so that a newer object can be told from a damaged one.
_FRAME = struct.Struct("<16sHI")
_CHECK_BYTES = 16
FRAME_BYTES = _FRAME.size + _CHECK_BYTES
_NONCE_BYTES = 12
_LEVEL = 1

Bytes = TypeVar("Bytes", bytes, memoryview)


class Compressed(bytes):
    """A chunk in the form that a pack holds, but not encrypted. It moves between packs as it is."""


def damaged(what: str, problem: str) -> DamagedError:
    return DamagedError(f"{what} is damaged: {problem}", code="archive_damaged")


def newer(what: str, kind: str, version: int, known: int) -> DamagedError:
    return DamagedError(
        f"{what} is in {kind} format version {version}, and this Torpor reads up to version {known}; "
        "upgrade Torpor",
        code="format_too_new",
    )


def _magic(kind: str) -> bytes:
    return f"torpor-{kind}".encode().ljust(16, b"\0")


def frame(kind: str, version: int, body: bytes) -> bytes:
    head = _FRAME.pack(_magic(kind), version, len(body))
    return head + blake3(head + body).digest(_CHECK_BYTES) + body


def framed_length(kind: str, data: bytes) -> int | None:
    """The length of the frame that `data` begins, or None if it begins no frame of this kind."""
    if len(data) < FRAME_BYTES or not data.startswith(_magic(kind)):
        return None
    return FRAME_BYTES + int(_FRAME.unpack_from(data)[2])


def unframe(kind: str, known: int, data: bytes, what: str) -> bytes:
    length = framed_length(kind, data)
    if length is None:
        raise damaged(what, f"it does not begin like a {kind}")
    head, body = data[: _FRAME.size], data[FRAME_BYTES:length]
    if len(data) != length or blake3(head + body).digest(_CHECK_BYTES) != data[_FRAME.size : FRAME_BYTES]:
        raise damaged(what, "its checksum is wrong")
    if (version := _FRAME.unpack(head)[1]) > known:
        raise newer(what, kind, version, known)
    return body


def derive(key: bytes, purpose: str) -> bytes:
    return blake3(key, derive_key_context=f"torpor archive 1 {purpose}").digest()


class Codec:
    """One project's encoding. With a key even the chunks' names say nothing of their content."""

    def __init__(self, key: bytes | None, project: str) -> None:
        self._threads = threading.local()
        self._naming_key = self._cipher = None
        if key is not None:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

            self._naming_key = derive(key + project.encode(), "names")
            self._cipher = AESGCM(derive(key + project.encode(), "content"))

    @property
    def is_keyed(self) -> bool:
        return self._cipher is not None

    def name(self, chunk: bytes) -> bytes:
        return (blake3(chunk, key=self._naming_key) if self._naming_key else blake3(chunk)).digest()

    def seal(self, data: bytes, place: bytes) -> bytes:
        """Encrypt, if there is a key.

        `place` binds the bytes to where they belong, so two objects cannot be swapped.
        """
        if self._cipher is None:
            return data
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data, place)

    def unseal(self, data: Bytes, place: bytes) -> Bytes | bytes | None:
        if self._cipher is None:
            return data
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], place)
        except (InvalidTag, ValueError):
            return None

    def encode(self, name: bytes, chunk: bytes) -> bytes:
        return self.seal(chunk if isinstance(chunk, Compressed) else self._zstd()[0].compress(chunk), name)

    def decode(self, name: bytes, stored: bytes | memoryview) -> bytes | None:
        """The chunk, or None if these are not its bytes."""
        packed = self.unseal(memoryview(stored), name)
        try:
            if packed is None or not 0 < zstandard.frame_content_size(packed) <= MAX_CHUNK:
                return None
            chunk = self._zstd()[1].decompress(packed)
        except zstandard.ZstdError:
            return None
        return chunk if self.name(chunk) == name else None

    def _zstd(self) -> tuple[zstandard.ZstdCompressor, zstandard.ZstdDecompressor]:
        """This thread's compressor and decompressor. A zstd context serves one thread at a time."""
        if not hasattr(self._threads, "zstd"):
            self._threads.zstd = zstandard.ZstdCompressor(_LEVEL), zstandard.ZstdDecompressor()
        pair: tuple[zstandard.ZstdCompressor, zstandard.ZstdDecompressor] = self._threads.zstd
        return pair


PLAIN = Codec(None, "")
"""The encoding on this host's disk, and in an archive without a key."""
