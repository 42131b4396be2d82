"""Translates an E2B template's build into an image recipe."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import SecretStr

from torpor.bounds import AtMost
from torpor.e2b import naming
from torpor.e2b.bodies import Body, Word
from torpor.e2b.errors import unsupported
from torpor.errors import InvalidError
from torpor.images import recipe, references
from torpor.images.recipe import Configure, Copy, FromImage, FromRegistry, Login, Recipe, Run, Warm, Workdir

_BUILT_IN = {"e2bdev/base": "base", "e2bdev/code-interpreter": "code-interpreter"}
_SHELL = ["/bin/bash", "-c"]
_READY_SECONDS = 300
# E2B gives every image this user, with sudo.
_ADD_USER = """set -e
command -v bash > /dev/null || { echo "the image lacks bash, which E2B's SDKs need"; exit 1; }
id user > /dev/null 2>&1 || useradd --create-home --shell /bin/bash user || adduser -D -s /bin/bash user
! grep -q '^sudo:' /etc/group || usermod --append --groups sudo user || true
"""


class TemplateStep(Body):
    type: Word
    args: Annotated[list[recipe.Text], AtMost(2000)] = []  # those of ENV are names and values by turns
    files_hash: Word | None = None
    force: bool = False


class BuildRequest(Body):
    from_image: Word | None = None
    from_template: Word | None = None
    from_image_registry: Annotated[dict[Word, recipe.Text | None], AtMost(16)] | None = None
    force: bool = False
    steps: Annotated[list[TemplateStep], AtMost(recipe.MAX_STEPS - 3)] = []
    start_cmd: recipe.Text | None = None
    ready_cmd: recipe.Text | None = None

    @property
    def parent(self) -> str | None:
        """The image of ours that it begins with, if it does not come from a registry."""
        if self.from_template:
            return naming.image_name(self.from_template)
        return _BUILT_IN.get((self.from_image or "e2bdev/base").removesuffix(":latest"))


def _login(given: Mapping[str, Any] | None) -> Login | None:
    match given:
        case None:
            return None
        case {"type": "registry", "username": str(name), "password": str(password)}:
            return Login(username=name, password=SecretStr(password))
        case {"type": "gcp", "serviceAccountJson": str(account)}:
            return Login(username="_json_key", password=SecretStr(account))
    raise unsupported("this kind of registry login", "give a user name and a password")


def _step(step: TemplateStep, uploads: Mapping[str, str], env: dict[str, str]) -> recipe.Step:
    """Translate one step.

    `env` gathers the build's variables: the SDKs send ARG as ENV, so the image keeps neither.
    """
    match step.type.upper(), step.args:
        case "RUN", [command, *rest]:
            return Run(command=command, user=next(iter(rest), None) or None, env=env)
        case "COPY", [source, destination, *rest] if step.files_hash in uploads:
            owner, mode = [*rest, "", ""][:2]
            if mode.strip("01234567"):
                raise InvalidError(f"{mode[:20]!r} is not a mode; give one such as 0o755")
            return Copy(
                context=uploads[step.files_hash or ""],
                sources=[source],
                destination=destination,
                owner=owner or None,
                for_user=True,
                mode=int(mode, 8) if mode else None,
            )
        case "COPY", _:
            raise InvalidError("the files of a COPY step have not been uploaded; build again")
        case "ENV", pairs if len(pairs) % 2 == 0:
            env.update(Configure(env=env | dict(zip(pairs[::2], pairs[1::2], strict=True))).env)  # checked
            # PATH is the exception: without it a sandbox would not find what the build installed.
            return Configure(env={"PATH": env.pop("PATH")} if "PATH" in env else {})
        case "WORKDIR", [path]:
            return Workdir(path=path)
        case "USER", [name, *_]:
            return Configure(user=name)
    raise unsupported(f"the step {step.type[:20]} with {len(step.args)} arguments")


class Parent(NamedTuple):
    """The template that a build begins with."""

    image: str
    user: str
    env: Mapping[str, str]
    at_home: bool


class Translation(NamedTuple):
    recipe: Recipe
    added: int  # the steps added before the client's own
    env: dict[str, str]  # the build's variables at its end
    at_home: bool  # the template names no working folder, although its image has one


def translate(
    request: BuildRequest, parent: Parent | None, uploads: Mapping[str, str], names: Collection[str]
) -> Translation:
    """`names` are those that the template will get."""
    source: recipe.Source
    first: list[recipe.Step]
    if parent is not None:
        source, first = FromImage(name=parent.image), [Configure(user=parent.user, shell=_SHELL)]
    else:
        reference, login = request.from_image or "", _login(request.from_image_registry)
        # A template that is named after its own image must not be built on its former self.
        is_own = not set(names).isdisjoint(references.spellings(reference))
        source = FromRegistry(reference=reference, login=login, prefer_local=not is_own)
        add_user = Run(command=["/bin/sh", "-c", _ADD_USER], user="root")
        first = [add_user, Configure(user="user", shell=_SHELL), Workdir(path="/home/user")]
    env = dict(parent.env) if parent else {}
    steps = [*first, *(_step(step, uploads, env) for step in request.steps)]
    warm = None
    if request.start_cmd or request.ready_cmd:
        start, ready = request.start_cmd or "true", request.ready_cmd or None
        warm = Warm(start=start, ready=ready, env=env, timeout=_READY_SECONDS)
    afresh = request.force or any(step.force for step in request.steps)
    made = Recipe(source=source, steps=steps, warm=warm, pull=request.force, cache=not afresh)
    moved = any(isinstance(step, Workdir) for step in steps[len(first) :])
    return Translation(made, len(first), env, not moved and (parent is None or parent.at_home))
