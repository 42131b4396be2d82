"""The steps that only a Dockerfile has. A caller cannot send these, as it can those of `recipe`."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from torpor.images.recipe import Account, Argv, Environment, Text, Variable, Word

Id = Annotated[int, Field(ge=0, lt=2**32 - 1)]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class InContext(_Frozen):
    upload: str


class InStage(_Frozen):
    """The files of a stage, or of an image."""

    name: Word


class Inline(_Frozen):
    """A here-document."""

    name: Word
    text: Text
    mode: int = 0o644


class AtUrl(_Frozen):
    url: Text
    checksum: str = ""


Files = InContext | InStage | Inline | AtUrl


class Placing(_Frozen):
    """Which files a copy takes, and where and how it puts them."""

    sources: list[Word]
    destination: Word
    owner: Account | None = None
    keep_owner: bool = False  # if there is no `owner`
    mode: str = ""  # as chmod takes it
    unpack: bool = False
    parents: bool = False
    exclude: list[Word] = []


class Add(_Frozen):
    """COPY or ADD."""

    parts: list[tuple[Files, Placing]]


class Mount(_Frozen):
    kind: Literal["bind", "cache", "tmpfs", "secret"]
    target: Text  # empty for a secret that is only a variable
    files: Files | None = None
    source: Word = "."  # among `files`
    id: Text = ""
    read_only: bool = False
    locked: bool = False
    uid: Id = 0
    gid: Id = 0
    mode: int = Field(0o755, ge=0, le=0o7777)
    size: int = Field(0, lt=2**60)
    variable: Variable | None = None
    required: bool = False


class Execute(_Frozen):
    """RUN."""

    command: Argv
    env: Environment = {}
    user: Account | None = None
    mounts: list[Mount] = []
    offline: bool = False
