"""Typed settings. Each part of the daemon declares its own as a subclass of `Section`."""

from __future__ import annotations

import difflib
from typing import Annotated, Any, Self, get_args

from pydantic import BeforeValidator, ValidationError
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from torpor import config
from torpor.errors import InvalidError
from torpor.units import parse_duration, parse_size

_READ_BY_CLIENTS = ("home", "cache", "url", "api_key", "ca_file", "debian_mirror", "runsc", "runsc_mirror")


def _parsed_by(parse: Any) -> BeforeValidator:
    def validate(value: Any) -> Any:
        try:
            return parse(value)
        except InvalidError as error:
            raise ValueError(error.message) from error

    return BeforeValidator(validate)


ANY_CASE = BeforeValidator(lambda word: str(word).strip().lower())  # for a setting that is one of a few words
Duration = Annotated[float, _parsed_by(parse_duration)]
# What a person wrote comes as text. A number is a default, in bytes.
Size = Annotated[int, _parsed_by(lambda value: value if type(value) is int else parse_size(value))]


class Section(BaseSettings):
    """A field `x` is read from `TORPOR_X`, or else from the key `x` in `config.toml`."""

    model_config = SettingsConfigDict(
        env_prefix="TORPOR_", env_ignore_empty=True, extra="ignore", frozen=True, hide_input_in_errors=True
    )

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, InitSettingsSource(settings_cls, cls._from_file())

    @classmethod
    def _from_file(cls) -> dict[str, Any]:
        """Read this section's values from the file.

        As in a variable, a whole number is text and "" is unset.
        """
        written = {name: value for name, value in config.file_values().items() if name in cls.model_fields}
        for name, value in written.items():
            kind = cls.model_fields[name].annotation
            if isinstance(value, bool) and bool not in (kind, *get_args(kind)):  # it would pass for 1 or 0
                raise _bad(name, "it is no switch, so it takes a value other than true or false")
        return {
            name: str(value) if type(value) is int else value
            for name, value in written.items()
            if value != ""
        }

    @classmethod
    def load(cls) -> Self:
        try:
            return cls()
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else "settings"
            raise _bad(name, first["msg"].removeprefix("Value error, ")) from None


def _bad(name: str, reason: str) -> InvalidError:
    message = f"bad setting TORPOR_{name.upper()} ({name} in {config.config_file()}): {reason}"
    return InvalidError(message, code="invalid_setting")


def refuse_unknown_keys() -> None:
    """Refuse keys of the file that no section knows. Call this once every section is imported."""
    known = {*_READ_BY_CLIENTS, *(name for kind in Section.__subclasses__() for name in kind.model_fields)}
    for key in config.file_values().keys() - known:
        hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(key[:80], known, n=1))
        raise InvalidError(
            f"unknown setting {key[:80]!r} in {config.config_file()}{hint}", code="invalid_setting"
        )
