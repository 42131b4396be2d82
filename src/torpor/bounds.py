"""Size limits for the lists, maps and strings of a request, checked before their contents are validated."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationInfo,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from torpor.errors import InvalidError, LimitError, TorporError

MAX_JSON_BYTES = 4 << 20
MAX_VALUES = 30_000  # in one JSON body, at every depth together
MAX_FIELDS = 64
_KEYWORDS = {"string": "maxLength", "array": "maxItems", "object": "maxProperties"}


@dataclass(frozen=True)
class AtMost:
    """An annotation that bounds the length of a string, a list or a map. It goes before any validator.

    Pydantic's `max_length` counts a map only after validating it, and builds an error for each wrong item.
    This counts first, and stops at the first wrong item. Without `code`, too long is an ordinary bad value.
    """

    most: int
    code: str | None = None
    advice: str = ""
    kind: type[TorporError] = LimitError
    then: Callable[[Any], Any] | None = None  # a further check, of a value that has the right type and length

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        counted = origin if (origin := get_origin(source)) in (list, dict) else str
        schema: Any = handler(source)

        def check(value: Any, info: ValidationInfo) -> Any:
            if not isinstance(value, counted) or len(value) <= self.most:
                return value
            unit = "characters" if counted is str else "entries"
            excess = f"{len(value):,} {unit} are more than the limit of {self.most:,}"
            excess += f"; {self.advice}" if self.advice else ""
            if self.code is None:
                raise PydanticCustomError("too_long", "{excess}", {"excess": excess})
            raise self.kind(f"bad value for {info.field_name or 'an argument'}: {excess}", code=self.code)

        inner = schema if counted is str else schema | {"fail_fast": True}
        if self.then is not None:
            inner = core_schema.no_info_after_validator_function(self.then, inner)
        return core_schema.with_info_before_validator_function(check, inner)

    def __get_pydantic_json_schema__(
        self, core: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        schema = handler(core)
        return schema | {_KEYWORDS[schema["type"]]: self.most}


class RequestModel(BaseModel):
    """The base of every model that a caller or a guest fills in. An unknown field is refused."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _few_fields(cls, given: Any) -> Any:
        """Refuse an object with very many fields, since Pydantic builds an error for each unknown one."""
        if isinstance(given, dict) and len(given) > MAX_FIELDS:
            raise InvalidError(f"an object has {len(given):,} fields, and none takes more than {MAX_FIELDS}")
        return given


Word = Annotated[str, Field(max_length=1024)]  # a name, an id or the like


def check_value_count(body: bytes) -> None:
    """Refuse JSON with too many values without parsing it, which takes some 70 bytes of memory for each."""
    if len(body) <= MAX_VALUES or _separators(body) <= MAX_VALUES:
        return
    # The only body that may be larger holds Base64, so it has no separators in its strings to allow for.
    if len(body) > MAX_JSON_BYTES or _too_many_outside_strings(body):
        message = f"the request's lists and maps hold more than {MAX_VALUES:,} values in all"
        raise LimitError(message, code="body_too_large")


def _too_many_outside_strings(body: bytes) -> bool:
    """Count values outside strings. With the escapes gone, every second piece between quotes is outside."""
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, "replace").encode()
    most_quotes = 4 * MAX_VALUES + 4  # a value and its key have two each
    if b"\\" in body:
        body = body.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    pieces = body.split(b'"', most_quotes)
    return len(pieces) > most_quotes or _separators(b"".join(pieces[::2])) > MAX_VALUES


def _separators(text: bytes) -> int:
    """Count commas and opening brackets. Each value in a list or a map comes after one."""
    return len(text) - len(text.translate(None, b",[{"))
