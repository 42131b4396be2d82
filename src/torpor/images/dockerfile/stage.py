"""Turns a stage's instructions into steps. Variables come from the image, so this goes one at a time."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any

from e2b_dockerfile_utils import DockerfileHeredoc, chomp_heredoc_content, parse_heredoc
from pydantic import ValidationError

from torpor.errors import InvalidError
from torpor.images import modes
from torpor.images.dockerfile import mounts, words
from torpor.images.dockerfile.parsing import Instruction, is_url
from torpor.images.recipe import DEFAULT_PATH, Configure, FromDockerfile, HealthCheck, ImageConfig, Workdir
from torpor.images.steps import Add, AtUrl, Execute, Files, InContext, Inline, InStage, Mount, Placing
from torpor.units import parse_duration

Expand = Callable[[str], str]
Translated = Execute | Add | Workdir | Configure

_PORT = re.compile(r"(?:\S*:)?([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp))?")
_SIGNAL = re.compile(r"[1-9][0-9]?|(?:SIG)?[A-Z]{2,6}[12]?(?:[-+][0-9]{1,2})?", re.IGNORECASE)
_CHECKSUM = re.compile(r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}")
_SCRIPTS = "/dev/pipes"  # where Docker puts a here-document that is a program


def declare(
    instruction: Instruction,
    given: Mapping[str, str],
    outer: Mapping[str, str],
    variables: Mapping[str, str],
    scope: dict[str, str],
) -> None:
    """Put an ARG's names in `scope`. `given` are the build's arguments, and `outer` those before FROM."""
    for name, has_default, default in (word.partition("=") for word in instruction.words):
        if name in given:
            scope[name] = given[name]
        elif has_default:
            scope[name] = words.expand(default, variables, instruction.escape)
        elif name in outer:
            scope[name] = outer[name]


class Stage:
    """One FROM and what follows it, and the ARGs that are in scope as its instructions are translated."""

    def __init__(
        self,
        name: str,
        origin: Instruction,
        instructions: list[Instruction],
        source: FromDockerfile,
        outer: Mapping[str, str],
    ) -> None:
        self.name, self.origin, self.instructions = name, origin, instructions
        self.args: dict[str, str] = {}
        self._source, self._outer = source, outer
        self._has_cmd = False

    def step(self, instruction: Instruction, config: ImageConfig) -> Translated:
        with instruction.reporting_line():
            try:
                return self._step(instruction, config)
            except ValidationError as error:
                raise ValueError(
                    f"its {error.errors()[0]['loc'][0]} is empty, too long or malformed"
                ) from None

    def _step(self, instruction: Instruction, config: ImageConfig) -> Translated:
        variables, found = {"PATH": DEFAULT_PATH} | self.args | config.env, instruction.words
        argv = found if instruction.is_list else [*config.shell, *found]

        def expand(text: str) -> str:
            return words.expand(text, variables, instruction.escape)

        match instruction.keyword:
            case "RUN":
                return self._run(instruction, config, expand)
            case "COPY" | "ADD":
                return self._add(instruction, variables, expand)
            case "ARG":
                declare(instruction, self._source.args, self._outer, variables, self.args)
                return Configure()
            case "ENV" | "LABEL":
                pairs = dict(zip(map(expand, found[::3]), map(expand, found[1::3]), strict=True))
                return Configure(env=pairs) if instruction.keyword == "ENV" else Configure(labels=pairs)
            case "WORKDIR":
                return Workdir(path=expand(found[0]))
            case "USER":
                return Configure(user=expand(found[0]))
            case "SHELL":
                return Configure(shell=argv)
            case "EXPOSE":
                return Configure(ports=[_port(text) for text in " ".join(map(expand, found)).lower().split()])
            case "VOLUME":
                return Configure(volumes=list(map(expand, found)))
            case "STOPSIGNAL":
                if not _SIGNAL.fullmatch(signal := expand(found[0])):
                    raise ValueError("give a signal's name or number, such as SIGINT")
                return Configure(stop_signal=signal)
            case "MAINTAINER":
                return Configure(maintainer=found[0])
            case "HEALTHCHECK":
                return Configure(healthcheck=_health_check(instruction, config.shell))
            case "CMD":
                self._has_cmd = True
                return Configure(cmd=argv)
            case _:
                # As in Docker, a new ENTRYPOINT drops the CMD of the image below.
                return Configure(entrypoint=argv, cmd=None if self._has_cmd else [])

    def _context(self) -> Files:
        if self._source.context is None:
            raise ValueError("the build has no context")
        return InContext(upload=self._source.context)

    def _run(self, instruction: Instruction, config: ImageConfig, expand: Expand) -> Execute:
        options = [{name: expand(value) for name, value in each.items()} for each in instruction.mounts()]
        wanted = [mount for each in options if (mount := mounts.read(each, config.workdir, self._context))]
        text, documents = instruction.words[0], instruction.heredocs
        if instruction.is_list:
            command = instruction.words
        elif len(documents) == 1 and parse_heredoc(text):  # the document is the whole command
            if (text := _content(documents[0])).startswith("#!"):
                script = Inline(name="script", text=text, mode=0o755)
                text = f"{_SCRIPTS}/{script.name}"
                wanted.append(Mount(kind="bind", target=text, files=script, source=script.name))
            command = [*config.shell, text]
        else:
            command = [*config.shell, text + "".join(f"\n{each.content}{each.name}" for each in documents)]
        env = {name: value for name, value in self.args.items() if name not in config.env}
        return Execute(command=command, env=env, mounts=wanted, offline=instruction.flag("network") == "none")

    def _add(self, instruction: Instruction, variables: Mapping[str, str], expand: Expand) -> Add:
        flag, adds = instruction.flag, instruction.keyword == "ADD"
        paths, destination = list(map(expand, instruction.paths())), expand(instruction.words[-1])
        for path in paths:
            instruction.refuse_git(path)
        urls, local = list(filter(is_url, paths)), [path for path in paths if not is_url(path)]
        if urls and not adds:
            raise ValueError("only ADD takes a URL")
        if (checksum := expand(flag("checksum")).lower()) and not (
            _CHECKSUM.fullmatch(checksum) and len(paths) == len(urls) == 1
        ):
            raise ValueError("--checksum takes sha256:HEX, for a source that is one URL")
        modes.changed(0, mode := expand(flag("chmod")))
        user, _, group = expand(flag("chown")).partition(":")
        parts: list[tuple[Files, dict[str, Any]]] = []
        if local:
            own: dict[str, Any] = {"sources": local, "parents": flag("parents") == "true"}
            own |= {"unpack": adds and flag("unpack") != "false", "keep_owner": bool(flag("from"))}
            parts.append((InStage(name=flag("from")) if flag("from") else self._context(), own))
        parts += [(AtUrl(url=url, checksum=checksum), {"unpack": flag("unpack") == "true"}) for url in urls]
        for document in instruction.heredocs:
            text = _content(document)
            text = words.expand(text, variables, quotes=False) if document.expand else text
            parts.append((Inline(name=posixpath.basename(document.name), text=text), {}))
        shared = {
            "sources": ["*"],
            "destination": destination + "/" * (len(parts) > 1),
            "owner": f"{user or 0}:{group}" if group else user or None,
            "mode": mode,
            "exclude": list(map(expand, instruction.flags.get("exclude", ()))),
        }
        return Add(parts=[(files, Placing.model_validate(shared | own)) for files, own in parts])


def _content(document: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(document.content) if document.chomp else document.content


def _port(text: str) -> str:
    if not (port := _PORT.fullmatch(text)) or not 0 < int(port[1]) <= int(port[2] or port[1]) < 65536:
        raise ValueError(f"{text[:40]!r} is not a port")
    return text[port.start(1) :] + ("" if port[3] else "/tcp")


def _health_check(instruction: Instruction, shell: list[str]) -> HealthCheck | None:
    if not (command := instruction.words[1:]):
        return None
    given: dict[str, Any] = {}
    for name in instruction.flags:
        if name == "retries" and not re.fullmatch("[0-9]{1,9}", instruction.flag(name)):
            raise ValueError("--retries is a whole number")
        try:
            if value := parse_duration(instruction.flag(name)):  # 0 means the default
                given[name.replace("-", "_")] = value
        except InvalidError as error:
            raise ValueError(f"--{name}: {error.message}") from None
    return HealthCheck(command=command if instruction.is_list else [*shell, *command], **given)
