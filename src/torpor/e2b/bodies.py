"""Field types, the base model and paging, shared by E2B's requests and replies."""

from __future__ import annotations

import datetime
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Response
from pydantic import ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from torpor.bounds import AtMost
from torpor.records.spec import MAX_SECONDS
from torpor.routes import common

T = TypeVar("T")

Timeout = Annotated[float, Field(ge=0, le=MAX_SECONDS)]
Word = Annotated[str, Field(max_length=1024, pattern=r"^[^\x00]*$")]
Tags = Annotated[list[Word], AtMost(64)]
Ignored = Any  # only its presence matters, so nothing looks inside it
PageSize = Annotated[int, Query(ge=1, le=100)]
NextToken = Annotated[int | None, Query(alias="nextToken", ge=0, le=1 << 62)]


class Body(common.Body):
    """The base of E2B's request bodies. An unknown option is refused, and null counts as left out."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


def make_router() -> APIRouter:
    router = common.make_router("e2b")
    router.prefix = ""
    return router


def rfc3339(seconds: float) -> str:
    """Format a time as RFC 3339. It is clamped, since a guest may claim any time for a file."""
    clamped = min(max(seconds, 0), 253402300799)
    return datetime.datetime.fromtimestamp(clamped, datetime.UTC).isoformat().replace("+00:00", "Z")


def paged(response: Response, found: list[tuple[int, T]], limit: int) -> list[T]:
    """Return one page and set the next page's token.

    `found` has (cursor, item) pairs, plus one if more follow.
    """
    if len(found) > limit:
        response.headers["x-next-token"] = str(found[limit - 1][0])
    return [item for _, item in found[:limit]]
