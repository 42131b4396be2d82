"""The images that a build begins with: from the catalogue, a registry, an archive or nothing."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import Sequence

from torpor.errors import NotFoundError, TorporError
from torpor.images import references
from torpor.images.cache import Blob, key_of
from torpor.images.recipe import FromArchive, ImageConfig, Login
from torpor.images.workshop import Draft, Workshop

_SETTINGS_READ = 2  # grows when imports come to record more of an image's settings


def _imported(shop: Workshop, root: Blob) -> Draft:
    shop.show_warnings(root)
    config = ImageConfig.model_validate(root.facts["config"])
    return Draft(root, config, config.user)


async def _local(
    shop: Workshop, names: Sequence[str], *, or_registry: bool, strict: bool = False
) -> Draft | None:
    found = await shop.host.local_image(names, shop.folder, or_registry=or_registry, strict=strict)
    if found is None:
        return None
    name, root, config, layers = found
    shop.log(f"==> from {name}\n")
    return Draft(root, config, config.user, layers)


async def from_catalogue(shop: Workshop, name: str) -> Draft:
    if draft := await _local(shop, [name], or_registry=False):
        return draft
    raise NotFoundError(f"there is no image {name!r}; see `torpor image ls`", code="image_not_found")


async def from_registry(shop: Workshop, reference: str, login: Login | None) -> Draft:
    reference = references.normalise(reference)
    shop.log(f"==> from {reference}\n")

    async def pull() -> Blob:
        await shop.host.pull(reference, login, folder := shop.scratch(), shop.log)
        image = await shop.work("import", pulled=str(folder))
        await asyncio.to_thread(shutil.rmtree, folder)
        return image

    # The login is in the key, so that the cache gives an image to nobody who could not pull it.
    given = login and [login.username, login.password.get_secret_value()]
    key = key_of("pull", _SETTINGS_READ, reference, given, shop.host.pull_scope)
    return _imported(shop, await shop.cached(key, pull, reuse=not shop.recipe.pull))


async def from_either(shop: Workshop, reference: str, login: Login | None) -> Draft:
    """The local image that has the reference as its name, in any spelling, or else the registry's."""
    local = await _local(shop, [] if shop.recipe.pull else references.spellings(reference), or_registry=True)
    return local or await from_registry(shop, reference, login)


async def from_line(shop: Workshop, image: str, login: Login | None) -> Draft:
    """The image that a Dockerfile names."""
    if image == "scratch":
        return _imported(shop, await shop.cached(key_of("scratch"), lambda: shop.work("import"), quiet=True))
    # A short name is as likely to mean an agent's image as a registry's, so an admin must say which.
    short = [] if "/" in image else [image, image.removesuffix(":latest")]
    return await _local(shop, short, or_registry=True, strict=True) or await from_either(shop, image, login)


async def from_archive(shop: Workshop, source: FromArchive) -> Draft:
    shop.log("==> from an archive\n")

    async def unpack() -> Blob:
        try:
            return await shop.work("import", archive=await shop.upload(source.upload), tag=source.tag)
        except TorporError:
            await asyncio.to_thread(shop.cache.forget, source.upload)
            raise

    key = key_of("import", _SETTINGS_READ, source.upload, source.tag)
    return _imported(shop, await shop.cached(key, unpack))
