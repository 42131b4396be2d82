"""Typed settings. Each part of the daemon declares its own as a subclass of `Section`."""

from __future__ import annotations

import difflib
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ValidationError
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from torpor import config
from torpor.errors import InvalidError
from torpor.units import parse_duration, parse_size

_READ_BY_CLIENTS = ("home", "cache", "url", "api_key", "ca_file", "debian_mirror")


def _parsed_by(parse: Any) -> BeforeValidator:
    def validate(value: Any) -> Any:
        try:
            return parse(value)
        except InvalidError as error:
            raise ValueError(error.message) from error

    return BeforeValidator(validate)


Duration = Annotated[float, _parsed_by(parse_duration)]
Size = Annotated[int, _parsed_by(parse_size)]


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
        return init_settings, env_settings, InitSettingsSource(settings_cls, config.file_values())

    @classmethod
    def load(cls) -> Self:
        try:
            return cls()
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else "settings"
            reason = first["msg"].removeprefix("Value error, ")
            raise InvalidError(
                f"bad setting TORPOR_{name.upper()} ({name} in {config.config_file()}): {reason}",
                code="invalid_setting",
            ) from None


def refuse_unknown_keys() -> None:
    """A misspelt key would otherwise be ignored in silence. Call this once every section is imported."""
    known = {*_READ_BY_CLIENTS, *(name for kind in Section.__subclasses__() for name in kind.model_fields)}
    for key in config.file_values().keys() - known:
        hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(key, known, n=1))
        raise InvalidError(f"unknown setting {key!r} in {config.config_file()}{hint}", code="invalid_setting")
