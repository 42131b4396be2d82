"""A sandbox's place in its group. It is stored as JSON."""

from __future__ import annotations

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from torpor.bounds import AtMost
from torpor.errors import InvalidError

_MAX_ALIAS = 63


def is_alias(text: str) -> bool:
    # A resolver answers by itself for `localhost`, and reads numbers as an address.
    unfit = re.fullmatch(r"(.*\.)?localhost|(\.?(\d+|0x[0-9a-f]*)\b)+", text, re.IGNORECASE)
    return (
        len(text) <= _MAX_ALIAS and not unfit and bool(re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", text, re.ASCII))
    )


def _check_alias(alias: str) -> str:
    if not is_alias(alias):
        raise InvalidError(
            f"{alias[:80]!r} is not a valid alias; use 1 to {_MAX_ALIAS} letters, digits, underscores, "
            "dashes and dots that make a host name, and neither a number nor localhost",
            code="invalid_alias",
        )
    return alias


Alias = Annotated[str, AtMost(_MAX_ALIAS, "invalid_alias", kind=InvalidError), AfterValidator(_check_alias)]
Ports = Annotated[list[Annotated[int, Field(ge=1, le=65535, strict=True)]], AtMost(256)]


class Member(BaseModel):
    model_config = ConfigDict(frozen=True)

    alias: str
    aliases: list[str] = []  # further names
    ports: list[int] | None = None  # those that the other members may reach; None for all
    # A generation that it got with its whole group, and the life that goes on in that. See `groups.life`.
    kept_life: tuple[int, str] | None = None

    @property
    def names(self) -> list[str]:
        """All of its names as they are compared, the alias first."""
        return [name.lower() for name in (self.alias, *self.aliases)]
