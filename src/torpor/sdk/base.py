"""The base classes of handles, and the conversion between a handle's two forms.

A handle has three classes. `BaseProcess` holds the fields, `AsyncProcess` adds the calls as coroutines, and
the generated `Process` adds the same calls in blocking form. A call that returns `Self` goes in the
`Async` class itself, since Jedi takes `Self` for the class that defines the call.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

from torpor.sdk.client import Client, connect
from torpor.sdk.values import SandboxInfo

H = TypeVar("H", bound="Handle")


class Handle:
    """A local reference to something on a server."""

    _blocking: ClassVar[bool] = False  # the kind of client that its class methods use
    _client: Client

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        """Keep the attributes in a dict of their own, so that `_as` can share it.

        Python would store them inside the object. Early releases of 3.13 then wipe them when they collect
        that object, although a view still uses them (CPython's gh-130327).
        """
        handle = super().__new__(cls)
        handle.__dict__ = {}
        return handle

    @classmethod
    def _connect(cls) -> Client:
        return connect(blocking=cls._blocking)

    def _as(self, kind: type[H]) -> H:
        """View this handle as another class. The two share their attributes, so each sees a change."""
        view = object.__new__(kind)
        view.__dict__ = self.__dict__
        return view

    def _adopt(self, other: Handle) -> Self:
        """Give a call's result this handle's class. A view of this handle becomes the handle itself."""
        return self if other.__dict__ is self.__dict__ else other._as(type(self))


class SandboxHandle(Handle):
    """The fields of a sandbox. Each group of its calls derives from this class."""

    def __init__(self, client: Client, body: Mapping[str, Any], *, created: bool = False) -> None:
        self._client = client
        self.created = created
        """Whether the call that returned this handle made the sandbox."""
        self.id: str = body["id"]
        """The sandbox's id."""
        self.last_info = SandboxInfo.from_json(body)
        """Its state and settings as this handle last saw them. `info()` asks again."""
        self._path = f"/sandboxes/{self.id}"

    @property
    def name(self) -> str | None:
        """Its name as this handle last saw it, if it has one."""
        return self.last_info.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SandboxHandle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    async def _change(
        self, method: str, suffix: str, body: Any = None, key: str | None = None
    ) -> SandboxInfo:
        """Make a call whose reply describes the sandbox, and remember that description."""
        self.last_info = SandboxInfo.from_json(
            await self._client.json(method, self._path + suffix, body, key=key)
        )
        return self.last_info
