"""Turns a Dockerfile's instructions into steps. Variables come from the image, so this goes one at a time."""

from __future__ import annotations

import re

from pydantic import ValidationError

from torpor.images import dockerfile, words
from torpor.images.archives import ARCHITECTURE
from torpor.images.dockerfile import Instruction
from torpor.images.recipe import (
    DEFAULT_PATH,
    Configure,
    Copy,
    FromDockerfile,
    ImageConfig,
    Run,
    Step,
    Workdir,
)

_PLATFORM = {"PLATFORM": f"linux/{ARCHITECTURE}", "OS": "linux", "ARCH": ARCHITECTURE, "VARIANT": ""}
_PORT = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp))?")


class Stage:
    """A Dockerfile's one stage, and the ARGs that are in scope as its instructions are translated."""

    def __init__(self, source: FromDockerfile) -> None:
        self._source = source
        self._outer = {
            side + name: value for side in ("TARGET", "BUILD") for name, value in _PLATFORM.items()
        }
        self._args: dict[str, str] = {}
        self._has_cmd = False
        instructions = dockerfile.parse(source.text)
        start = [instruction.keyword for instruction in instructions].index("FROM")
        self.origin, self.instructions = instructions[start], instructions[start + 1 :]
        for instruction in instructions[:start]:
            with instruction.reporting_line():
                self._declare(instruction, self._outer, self._outer)
        with self.origin.reporting_line():
            self.image = words.expand(self.origin.words[0], self._outer, self.origin.escape)
            platform = words.expand(self.origin.flags.get("platform", ""), self._outer)
            if not self.image:
                raise ValueError("the image's name is empty")
        if platform and platform.lower().split("/")[:2] != ["linux", ARCHITECTURE]:
            reason = f"it asks for {platform[:40]}, and this host runs linux/{ARCHITECTURE}"
            raise dockerfile.refusal(self.origin.line, reason, "wrong_architecture")
        declared = {
            word.partition("=")[0] for one in instructions if one.keyword == "ARG" for word in one.words
        }
        self.unused_args = sorted(source.args.keys() - declared)

    def _declare(self, instruction: Instruction, scope: dict[str, str], variables: dict[str, str]) -> None:
        for name, has_default, default in (word.partition("=") for word in instruction.words):
            if name in self._source.args:
                scope[name] = self._source.args[name]
            elif has_default:
                scope[name] = words.expand(default, variables, instruction.escape)
            elif name in self._outer:
                scope[name] = self._outer[name]

    def step(self, instruction: Instruction, config: ImageConfig) -> Step:
        with instruction.reporting_line():
            try:
                return self._step(instruction, config)
            except ValidationError as error:
                raise ValueError(
                    f"its {error.errors()[0]['loc'][0]} is empty, too long or malformed"
                ) from None

    def _step(self, instruction: Instruction, config: ImageConfig) -> Step:
        variables = {"PATH": DEFAULT_PATH} | self._args | config.env
        argv = [*config.shell, instruction.text] if instruction.array is None else instruction.array

        def expand(text: str) -> str:
            return words.expand(text, variables, instruction.escape)

        match instruction.keyword:
            case "RUN":
                return Run(command=argv, env={k: v for k, v in self._args.items() if k not in config.env})
            case "COPY" | "ADD":
                *sources, destination = map(expand, instruction.words)
                mode = expand(instruction.flags.get("chmod", ""))
                if not re.fullmatch(r"0?[0-7]{0,4}", mode):
                    raise ValueError("write --chmod in octal, such as 755")
                if self._source.context is None:
                    raise ValueError("the build has no context")
                return Copy(
                    context=self._source.context,
                    sources=sources,
                    destination=destination,
                    owner=expand(instruction.flags.get("chown", "")) or None,
                    mode=int(mode, 8) if mode else None,
                    unpack=instruction.keyword == "ADD",
                )
            case "ARG":
                self._declare(instruction, self._args, variables)
                return Configure()
            case "ENV":
                return Configure(env={expand(name): expand(value) for name, value in instruction.pairs()})
            case "LABEL":
                return Configure(labels={expand(name): expand(value) for name, value in instruction.pairs()})
            case "WORKDIR":
                return Workdir(path=expand(instruction.text))
            case "USER":
                return Configure(user=expand(instruction.text))
            case "SHELL":
                return Configure(shell=argv)
            case "EXPOSE":
                return Configure(ports=[_port(text) for text in expand(instruction.text).lower().split()])
            case "CMD":
                self._has_cmd = True
                return Configure(cmd=argv)
            case _:
                # As in Docker, a new ENTRYPOINT drops the CMD of the image below.
                return Configure(entrypoint=argv, cmd=None if self._has_cmd else [])


def _port(text: str) -> str:
    if not (port := _PORT.fullmatch(text)) or not 0 < int(port[1]) <= int(port[2] or port[1]) < 65536:
        raise ValueError(f"{text[:40]!r} is not a port")
    return text if port[3] else f"{text}/tcp"
