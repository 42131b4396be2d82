"""A Dockerfile's stages, and the order in which to build those that its target needs."""

from __future__ import annotations

import re

from torpor.errors import InvalidError
from torpor.images import references
from torpor.images.archives import ARCHITECTURE
from torpor.images.dockerfile import parsing, words
from torpor.images.dockerfile.parsing import Instruction, refusal
from torpor.images.dockerfile.stage import Stage, declare
from torpor.images.recipe import FromDockerfile, Login

_PLATFORM = {"PLATFORM": f"linux/{ARCHITECTURE}", "OS": "linux", "ARCH": ARCHITECTURE, "VARIANT": ""}
_ALIASES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
_STAGE_NAME = re.compile(r"[a-z][a-z0-9._-]{0,199}")


def _why_foreign(platform: str) -> str | None:
    """Why this host cannot build for a platform, which may lack either of `linux/amd64`'s parts."""
    parts = [_ALIASES.get(part, part) for part in platform.lower().split("/")]
    if parts in ([""], ["linux"], [ARCHITECTURE]) or parts[:2] == ["linux", ARCHITECTURE]:
        return None
    return f"asks for {platform[:40]}, and this host runs linux/{ARCHITECTURE}"


def _name(origin: Instruction) -> str:
    if (name := "".join(origin.words[2:]).lower()) and not _STAGE_NAME.fullmatch(name):
        raise refusal(origin.line, "a stage's name begins with a letter, and has letters, digits and ._-")
    return name


class Plan:
    """`order` has each stage after those that it needs, and ends with the target."""

    def __init__(self, source: FromDockerfile) -> None:
        if why := _why_foreign(source.platform or ""):
            raise InvalidError(f"the build {why}", code="wrong_architecture")
        instructions = parsing.parse(source.text)
        starts = [index for index, each in enumerate(instructions) if each.keyword == "FROM"]
        names = [_name(instructions[start]) for start in starts]
        automatic = {side + name: value for side in ("TARGET", "BUILD") for name, value in _PLATFORM.items()}
        automatic["TARGETSTAGE"] = (source.target or names[-1] or "default").lower()
        self._outer = {name: source.args.get(name, value) for name, value in automatic.items()}
        for instruction in instructions[: starts[0]]:
            with instruction.reporting_line():
                declare(instruction, source.args, self._outer, self._outer, self._outer)
        self._stages = [
            Stage(name, instructions[start], instructions[start + 1 : end], source, self._outer)
            for name, start, end in zip(names, starts, [*starts[1:], None], strict=True)
        ]
        self.order: list[Stage] = []
        self._images: set[str] = set()  # those that the stages in `order` name
        self._visit(self._target(source.target), [])
        declared = {
            word.partition("=")[0] for one in instructions if one.keyword == "ARG" for word in one.words
        }
        self.unused_args = sorted(source.args.keys() - declared - automatic.keys())

    def registry_for(self, login: Login) -> str | None:
        """The one registry that may be shown this login."""
        if login.registry:
            return references.registry_of(f"{login.registry}/any")
        found = {references.registry_of(each) or "" for each in self._images - {"scratch", "base"}} - {""}
        if len(found) > 1:
            message = f"the Dockerfile pulls from {' and '.join(sorted(found))[:500]}"
            raise InvalidError(f"{message}; say with `registry` whose the login is", code="login_ambiguous")
        return min(found, default=None)

    def _named(self, name: str, before: int | None = None) -> Stage | None:
        return next((each for each in reversed(self._stages[:before]) if each.name == name.lower()), None)

    def _target(self, name: str | None) -> Stage:
        if stage := self._named(name) if name else self._stages[-1]:
            return stage
        names = ", ".join(each.name for each in self._stages if each.name)[:500] or "none with a name"
        message = f"the Dockerfile has no stage {str(name)[:100]!r} (it has {names})"
        raise InvalidError(message, code="stage_not_found")

    def base(self, stage: Stage) -> Stage | str:
        """What a stage begins with. As in Docker, the name of a later stage means an image here."""
        with stage.origin.reporting_line():
            if not (image := words.expand(stage.origin.words[0], self._outer, stage.origin.escape)):
                raise ValueError("the image's name is empty")
        return self._named(image, self._stages.index(stage)) or image

    def origin(self, name: str) -> Stage | str:
        """What `--from` names: a stage, by its name or its number, or else an image."""
        if not re.fullmatch(r"[0-9]{1,9}", name):
            return self._named(name) or name
        if int(name) >= len(self._stages):
            raise ValueError(f"there is no stage {name}; they count from 0 to {len(self._stages) - 1}")
        return self._stages[int(name)]

    def why_not_a_stage(self, stage: Stage, image: str) -> str:
        """An explanation for a FROM that found no image, if it has the name of a later stage."""
        if (later := self._named(image)) is None or later is stage:
            return ""
        return (
            f"the stage {later.name!r} comes later, on line {later.origin.line}, and FROM takes only an "
            "earlier stage, so that stages form no cycle"
        )

    def _visit(self, stage: Stage, path: list[Stage]) -> None:
        if stage in self.order:
            return
        with stage.origin.reporting_line():
            platform = words.expand(stage.origin.flag("platform"), self._outer)
        needs = [(stage.origin, base := self.base(stage))]
        if isinstance(base, str) and (why := _why_foreign(platform)):
            raise refusal(stage.origin.line, f"it {why}", "wrong_architecture")
        for instruction in stage.instructions:
            with instruction.reporting_line():
                needs += [(instruction, self.origin(name)) for name in instruction.origins()]
        path = [*path, stage]
        for instruction, needed in needs:
            if isinstance(needed, str):
                self._images.add(needed)
                continue
            if needed in path:
                cycle = [each.name or str(self._stages.index(each)) for each in path[path.index(needed) :]]
                raise refusal(instruction.line, f"the stages form a cycle: {' -> '.join([*cycle, cycle[0]])}")
            self._visit(needed, path)
        self.order.append(stage)
