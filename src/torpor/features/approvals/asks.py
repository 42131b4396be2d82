"""The models that validate a question, for both the API and the guest."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from torpor.bounds import AtMost, RequestModel, Word
from torpor.errors import InvalidError, LimitError
from torpor.features.approvals import actions
from torpor.network.rules import Target
from torpor.records.spec import Seconds, is_text
from torpor.units import parse_duration

MAX_QUESTION = MAX_COMMENT = 8000  # characters
MAX_DETAIL = 64 * 1024  # bytes of JSON, for the action and for the command
MAX_GUARDS = 32
MAX_ALLOWED = 16


def bounded_text(what: str, most: int) -> AtMost:
    def check(text: str) -> str:
        if not is_text(text):
            raise InvalidError(f"the {what} must be Unicode text without NUL", code=f"invalid_{what}")
        return text

    return AtMost(most, f"{what}_too_large", "shorten it", then=check)


def _not_blank(question: str) -> str:
    if not question.strip():
        raise InvalidError("the question is empty; say what you want to do", code="invalid_question")
    return question


def _not_json(what: str) -> InvalidError:
    return InvalidError(f"the {what} must be plain JSON", code=f"invalid_{what}")


def _check_size(what: str, text: str) -> None:
    if len(text.encode()) > MAX_DETAIL:
        message = f"the {what} is over 64 KiB; put the details in a file and guard that"
        raise LimitError(message, code=f"{what}_too_large")


def _bounded_json(what: str) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        try:
            _check_size(what, json.dumps(value, allow_nan=False, ensure_ascii=False))
        except (ValueError, RecursionError):
            raise _not_json(what) from None
        if _deeper_than(value, 32):
            raise InvalidError(f"the {what} is nested more than 32 deep", code=f"invalid_{what}")
        return value

    return check


def _deeper_than(value: Any, depth: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth < 0 or any(_deeper_than(each, depth - 1) for each in inner)


def _guards(paths: list[str]) -> list[str]:
    if len(paths := list(dict.fromkeys(paths))) > MAX_GUARDS:
        message = f"an approval guards at most {MAX_GUARDS} files; guard an archive of them"
        raise LimitError(message, code="too_many_guards")
    return paths


def _destination(text: str) -> str:
    """Parse one host and one port. Patterns are refused, so that a reviewer sees exactly what opens."""
    return str(Target.parse(text.strip()))


Path = Annotated[str, bounded_text("path", 4096)]
Comment = Annotated[str, bounded_text("comment", MAX_COMMENT)]
_FITS_DETAIL = AtMost(MAX_DETAIL, "command_too_large", "put the details in a file and guard that")
_Argv = Annotated[list[Annotated[str, _FITS_DETAIL]], AtMost(MAX_DETAIL // 4, "command_too_large")]


class Ask(RequestModel):
    question: Annotated[str, bounded_text("question", MAX_QUESTION), AfterValidator(_not_blank)]
    action: Annotated[Any, AfterValidator(_bounded_json("action"))] = Field(
        default=None, description="Any JSON, shown to the reviewer."
    )
    action_text: Annotated[str, AtMost(4 * MAX_DETAIL, "action_too_large")] | None = Field(
        default=None, description="In place of `action`: the same as JSON text."
    )
    guard: Annotated[list[Path], AtMost(1000, "too_many_guards"), AfterValidator(_guards)] = Field(
        default=[], description="Files that the reviewer sees. A change makes the approval stale."
    )
    expires_in: Annotated[
        Seconds | None,
        BeforeValidator(lambda value: parse_duration(value) if isinstance(value, str) else value),
    ] = None

    @model_validator(mode="after")
    def _read_action(self) -> Self:
        if self.action_text is None:
            return self
        if self.action is not None:
            raise InvalidError("give action or action_text, not both", code="invalid_action")
        try:
            self.action = _bounded_json("action")(json.loads(self.action_text))
            self.action_text = actions.tidied(self.action_text)
            _check_size("action", self.action_text)
        except (ValueError, RecursionError):
            raise _not_json("action") from None
        return self

    def with_action_from(self, body: bytes) -> Ask:
        """This question, with its action as the request's body spells it."""
        if self.action is None:
            return self
        try:
            return Ask.model_validate(dict(self) | {"action": None, "action_text": actions.in_body(body)})
        except (ValueError, RecursionError):  # in a value that a repeated key had hidden
            raise _not_json("action") from None

    def binding(self) -> str:
        """A digest of what is asked, which ties a key to one question, command and set of files."""
        fields = self.model_dump(exclude={"expires_in", "key", "wait", "within", "action_text"})
        if self.action_text not in (None, actions.text_of(self.action)):  # it says more than the value
            fields["action_text"] = self.action_text
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


class GuestAsk(Ask):
    command: Annotated[_Argv | None, AfterValidator(_bounded_json("command"))] = None
    cwd: Path | None = None
    allow: Annotated[list[Annotated[Word, AfterValidator(_destination)]], AtMost(MAX_ALLOWED)] = []
    key: Annotated[str, Field(min_length=1), bounded_text("key", 256)] | None = None
    wait: bool = True
    within: Path | None = None  # the approval whose command is asking
