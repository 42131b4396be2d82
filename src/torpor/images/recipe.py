"""What a build is asked to do, and the settings that an image carries."""

from __future__ import annotations

import base64
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, StringConstraints

from torpor.bounds import AtMost, RequestModel

MAX_STEPS = 500
MAX_SECRET_BYTES = 500 << 10
_MANY = AtMost(10_000)
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

Text = Annotated[str, StringConstraints(max_length=100_000, pattern=r"^[^\x00]*$")]
Word = Annotated[str, StringConstraints(max_length=4095, pattern=r"^[^\x00]+$")]
Variable = Annotated[str, StringConstraints(max_length=1000, pattern=r"^[^\x00=]+$")]
Account = Annotated[str, StringConstraints(max_length=200, pattern=r"^[^\x00\s:]+(:[^\x00\s:]+)?$")]
Digest = Annotated[str, StringConstraints(max_length=64, pattern=r"^[0-9a-f]{64}$")]
Argv = Annotated[list[Text], Field(min_length=1), _MANY]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Environment = Annotated[dict[Variable, Text], AtMost(1000)]


class _Strict(RequestModel):
    model_config = ConfigDict(frozen=True)


class HealthCheck(_Strict):
    """A command that succeeds while the image's program is well. The defaults are Docker's."""

    command: Argv
    interval: Seconds = 30
    timeout: Seconds = 30
    start_period: Seconds = 0
    start_interval: Seconds = 5
    retries: int = Field(3, ge=1)


class ImageConfig(BaseModel):
    """An image's settings. It is a stored format, as part of each image's record."""

    model_config = ConfigDict(frozen=True)

    env: Environment = {}
    workdir: Word = "/"
    user: Account = "root"
    # It differs from `user` only in `base`, whose sandboxes are not root's and whose builds must be.
    build_user: Account = "root"
    shell: Argv = ["/bin/sh", "-c"]
    labels: dict[Text, Text] = {}
    ports: list[Word] = []
    cmd: list[Text] = []
    entrypoint: list[Text] = []
    volumes: list[Word] = []
    healthcheck: HealthCheck | None = None
    stop_signal: Word | None = None
    maintainer: Text | None = None


class FromImage(_Strict):
    kind: Literal["image"] = "image"
    name: Word


class Login(_Strict):
    username: Word
    password: Annotated[SecretStr, AtMost(100_000)]
    registry: Word | None = None  # the host that it is for, where a Dockerfile names several


class FromRegistry(_Strict):
    kind: Literal["registry"] = "registry"
    reference: Word
    login: Login | None = None
    prefer_local: bool = False  # take an image of the catalogue that has this reference as its name
    short_names: bool = False  # even a name such as `base`, as a Dockerfile's FROM does


class FromArchive(_Strict):
    kind: Literal["archive"] = "archive"
    upload: Digest
    tag: Word | None = None


def _check_secret(secret: SecretStr) -> SecretStr:
    if len(base64.b64decode(secret.get_secret_value(), validate=True)) > MAX_SECRET_BYTES:
        raise ValueError("a secret holds at most 500 KiB")
    return secret


Base64Secret = Annotated[SecretStr, AtMost(1 << 20), AfterValidator(_check_secret)]


class FromDockerfile(_Strict):
    kind: Literal["dockerfile"] = "dockerfile"
    text: str = Field(max_length=1 << 20)
    context: Digest | None = None
    args: Environment = {}
    target: Word | None = None
    platform: Word | None = None
    secrets: Annotated[dict[Word, Base64Secret], AtMost(100)] = {}  # by id
    login: Login | None = None


class Run(_Strict):
    kind: Literal["run"] = "run"
    command: Text | Argv
    user: Account | None = None
    env: Environment = {}


class Install(_Strict):
    kind: Literal["apt", "pip", "npm"]
    packages: Annotated[list[Word], Field(min_length=1), _MANY]


class Copy(_Strict):
    kind: Literal["copy"] = "copy"
    context: Digest
    sources: Annotated[list[Word], Field(min_length=1), _MANY]
    destination: Word
    owner: Account | None = None
    for_user: bool = False  # without an owner, give the files to the image's user instead of root
    mode: int | None = Field(None, ge=0, le=0o7777)
    unpack: bool = False


class Workdir(_Strict):
    kind: Literal["workdir"] = "workdir"
    path: Word


class Configure(_Strict):
    kind: Literal["configure"] = "configure"
    env: Environment = {}
    user: Account | None = None
    shell: Argv | None = None
    labels: Annotated[dict[Text, Text], _MANY] = {}
    ports: Annotated[list[Word], _MANY] = []
    cmd: Annotated[list[Text], _MANY] | None = None
    entrypoint: Annotated[list[Text], _MANY] | None = None
    volumes: Annotated[list[Word], _MANY] = []
    healthcheck: HealthCheck | None = None  # if it is given as None, the image has none
    stop_signal: Word | None = None
    maintainer: Text | None = None

    def applied_to(self, config: ImageConfig) -> ImageConfig:
        env = config.env | self.env
        if "PATH" in self.env:  # taken literally, it would hide every program
            former = config.env.get("PATH", DEFAULT_PATH)
            folders = self.env["PATH"].split(":")
            env["PATH"] = ":".join(former if each in ("$PATH", "${PATH}") else each for each in folders)
        replaced = {"user", "shell", "cmd", "entrypoint", "stop_signal", "maintainer"}
        return ImageConfig.model_validate(
            config.model_dump()
            | self.model_dump(include=replaced, exclude_none=True)
            | self.model_dump(include={"healthcheck"}, exclude_unset=True)
            | {
                "env": env,
                "build_user": self.user or config.build_user,
                "labels": config.labels | self.labels,
                "ports": sorted({*config.ports, *self.ports}),
                "volumes": sorted({*config.volumes, *self.volumes}),
            }
        )


Source = FromImage | FromRegistry | FromArchive | FromDockerfile
Step = Run | Install | Copy | Workdir | Configure


class Warm(_Strict):
    """What to start in a warm image, and how to tell that it is ready.

    `start` defaults to ENTRYPOINT and CMD, and `ready` to HEALTHCHECK.
    """

    start: Text | Argv | None = None
    ready: Text | Argv | None = None
    env: Environment = {}  # for these two commands alone
    timeout: float = Field(120, gt=0, le=3600)


class Recipe(_Strict):
    source: Source = Field(discriminator="kind")
    steps: Annotated[list[Annotated[Step, Field(discriminator="kind")]], AtMost(MAX_STEPS)] = []
    warm: Warm | None = None
    # What the steps may reach; by default, every public host.
    egress: Annotated[list[Word], AtMost(1000, "too_many_rules")] | None = None
    pull: bool = False  # ask the registry again
    cache: bool = True
