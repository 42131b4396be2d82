"""Images: a recipe that is put together here and built by the server."""

from __future__ import annotations

import builtins
import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from torpor.errors import InvalidError, UnavailableError
from torpor.sdk import transfers
from torpor.sdk.base import Handle
from torpor.sdk.client import Client, header_key
from torpor.sdk.image_uploads import Part, absolute, uploaded
from torpor.sdk.values import Duration, Path, Value, seconds, segment

Command = str | Sequence[str]


@dataclasses.dataclass(frozen=True)
class HealthCheck(Value):
    """An image's Dockerfile `HEALTHCHECK`."""

    command: list[str]
    """The program and its arguments. It exits with 0 while the service is well."""
    interval: float
    """The seconds between two checks."""
    timeout: float
    """The seconds after which one check counts as failed."""
    start_period: float
    """The seconds after the start in which failures do not count."""
    start_interval: float
    """The seconds between two checks in the start period."""
    retries: int
    """How many failures in a row mean that the service is unhealthy."""


@dataclasses.dataclass(frozen=True)
class ImageInfo(Value):
    """A description of an image in the catalogue."""

    name: str
    """The name to give `Sandbox.create`."""
    digest: str | None
    """The digest of its content. None for a built-in image that has yet to be built."""
    size: int | None
    """Its size in bytes, once it is built."""
    built_at: float | None
    """When it was built, as Unix time."""
    env: dict[str, str]
    """The environment variables that its commands get."""
    workdir: str
    """The folder in which its commands start."""
    user: str
    """The user that its commands run as."""
    labels: dict[str, str]
    """Its Dockerfile `LABEL`s."""
    ports: list[str]
    """Its Dockerfile `EXPOSE` ports."""
    cmd: list[str]
    """Its Dockerfile `CMD`."""
    entrypoint: list[str]
    """Its Dockerfile `ENTRYPOINT`."""
    start: str | list[str] | None
    """The command that is already running in its new sandboxes."""
    ready: str | list[str] | None
    """The command that tells a build when `start` is ready."""
    volumes: list[str] = dataclasses.field(default_factory=list)
    """Its Dockerfile `VOLUME` paths."""
    healthcheck: HealthCheck | None = None
    """Its Dockerfile `HEALTHCHECK`."""
    stop_signal: str | None = None
    """Its Dockerfile `STOPSIGNAL` as it was written, such as `SIGINT`, `QUIT` or `9`."""
    maintainer: str | None = None
    """Its Dockerfile `MAINTAINER`."""

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> ImageInfo:
        """Build one from a server's reply."""
        check = body.get("healthcheck")
        return super().from_json({**body, "healthcheck": check and HealthCheck.from_json(check)})


def _login(username: str | None, password: str | None) -> dict[str, Any] | None:
    return None if username is password is None else {"username": username, "password": password}


def _inside(path: Path) -> Path:
    if str(path).partition("/")[0] == "~":
        message = f"an image's steps do not expand the ~ in {str(path)[:200]!r}; write the folder in full"
        raise InvalidError(message, code="bad_path")
    return path


def _path_of(image: str | ImageInfo) -> str:
    name = getattr(image, "name", image)
    parts = name[:600].split("/") if isinstance(name, str) and all(name[:600].split("/")) else [name]
    return f"/images/{'/'.join(map(segment, parts))}"


class BaseImage(Handle):
    """The source and the steps of a recipe. `create` builds either form of it with its own client."""

    def __init__(self, source: Part) -> None:
        self._source = source
        self._steps: tuple[Part, ...] = ()
        self._warm: Part | None = None

    @property
    def _client(self) -> Client:  # type: ignore[override]
        return self._connect()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} from {self._source['kind']}, {len(self._steps)} steps>"

    async def _build(
        self,
        client: Client,
        name: str | None = None,
        on_log: Callable[[str], object] | None = None,
        key: str | None = None,
        **options: Any,
    ) -> ImageInfo:
        source, *steps = [await uploaded(client, part) for part in (self._source, *self._steps)]
        body = {"name": name, "recipe": {"source": source, "steps": steps, "warm": self._warm, **options}}
        lines = transfers.lines(client, "POST", "/images", body, key=None if key is None else header_key(key))
        async with contextlib.aclosing(lines):
            async for line in lines:
                if "image" in line:
                    return ImageInfo.from_json(line["image"])
                if on_log is not None:
                    on_log(line["log"])
        raise UnavailableError("the build's connection ended early; build again", code="connection_lost")


