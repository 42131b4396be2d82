"""The catalogue of images, and builds. A recipe names uploads by digest, and never a path on the server."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from typing import Annotated

from fastapi import Path, Request, Response
from pydantic import BaseModel

from torpor.bounds import Word
from torpor.core.host import coded_errors
from torpor.features.images import catalogue
from torpor.features.images.catalogue import Image
from torpor.features.images.committing import commit_image
from torpor.features.images.feature import Images
from torpor.images.recipe import Recipe
from torpor.routes.access import Operator, Read, Run
from torpor.routes.common import Body, make_router
from torpor.routes.redaction import image_for
from torpor.routes.streaming import BYTES, LINES, json_lines, streamed_body

router = make_router("images")

_MAX_UNSENT = 4 << 20


class Order(Body):
    name: Word | None = None
    recipe: Recipe


class Commit(Body):
    name: Word


class Upload(BaseModel):
    digest: str
    present: bool


class Logged(BaseModel):
    log: str


class Built(BaseModel):
    image: Image


class Pruned(BaseModel):
    freed_bytes: int


@router.post("/image-uploads", openapi_extra={"requestBody": {"content": BYTES}})
async def upload_for_image(call: Run, request: Request) -> Upload:
    """Upload an image archive, or a build's context as a tar. A recipe names it by the reply's digest."""
    declared = request.headers.get("content-length", "")
    body, size = streamed_body(request), int(declared) if declared.isdecimal() else 0
    return Upload(digest=await call.host.use(Images).upload(call.project_id, body, size), present=True)


@router.get("/image-uploads/{digest}")
async def get_image_upload(call: Run, digest: Annotated[str, Path(pattern="^[0-9a-f]{64}$")]) -> Upload:
    """Say whether the server already has an upload, so that a client need not send it."""
    return Upload(digest=digest, present=await call.host.use(Images).has_upload(call.project_id, digest))


@router.post("/images", response_class=Response, responses=LINES)
async def build_image(call: Run, body: Order) -> Response:
    """Build an image from a recipe.

    The reply is JSON lines of `{"log"}`, then `{"image"}`. Without an idempotency key, hanging up stops the
    build.
    """
    unsent, changed = "", asyncio.Event()

    def log(text: str) -> None:
        nonlocal unsent
        unsent = (unsent + text)[-_MAX_UNSENT:]
        changed.set()

    async def lines() -> AsyncGenerator[BaseModel, None]:
        nonlocal unsent
        images = call.host.use(Images)
        build = asyncio.ensure_future(
            call.once(Image, lambda _: images.build(call.project_id, body.name, body.recipe, log))
        )
        build.add_done_callback(lambda _: changed.set())
        try:
            while unsent or not build.done():
                await changed.wait()
                changed.clear()
                text, unsent = unsent, ""
                if text:
                    yield Logged(log=text)
            with coded_errors():
                yield Built(image=build.result())
        finally:
            build.cancel()

    return json_lines(lines())


@router.post("/sandboxes/{sandbox}/commit")
async def commit_sandbox(call: Run, sandbox: str, body: Commit) -> Image:
    """Make an image of a sandbox's present files. The sandbox goes on."""
    found = await call.sandbox(sandbox)
    return image_for(call, await call.once(Image, lambda r: commit_image(call.host, found.id, body.name, r)))


@router.get("/images")
async def list_images(call: Read) -> list[Image]:
    """List the images in the catalogue."""
    return [image_for(call, each) for each in await catalogue.listed(call.host, call.project_id)]


@router.get("/images/{name:path}")
async def get_image(call: Read, name: str) -> Image:
    """Describe an image in the catalogue."""
    return image_for(call, await catalogue.get(call.host, call.project_id, name))


@router.delete("/images/{name:path}")
async def remove_image(call: Run, name: str) -> Image:
    """Remove an image. Its sandboxes and checkpoints are not affected."""

    async def work(_: object) -> Image:
        return (await catalogue.remove(call.host, call.project_id, [name]))[0]

    return await call.once(Image, work)


@router.delete("/image-cache")
async def prune_image_cache(call: Operator) -> Pruned:
    """Empty the cache of build steps and uploads."""
    return Pruned(freed_bytes=await asyncio.to_thread(call.host.use(Images).cache.trim, 0))
