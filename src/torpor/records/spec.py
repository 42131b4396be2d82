"""What a sandbox was asked to be, and what it is made of. Both are stored as JSON."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from torpor.bounds import AtMost, Word
from torpor.errors import InvalidError

MAX_SECONDS = 10 * 365 * 86400
HEADER_RULES = "headers"  # a key of `Spec.extra`. They are sealed, since a value may itself be a token.
MOUNTS_HOST = "mounts_host"  # a key of `Spec.extra`: the host whose folders `Spec.mounts` names
_MAX_ENV_BYTES = 64 * 1024


def check_name(name: str, what: str = "name") -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise InvalidError(
            f"{name[:80]!r} is not a valid {what}; use 1 to 64 letters, digits, dots, dashes and "
            "underscores, beginning with a letter or digit",
            code="invalid_name",
        )
    return name


def is_text(value: str) -> bool:
    return not re.search("[\0\ud800-\udfff]", value)


def _check_labels(labels: dict[str, str]) -> dict[str, str]:
    for key, value in labels.items():
        if not key or not is_text(key + value):
            raise InvalidError(
                f"bad label {key[:80]!r}; use 1 to 128 characters for a key, up to 1,024 for a value, no NUL",
                code="invalid_label",
            )
    return labels


def _check_env(env: dict[str, str]) -> dict[str, str]:
    size = sum(len((key + value).encode(errors="surrogatepass")) + 2 for key, value in env.items())
    if size > _MAX_ENV_BYTES:
        raise InvalidError("env is over 64 KiB; put large values in files", code="invalid_env")
    for key, value in env.items():
        if not key or "=" in key or not is_text(key + value):
            raise InvalidError(
                f"bad variable {key[:80]!r}; a name cannot be empty or hold '=', and nothing can hold NUL",
                code="invalid_env",
            )
    return env


_LabelKey = Annotated[str, AtMost(128, "invalid_label", kind=InvalidError)]
_LabelValue = Annotated[str, AtMost(1024, "invalid_label", kind=InvalidError)]
_EnvText = Annotated[str, AtMost(_MAX_ENV_BYTES, "invalid_env", "put large values in files", InvalidError)]

Name = Annotated[str, AtMost(64, "invalid_name", kind=InvalidError), AfterValidator(check_name)]
Labels = Annotated[
    dict[_LabelKey, _LabelValue],
    AtMost(64, "invalid_label", kind=InvalidError),
    AfterValidator(_check_labels),
]
Env = Annotated[
    dict[_EnvText, _EnvText],
    AtMost(_MAX_ENV_BYTES // 3, "invalid_env", kind=InvalidError),  # a variable takes three bytes or more
    AfterValidator(_check_env),
]
_Path = Annotated[str, Field(max_length=4096)]
Mounts = Annotated[dict[_Path, Word], AtMost(16)]  # volumes, by their paths
HostPaths = Annotated[dict[_Path, _Path], AtMost(16)]  # the host's folders, by their paths in the guest
Seconds = Annotated[float, Field(gt=0, le=MAX_SECONDS, allow_inf_nan=False)]
Cpus = Annotated[float, Field(ge=0.25, le=1024, allow_inf_nan=False)]
MemoryMb = Annotated[int, Field(ge=128, le=1 << 24)]
DiskMb = Annotated[int, Field(ge=16, le=1 << 26)]


class Spec(BaseModel):
    """The settings that a fork inherits, but for `pending`."""

    model_config = ConfigDict(frozen=True)

    image: str = "base"
    runtime: str = "gvisor"
    cpus: float = 1
    memory_mb: int = 1024
    disk_mb: int = 10240
    env: dict[str, str] = {}
    egress: list[str] | None = None
    unlisted: Literal["deny", "ask"] = "deny"
    secrets: list[str] = []
    volumes: dict[str, str] = {}
    mounts: dict[str, str] = {}
    idle_timeout: float | None = 1800
    freeze_waiting: bool | None = None  # None follows the daemon's setting
    recover: bool = False
    extra: dict[str, Any] = {}  # further settings, under the name of the feature that reads them
    pending: dict[
        str, Any
    ] = {}  # new values of other fields, which replace them when its processes have ended

    def changed(self, **fields: Any) -> Spec:
        return self.model_copy(update=fields)

    def settled(self) -> Spec:
        """The settings as the next start will have them."""
        return self.changed(**self.pending, pending={}) if self.pending else self

    @property
    def has_folders(self) -> bool:
        """Whether it has volumes or mounts."""
        return bool(self.volumes or self.mounts)

    @property
    def written_folders(self) -> list[str]:
        """The volumes and mounts that it may write."""
        volumes = [use for use in self.volumes.values() if not use.endswith(":ro")]
        return volumes + [
            share.removesuffix(":rw") for share in self.mounts.values() if share.endswith(":rw")
        ]


class GuestBuild(BaseModel):
    """What a guest was booted from. A checkpoint of its memory restores only on exactly this."""

    model_config = ConfigDict(frozen=True)

    runtime: str
    # Digests, each of which names a file or folder in `TORPOR_HOME/artifacts`.
    program: str
    image: str
    interpreter: str
    agent: str
    cores: int
    disk_mb: int
    image_config: dict[str, Any] = {}
    version: str = Field(default="", pattern=r"^[\d.]{0,20}$")  # of the program, if that is known
    variant: str = ""  # see `Runtime.variant`
    memory_mb: int | None = None  # the most that it can have, if its runtime fixes that at boot

    def require_room(self, spec: Spec) -> None:
        if self.memory_mb is not None and spec.memory_mb > self.memory_mb:
            raise InvalidError(
                f"a {self.runtime} guest cannot grow past the memory_mb={self.memory_mb} that it booted "
                "with; stop the sandbox, raise memory_mb, and start it",
                code="memory_fixed",
            )

    @property
    def digests(self) -> dict[str, str]:
        return {part: getattr(self, part) for part in ("program", "image", "interpreter", "agent")}
