"""A project's images by name. Their files are among the home's artifacts, like all that guests run on."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa
from pydantic import Field

from torpor.core import principal
from torpor.core.builds import BASE
from torpor.core.host import Host
from torpor.core.lifecycle import commits
from torpor.errors import ForbiddenError, InvalidError, NotFoundError
from torpor.features.images import dev
from torpor.images.model import ImageInfo
from torpor.images.recipe import FromImage, ImageConfig, Install, Recipe, Run, Warm
from torpor.images.references import is_reference, stem
from torpor.records import checkpoints, images
from torpor.records.images import table

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,99}")

BASE_CONFIG = ImageConfig(user="user", build_user="root", workdir="/home/user")
# As `ready` too, since it returns only once the interpreter has done it.
_LOAD = ["torpor", "code", "import numpy, pandas; del numpy, pandas"]
# Each is built when it is first asked for.
BUILT_IN = {
    "code-interpreter": Recipe(
        source=FromImage(name=BASE),
        steps=[
            Install(kind="pip", packages=["ipython", "numpy", "pandas", "matplotlib"]),
            Run(command=["python3", "-c", "import matplotlib.pyplot"], user="user"),  # lists the fonts
            Install(kind="apt", packages=["nodejs"]),
        ],
        warm=Warm(start=_LOAD, ready=_LOAD, timeout=600),
    ),
    "dev": dev.RECIPE,
}


class Image(ImageConfig):
    """A stored format. A built-in image that has yet to be built has no digest."""

    version: int = 1
    name: str
    digest: str | None = None
    size: int | None = None
    built_at: float | None = None
    start: str | list[str] | None = None
    ready: str | list[str] | None = None
    ready_timeout: float = 120
    egress: list[str] | None = None  # what `start` may reach until it is ready
    start_env: dict[str, str] = Field({}, exclude=True)  # it may hold build arguments, so no answer shows it
    agent_id: str | None = None  # the agent key that gave it this name; None for an admin
    checkpoint_id: str | None = None  # the files that a commit put over the file that `digest` names

    @property
    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json") | {"start_env": self.start_env}

    @property
    def config(self) -> ImageConfig:
        return ImageConfig.model_validate(self.model_dump())

    @property
    def info(self) -> ImageInfo:
        check = self.healthcheck
        attempt = check.timeout if check and check.command == self.ready else None
        return ImageInfo.model_validate(self.stored | {"attempt_timeout": attempt})

    def warmed(self, warm: Warm, egress: list[str] | None) -> Image:
        if not (start := warm.start or [*self.entrypoint, *self.cmd]):
            raise InvalidError("give a `start` command, since the image has no CMD or ENTRYPOINT")
        ready = warm.ready or self.ready
        fields = {"start": start, "ready": ready, "ready_timeout": warm.timeout, "egress": egress}
        return self.model_copy(update=fields | {"start_env": warm.env})


def not_found(name: str) -> NotFoundError:
    return NotFoundError(f"there is no image {name[:100]!r}; see `torpor image ls`", code="image_not_found")


def _is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) or is_reference(name)


def check_name(name: str) -> None:
    if name == BASE:
        raise InvalidError("`base` is built in, and cannot be replaced or removed", code="image_built_in")
    if not _is_name(name):
        message = (
            f"{name[:120]!r} is not a name for an image; use up to 100 letters, digits and ._:-, or a "
            "reference such as ghcr.io/owner/name:tag"
        )
        raise InvalidError(message, code="invalid_name")


def _read(connection: sa.Connection, project_id: str, *conditions: sa.ColumnElement[bool]) -> list[Image]:
    query = sa.select(table.c.description).where(table.c.project_id == project_id, *conditions)
    return [Image.model_validate(each) for each in connection.scalars(query.order_by(table.c.name))]


async def find(host: Host, project_id: str, name: str) -> Image | None:
    if name == BASE:
        digest = (await host.builds.image(project_id, BASE)).digest
        size = path.stat().st_size if (path := host.artifacts.path(digest)).exists() else None
        return Image(**BASE_CONFIG.model_dump(), name=BASE, digest=digest, size=size)
    if not _is_name(name):
        return None
    principal.require_known_project(name, "image")
    return next(iter(await host.records.read(lambda c: _read(c, project_id, table.c.name == name))), None)


def _unbuilt(name: str) -> Image:
    image = Image(**BASE_CONFIG.model_dump(), name=name)
    return image.warmed(warm, None) if (warm := BUILT_IN[name].warm) else image


async def get(host: Host, project_id: str, name: str) -> Image:
    if found := await find(host, project_id, name):
        return found
    if name in BUILT_IN:
        return _unbuilt(name)
    raise not_found(name)


async def listed(host: Host, project_id: str) -> list[Image]:
    own = await host.records.read(lambda connection: _read(connection, project_id))
    promised = [_unbuilt(name) for name in sorted(BUILT_IN.keys() - {image.name for image in own})]
    return [await get(host, project_id, BASE), *promised, *own]


def _family(connection: sa.Connection, project_id: str, name: str) -> list[Image]:
    """The images whose names differ from this one at most in their tag."""
    alike = _read(connection, project_id, table.c.name.startswith(stem(name)))
    return [image for image in alike if stem(image.name) == stem(name)]


def _require_may_put(name: str, family: list[Image]) -> None:
    """Refuse an agent key that would replace an admin's image, or add a tag to an admin's name."""
    same = [image for image in family if image.name == name]
    if principal.agent() and not same and stem(name) in (BASE, *BUILT_IN):
        raise ForbiddenError(f"the image {stem(name)!r} is built in, so an agent key needs another name")
    for image in same or family:
        principal.require_agent_made(
            image.agent_id, f"the image {image.name!r}", "replace" if same else "tag"
        )


async def check_may_put(host: Host, project_id: str, names: Sequence[str]) -> None:
    """Refuse, before the work of a build, the names that `put` would refuse after it."""
    for name in names:
        check_name(name)
        _require_may_put(name, await host.records.read(partial(_family, project_id=project_id, name=name)))


def write(
    host: Host, connection: sa.Connection, project_id: str, image: Image, names: Sequence[str]
) -> list[Image]:
    """Store the image under these names, as the current caller. Pass those that it replaced to `release`.

    A name that already has this very image keeps its date.
    """
    replaced = []
    for name in names:
        _require_may_put(name, _family(connection, project_id, name))
        named = image.model_copy(update={"name": name, "agent_id": principal.agent_id()})
        replaced += (former := _read(connection, project_id, table.c.name == name))
        if not (former and former[0].model_copy(update={"built_at": image.built_at}) == named):
            images.put(connection, project_id, named.stored)
            host.events.add(connection, project_id, None, "image_built", {"image": name})
    return replaced


async def release(host: Host, gone: Sequence[Image], successor: Image | None = None) -> None:
    """Let go of images that have left the catalogue. Their files stay while anything needs them."""
    for image in gone:
        if not successor or image.digest != successor.digest:
            host.builds.forget(image.digest)
    if ids := [image.checkpoint_id for image in gone if image.checkpoint_id]:
        these = checkpoints.table.c.id.in_(ids)
        await commits.remove_files(host, await host.records.write(lambda c: commits.collect(host, c, these)))


async def put(host: Host, project_id: str, image: Image, names: Sequence[str]) -> Image:
    """Store the image under all of the names or none."""
    await release(host, await host.records.write(lambda c: write(host, c, project_id, image, names)), image)
    return await get(host, project_id, image.name)


async def remove(host: Host, project_id: str, names: Sequence[str]) -> list[Image]:
    """Remove all of the names or none."""
    if BASE in names:
        check_name(BASE)

    def delete(connection: sa.Connection) -> list[Image]:
        removed = []
        for name in names:
            if not (_is_name(name) and (found := _read(connection, project_id, table.c.name == name))):
                raise not_found(name)
            principal.require_agent_made(found[0].agent_id, f"the image {name!r}", "delete")
            connection.execute(table.delete().where(table.c.project_id == project_id, table.c.name == name))
            host.events.add(connection, project_id, None, "image_removed", {"image": name})
            removed += found
        return removed

    await release(host, removed := await host.records.write(delete))
    return removed