class AsyncImage(BaseImage):
    """A recipe for an image. Each step returns a new recipe, and nothing happens before `build`."""

    @classmethod
    def base(cls) -> Self:
        """Begin a recipe from the built-in `base` image."""
        return cls.from_image("base")

    @classmethod
    def from_image(cls, image: str | ImageInfo) -> Self:
        """Begin a recipe from an image in the catalogue."""
        return cls({"kind": "image", "name": getattr(image, "name", image)})

    @classmethod
    def from_registry(
        cls,
        reference: str,
        *,
        username: str | None = None,
        password: str | None = None,
        prefer_local: bool = False,
    ) -> Self:
        """Begin a recipe from an image in a container registry, such as `python:3.12-slim`.

        With `prefer_local`, an image of the catalogue that has this name is used instead, as by `FROM`.
        """
        local = dict.fromkeys(("prefer_local", "short_names"), prefer_local)
        return cls({"kind": "registry", "reference": reference, "login": _login(username, password), **local})

    @classmethod
    def from_archive(cls, path: Path, *, tag: str | None = None) -> Self:
        """Begin a recipe from an OCI layout, the output of `docker save`, or a tar of a root file system."""
        return cls({"kind": "archive", "local": absolute(path), "tag": tag})

    @classmethod
    def from_dockerfile(
        cls,
        path: Path,
        context: Path | None = None,
        *,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
        secrets: Mapping[str, str | bytes | Path] | None = None,
        platform: str | None = None,
        username: str | None = None,
        password: str | None = None,
        registry: str | None = None,
    ) -> Self:
        """Begin a recipe from a Dockerfile or its folder, which is the context unless another is given.

        `target` is the stage to build. `secrets` gives each id of `RUN --mount=type=secret` its value, or a
        `pathlib.Path` to read it from. `registry` is the host that gets the login, if the file names several.
        """
        if not isinstance(secrets or {}, Mapping):
            raise InvalidError("`secrets` maps each id to its value, as in {'token': 'abc'}")
        options = {"args": args or {}, "target": target, "secrets": secrets or {}, "platform": platform}
        files = {"local": absolute(path), "root": None if context is None else absolute(context)}
        if (login := _login(username, password)) and registry:
            login["registry"] = registry
        return cls({"kind": "dockerfile", "login": login, **options, **files})

    def _then(self, kind: str, **step: Any) -> Self:
        longer = copy.copy(self)
        longer._steps += ({"kind": kind, **step},)
        return longer

    def _install(self, kind: str, packages: Sequence[Command]) -> Self:
        lists = (each if isinstance(each, list | tuple) else [each] for each in packages)
        return self._then(kind, packages=[name for each in lists for name in each])

    def apt(self, *packages: Command) -> Self:
        """Add a step that installs Debian packages."""
        return self._install("apt", packages)

    def pip(self, *packages: Command) -> Self:
        """Add a step that installs Python packages."""
        return self._install("pip", packages)

    def npm(self, *packages: Command) -> Self:
        """Add a step that installs npm packages."""
        return self._install("npm", packages)

    def run(self, command: Command, *, user: str | None = None, env: Mapping[str, str] | None = None) -> Self:
        """Add a step that runs text in the image's shell, or a list as it is. `env` is for this step only."""
        return self._then("run", command=command, user=user, env=env or {})

    def copy(self, local: Path, remote: Path, *, owner: str | None = None, mode: int | None = None) -> Self:
        """Add a step that copies a local file, or a folder's contents, into the image."""
        return self._then(
            "copy", local=absolute(local), destination=_inside(remote), owner=owner, mode=mode, for_user=True
        )

    def env(self, variables: Mapping[str, str] | str | None = None, value: str = "", /, **named: str) -> Self:
        """Set environment variables for later steps and for sandboxes: a mapping, a pair, or keywords."""
        given = {variables: value} if isinstance(variables, str) else variables or {}
        return self._then("configure", env={**given, **named})

    def workdir(self, path: Path) -> Self:
        """Set the working folder for later steps and for sandboxes."""
        return self._then("workdir", path=_inside(path))

    def user(self, name: str | int) -> Self:
        """Set the user for later steps and for sandboxes, by name or uid."""
        return self._then("configure", user=str(name))

    def start(
        self, command: Command | None = None, ready: Command | None = None, timeout: Duration = 120
    ) -> Self:
        """Have new sandboxes begin with `command` running, from the moment when `ready` first succeeded.

        They default to the image's `ENTRYPOINT` and `CMD`, and to its `HEALTHCHECK`.
        """
        warm = copy.copy(self)
        given = {"start": command, "ready": ready, "timeout": seconds(timeout)}
        warm._warm = (self._warm or {}) | {key: value for key, value in given.items() if value is not None}
        return warm

    def ready(self, command: Command, timeout: Duration = 120) -> Self:
        """Set the command whose success shows that the `start` command is ready."""
        return self.start(ready=command, timeout=timeout)

    async def build(
        self,
        name: str | None = None,
        *,
        on_log: Callable[[str], object] | None = None,
        start: Command | None = None,
        ready: Command | None = None,
        cache: bool = True,
        pull: bool = False,
        egress: Sequence[str] | None = None,
        idempotency_key: str | None = None,
    ) -> ImageInfo:
        """Build the image. One that already has the name is replaced once the build has succeeded."""
        recipe = self if start is ready is None else self.start(start, ready)
        return await recipe._build(
            self._client, name, on_log, idempotency_key, cache=cache, pull=pull, egress=egress
        )

    @classmethod
    async def list(cls) -> builtins.list[ImageInfo]:
        """List the images in the catalogue."""
        return [ImageInfo.from_json(each) for each in await cls._connect().json("GET", "/images")]

    @classmethod
    async def get(cls, name: str) -> ImageInfo:
        """Describe an image in the catalogue."""
        return ImageInfo.from_json(await cls._connect().json("GET", _path_of(name)))

    @classmethod
    async def remove(cls, image: str | ImageInfo, *, idempotency_key: str | None = None) -> None:
        """Remove an image from the catalogue. Its sandboxes and checkpoints are not affected."""
        await cls._connect().json("DELETE", _path_of(image), key=idempotency_key)
