"""Follows a recipe, step by step, to an image file.

Layers are flattened when a command must run on them, and at the end.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import posixpath
import shlex
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from torpor.errors import InvalidError, TorporError
from torpor.images import origins, packages, references, running, sources
from torpor.images.cache import Blob
from torpor.images.dockerfile.parsing import refusal
from torpor.images.dockerfile.plan import Plan
from torpor.images.dockerfile.stage import Stage
from torpor.images.recipe import (
    Configure,
    Copy,
    FromArchive,
    FromDockerfile,
    FromImage,
    FromRegistry,
    ImageConfig,
    Install,
    Login,
    Run,
    Step,
    Workdir,
)
from torpor.images.steps import Add, Execute, Files, InContext, Placing
from torpor.images.workshop import Draft, Workshop


def _described(step: Step) -> str:
    match step:
        case Run(command=command):
            return f"run {command if isinstance(command, str) else shlex.join(command)}"
        case Install():
            return f"{step.kind} {shlex.join(step.packages)}"
        case Copy():
            return f"copy to {step.destination}"
        case Workdir():
            return f"workdir {step.path}"
    words = [*(["env", *step.env] if step.env else []), *(["user", step.user] if step.user else [])]
    return " ".join(words) or "settings"


@contextlib.contextmanager
def _prefix_errors(where: str) -> Iterator[None]:
    try:
        yield
    except TorporError as error:
        raise type(error)(f"{where}: {error.message}", code=error.code, retryable=error.retryable) from error
    except ValidationError as error:
        raise InvalidError(f"{where}: {error.errors()[0]['msg']}") from error


def _absolute(draft: Draft, path: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(draft.config.workdir, path)).lstrip("/")


class Builder:
    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        self._plan: Plan | None = None
        self._login: Login | None = None
        self._registry: str | None = None  # the only one that gets the login
        self._built: dict[Stage | str, Draft] = {}  # a Dockerfile's stages, and the images that it names
        self._wrote_volumes = False
        self.wrote_health_check = False  # as against one that came with the image below

    async def build(self) -> tuple[Blob, ImageConfig]:
        """Run the recipe. Returns the image, in the workshop's folder, and its settings."""
        shop, draft = self._shop, await self._begin()
        for number, step in enumerate(shop.recipe.steps, 1):
            title = _described(step)[:200]
            shop.log(f"==> step {number}: {title}\n")
            with _prefix_errors(f"step {number} ({title})"):
                await self._apply(draft, step)
        accounts = [] if draft.config.user == draft.known_user else [draft.config.user]
        job = {"accounts": accounts, "volumes": draft.config.volumes}
        if not (draft.layers or accounts or self._wrote_volumes):
            return draft.root, draft.config
        key = draft.key("pack", accounts, *draft.config.volumes)
        image = await shop.cached(key, lambda: shop.work("pack", draft, None, **job), quiet=True)
        shop.show_warnings(image)
        return image, draft.config

    async def _begin(self) -> Draft:
        match source := self._shop.recipe.source:
            case FromImage():
                return await origins.from_catalogue(self._shop, source.name)
            case FromRegistry(prefer_local=True, short_names=True):
                return await origins.from_line(self._shop, source.reference, source.login)
            case FromRegistry():
                find = origins.from_either if source.prefer_local else origins.from_registry
                return await find(self._shop, source.reference, source.login)
            case FromArchive():
                return await origins.from_archive(self._shop, source)
            case FromDockerfile():
                self._plan, self._login = await asyncio.to_thread(Plan, source), source.login
                self._registry = self._plan.registry_for(source.login) if source.login else None
                if unused := ", ".join(self._plan.unused_args):
                    self._shop.log(f"warning: the Dockerfile has no ARG for {unused}\n")
                for stage in self._plan.order:
                    self._built[stage] = await self._build_stage(self._plan, stage)
                return self._built[self._plan.order[-1]]

    async def _build_stage(self, plan: Plan, stage: Stage) -> Draft:
        if len(plan.order) > 1:
            self._shop.log(f"==> line {stage.origin.line}: {stage.origin.title}\n")
        if isinstance(base := plan.base(stage), Stage):
            stage.args |= base.args
        try:
            with _prefix_errors(f"Dockerfile line {stage.origin.line}"):
                below = await self._found(base)
        except TorporError as error:
            if isinstance(base, str) and (why := plan.why_not_a_stage(stage, base)):
                failure = error.message.partition(": ")[2]
                raise refusal(stage.origin.line, f"{why}. Nor is it an image: {failure}") from error
            raise
        draft = dataclasses.replace(below, layers=list(below.layers))
        for instruction in stage.instructions:
            self._shop.log(f"==> line {instruction.line}: {instruction.title}\n")
            step = await asyncio.to_thread(stage.step, instruction, draft.config)
            with _prefix_errors(f"Dockerfile line {instruction.line} ({instruction.title})"):
                await self._apply(draft, step)
        return draft

    async def _found(self, origin: Stage | str) -> Draft:
        if isinstance(origin, str) and origin not in self._built:
            login = self._login if references.registry_of(origin) == self._registry else None
            self._built[origin] = await origins.from_line(self._shop, origin, login)
        return self._built[origin]

    async def _stage_named(self, name: str) -> Draft:
        assert self._plan
        return await self._found(self._plan.origin(name))

    async def _apply(self, draft: Draft, step: Step | Add | Execute) -> None:
        shop = self._shop
        match step:
            case Configure():
                draft.config = step.applied_to(draft.config)
                self._wrote_volumes |= bool(step.volumes)
                self.wrote_health_check |= step.healthcheck is not None
            case Workdir():
                await self._make_folder(draft, path := _absolute(draft, step.path), draft.config.user)
                draft.config = draft.config.model_copy(update={"workdir": path})
            case Copy():
                placing = Placing(
                    **step.model_dump(include={"sources", "destination", "unpack"}),
                    owner=step.owner or (draft.config.user if step.for_user else None),
                    mode="" if step.mode is None else f"{step.mode:o}",
                )
                await self._copy(draft, InContext(upload=step.context), placing, may_match_nothing=False)
            case Add():
                for files, placing in step.parts:
                    await self._copy(draft, files, placing, may_match_nothing=True)
            case Install() | Run():
                run = packages.command(step) if isinstance(step, Install) else step
                argv = [*draft.config.shell, run.command] if isinstance(run.command, str) else run.command
                command = Execute(command=argv, env=run.env, user=run.user)
                draft.layers.append(
                    await running.run(shop, draft, command, self._stage_named, installs=run is not step)
                )
            case Execute():
                draft.layers.append(await running.run(shop, draft, step, self._stage_named))

    async def _make_folder(self, draft: Draft, path: str, owner: str) -> None:
        shop, job = self._shop, {"path": path, "owner": owner}
        key = draft.key("folder", job)
        made = await shop.cached(key, lambda: shop.work("folder", draft, path=path, owner=owner), quiet=True)
        draft.layers.append(made)

    async def _copy(self, draft: Draft, files: Files, placing: Placing, *, may_match_nothing: bool) -> None:
        shop, reuse = self._shop, self._shop.recipe.cache
        slash = "/" if posixpath.basename(placing.destination) in ("", ".", "..") else ""
        step = placing.model_dump() | {"destination": _absolute(draft, placing.destination) + slash}
        job: dict[str, Any] = {"step": step, "may_match_nothing": may_match_nothing}
        source = await sources.locate(shop, files, self._stage_named)

        async def make() -> Blob:
            made = await shop.work("copy", draft, files=await source.job(), **job)
            # If only times or other files in the source have changed, the former layer stands.
            key = draft.key("copied", made.facts["identity"])
            return await shop.cached(key, lambda: asyncio.sleep(0, made), reuse=reuse)

        draft.layers.append(await shop.cached(draft.key("copy", source.key, job), make, reuse=reuse))
