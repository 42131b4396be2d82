"""A project's images by name. Their files are among the home's artifacts, like all that guests run on."""

from __future__ import annotations

import re

import sqlalchemy as sa

from torpor.core.builds import BASE
from torpor.core.host import Host
from torpor.errors import InvalidError, NotFoundError
from torpor.images.model import ImageInfo
from torpor.images.recipe import FromImage, ImageConfig, Install, Recipe, Run, Warm
from torpor.records import images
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
        ],
        warm=Warm(start=_LOAD, ready=_LOAD, timeout=600),
    )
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

    @property
    def config(self) -> ImageConfig:
        return ImageConfig.model_validate(self.model_dump())

    @property
    def info(self) -> ImageInfo:
        return ImageInfo.model_validate(self.model_dump())

    def warmed(self, warm: Warm, egress: list[str] | None) -> Image:
        if not (start := warm.start or [*self.entrypoint, *self.cmd]):
            raise InvalidError("`ready` needs a `start` command, since the image has no CMD or ENTRYPOINT")
        fields = {"start": start, "ready": warm.ready, "ready_timeout": warm.timeout, "egress": egress}
        return self.model_copy(update=fields)


def not_found(name: str) -> NotFoundError:
    return NotFoundError(f"there is no image {name[:100]!r}; see `torpor image ls`", code="image_not_found")


def check_name(name: str) -> None:
    if name == BASE:
        raise InvalidError("`base` is built in, and cannot be replaced or removed", code="image_built_in")
    if not _NAME.fullmatch(name):
        message = f"{name[:120]!r} is not a name for an image; use up to 100 letters, digits and ._:-"
        raise InvalidError(message, code="invalid_name")


def _read(connection: sa.Connection, project_id: str, *conditions: sa.ColumnElement[bool]) -> list[Image]:
    query = sa.select(table.c.description).where(table.c.project_id == project_id, *conditions)
    return [Image.model_validate(each) for each in connection.scalars(query.order_by(table.c.name))]


async def find(host: Host, project_id: str, name: str) -> Image | None:
    if name == BASE:
        digest = (await host.builds.image(project_id, BASE)).digest
        size = path.stat().st_size if (path := host.artifacts.path(digest)).exists() else None
        return Image(**BASE_CONFIG.model_dump(), name=BASE, digest=digest, size=size)
    if not _NAME.fullmatch(name):
        return None
    return next(iter(await host.records.read(lambda c: _read(c, project_id, table.c.name == name))), None)


def _promised(name: str) -> Image:
    image = Image(**BASE_CONFIG.model_dump(), name=name)
    return image.warmed(warm, None) if (warm := BUILT_IN[name].warm) else image


async def get(host: Host, project_id: str, name: str) -> Image:
    if found := await find(host, project_id, name):
        return found
    if name in BUILT_IN:
        return _promised(name)
    raise not_found(name)


async def listed(host: Host, project_id: str) -> list[Image]:
    own = await host.records.read(lambda connection: _read(connection, project_id))
    promised = [_promised(name) for name in sorted(BUILT_IN.keys() - {image.name for image in own})]
    return [await get(host, project_id, BASE), *promised, *own]


async def put(host: Host, project_id: str, image: Image) -> Image:
    """The same image under the same name keeps its date."""

    def write(connection: sa.Connection) -> list[Image]:
        former = _read(connection, project_id, table.c.name == image.name)
        if not (former and former[0].model_copy(update={"built_at": image.built_at}) == image):
            images.put(connection, project_id, image.name, image.digest or "", image)
            host.events.add(connection, project_id, None, "image_built", {"image": image.name})
        return former

    for former in await host.records.write(write):
        if former.digest != image.digest:
            host.builds.forget(former.digest)
    return await get(host, project_id, image.name)


async def remove(host: Host, project_id: str, name: str) -> Image:
    """Only the name goes. The file is collected once no sandbox or checkpoint needs it."""
    if name == BASE:
        check_name(name)
    if (image := await find(host, project_id, name)) is None:
        raise not_found(name)

    def write(connection: sa.Connection) -> None:
        connection.execute(table.delete().where(table.c.project_id == project_id, table.c.name == name))
        host.events.add(connection, project_id, None, "image_removed", {"image": name})

    await host.records.write(write)
    host.builds.forget(image.digest)
    return image
