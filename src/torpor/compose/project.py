"""Reads a whole Compose file, and refuses what Torpor cannot honour before anything starts."""

from __future__ import annotations

import functools
import graphlib
import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from torpor.compose import fields, nodes
from torpor.compose.fields import optional
from torpor.compose.merging import merge
from torpor.compose.model import COMPLETED, HEALTHY, STARTED, Build, Project, Service
from torpor.compose.nodes import Node
from torpor.compose.storage import StorageReader, references
from torpor.compose.variables import expand, read_env_file
from torpor.errors import InvalidError, LimitError

MAX_SERVICES = MAX_FILES = 32
_FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_HONOURED = """build command configs container_name cpus depends_on deploy entrypoint env_file environment
    healthcheck hostname image labels links mem_limit network_mode networks platform ports profiles
    pull_policy restart scale secrets stdin_open stop_grace_period stop_signal storage_opt tmpfs tty user
    volumes working_dir"""
# These ask for what a sandbox has anyway, or are for other tools.
_NEEDLESS = "annotations attach cpu_shares develop expose init logging mem_reservation shm_size"
_BUILD = ("context", "dockerfile", "args", "target", "secrets", "no_cache", "pull", "cache_from", "labels")

Source = str | os.PathLike[str] | Mapping[str, Any]  # a Compose file, or what one would hold


def find(path: Path) -> Path:
    """The Compose file that is at this path, or in this folder."""
    if not path.is_dir():
        return path
    if (file := next((path / name for name in _FILE_NAMES if (path / name).exists()), None)) is None:
        raise InvalidError(f"{path} has no {' or '.join(_FILE_NAMES)}", code="path_not_found")
    for override in (file.with_suffix(f".override.{suffix}") for suffix in ("yaml", "yml")):
        if override.exists():
            message = f"Torpor does not merge {override.name} unasked; name {file.name} to use that alone"
            raise InvalidError(message, code="compose_unsupported")
    return file


def load(
    path: Path,
    env: Mapping[str, str] | None = None,
    profiles: Collection[str] = (),
    files: Sequence[Source] | None = None,
) -> Project:
    """Read a file, or merge `files` with `path` as their folder.

    Variables come from `env`, this process's environment and `.env`, in that order.
    """
    if files is None:
        path, files = (file := find(path)).parent, [file]
    variables = _variables(path, env)
    root = _merged(path, files, variables)
    root.only(("version", "name", "services", "volumes", "networks", "secrets", "configs"))
    chosen = {*profiles, *filter(None, variables.get("COMPOSE_PROFILES", "").split(","))}
    active = {name: each for name, each in root["services"].mapping().items() if _is_in(each, chosen)}
    if not active:
        raise root["services"].invalid("there is no service to start")
    if len(active) > MAX_SERVICES:
        raise LimitError(f"{root['services'].place}: there are over {MAX_SERVICES}", code="compose_too_large")
    reader = _Reader(root, path, variables, active)
    services = {name: reader.service(name, each) for name, each in active.items()}
    reader.link(services)
    try:
        order = list(
            graphlib.TopologicalSorter({n: s.depends_on for n, s in services.items()}).static_order()
        )
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        raise active[cycle[0]]["depends_on"].invalid(
            f"{' -> '.join(cycle)} is a cycle", "compose_cycle"
        ) from None
    return Project(_name(root, path, variables), [services[name] for name in order])


def name_of(path: Path) -> str:
    """The project's name, for which its services need not be valid."""
    variables = _variables((file := find(path)).parent, None)
    root = nodes.load(file, lambda node: expand(node, variables) if node.path == "name" else node.text())
    return _name(root, file.parent, variables)


def _variables(folder: Path, env: Mapping[str, str] | None) -> dict[str, str]:
    dotenv, given = folder / ".env", {**os.environ, **(env or {})}
    return (read_env_file(dotenv, given) if dotenv.is_file() else {}) | given


def _merged(folder: Path, files: Sequence[Source], variables: Mapping[str, str]) -> Node:
    if not isinstance(files, list | tuple) or not 0 < len(files) <= MAX_FILES:
        raise InvalidError(f"`files` takes a list of 1 to {MAX_FILES} paths or mappings")

    def read(number: int, source: Source) -> Node:
        if isinstance(source, Mapping):
            return nodes.of_mapping(source, f"files[{number}]", lambda node: expand(node, variables))
        if not isinstance(source, str | os.PathLike):
            raise InvalidError(f"files[{number}] is neither a path nor a mapping")
        return nodes.load(folder / source, lambda node: expand(node, variables))

    return functools.reduce(merge, itertools.starmap(read, enumerate(files)))


def _name(root: Node, folder: Path, variables: Mapping[str, str]) -> str:
    own = re.sub(r"[^a-z0-9_-]", "", folder.name.lower()).lstrip("_-")[:64]
    return variables.get("COMPOSE_PROJECT_NAME") or optional(root["name"]) or own or "compose"


def _is_in(service: Node, profiles: set[str]) -> bool:
    own = {each.text() for each in service["profiles"].items()}
    return not own or "*" in profiles or bool(own & profiles)


class _Reader:
    def __init__(self, root: Node, folder: Path, variables: dict[str, str], active: dict[str, Node]) -> None:
        self._root, self._folder, self._variables, self._active = root, folder, variables, active
        self._storage = StorageReader(root, folder, variables)

    def service(self, name: str, node: Node) -> Service:
        node.only(f"{_HONOURED} {_NEEDLESS}".split())
        if not (optional(node["image"]) or node["build"]):
            raise node.invalid("a service needs an `image` or a `build`")
        networks, grace = self._networks(node), node["stop_grace_period"]
        aliases = [each for options in networks.values() for each in options["aliases"].items()]
        return Service(
            name=name,
            place=node.place,
            image=optional(node["image"]),
            build=self._build(node["build"]) if node["build"] else None,
            platform=optional(node["platform"]),
            pull=optional(node["pull_policy"]) == "always",
            entrypoint=fields.words(node["entrypoint"]),
            command=fields.words(node["command"]),
            user=optional(node["user"]),
            working_dir=optional(node["working_dir"]),
            stop_signal=fields.signal(node["stop_signal"]),
            stop_seconds=fields.seconds(grace) if grace else 10,
            health=fields.health(node["healthcheck"]),
            restart=fields.restart(node),
            tty=node["tty"].flag(),
            keeps_stdin=node["stdin_open"].flag() or node["tty"].flag(),
            env=fields.environment(node, self._folder, self._variables),
            labels=fields.pairs(node["labels"], {}),
            limits=fields.limits(node),
            is_offline=all(self._root["networks"][each]["internal"].flag() for each in networks),
            aliases=[each.text() for each in (node["container_name"], node["hostname"], *aliases) if each],
            depends_on=self._depends_on(node["depends_on"]),
            ports=fields.ports(node["ports"]),
            storage=self._storage.read(name, node),
        )

    def link(self, services: dict[str, Service]) -> None:
        """Apply and check what concerns two services."""
        for name, node in self._active.items():
            for entry in node["links"].items():
                other, _, alias = entry.text().partition(":")
                services[name].depends_on.setdefault(self._known(entry, other), STARTED)
                services[other].aliases += [alias] if alias else []
        owners = {name.lower(): name for name in services}
        for name, service in services.items():
            service.aliases = sorted({each.lower() for each in service.aliases} - {name.lower()})
            for alias in (name.lower(), *service.aliases):
                if owners.setdefault(alias, name) != name:
                    raise self._active[name].invalid(f"{owners[alias]} also has the name {alias[:80]}")
        networks = {name: self._networks(node).keys() for name, node in self._active.items()}
        for one, other in itertools.combinations(services, 2):
            if not networks[one] & networks[other]:
                first, second = self._active[one], self._active[other]
                cause = (
                    second["network_mode"] or first["network_mode"] or second["networks"] or first["networks"]
                )
                raise cause.unsupported(
                    f"this keeps {one} from {other}, but all of a group reach one another"
                )

    def _known(self, entry: Node, name: str) -> str:
        if name not in self._active:
            raise entry.invalid(f"there is no service {name[:80]!r}, or its profile is off")
        return name

    def _depends_on(self, node: Node) -> dict[str, str]:
        return {
            self._known(options, name): options["condition"].choice(STARTED, HEALTHY, COMPLETED)
            for name, options in fields.named(node).items()
            if options.only(("condition", "required", "restart"))["required"].flag(True)
            or name in self._active
        }

    def _networks(self, service: Node) -> dict[str, Node]:
        if (mode := optional(service["network_mode"])) == "none":
            return {}
        if mode not in (None, "bridge"):
            raise service["network_mode"].unsupported(f"Torpor cannot honour `network_mode: {mode[:80]}`")
        joined = fields.named(service["networks"]) or {"default": Node(None, service.line)}
        for name, options in joined.items():
            options.only(("aliases",))
            if name != "default" and name not in self._root["networks"].mapping():
                raise options.invalid(f"{name[:80]!r} is not among the file's `networks`")
            self._root["networks"][name].only(("name", "driver", "internal", "labels", "attachable"))
        return joined

    def _build(self, node: Node) -> Build:
        node = Node({"context": node}, node.line, node.path) if isinstance(node.value, str) else node
        context = optional(node.only(_BUILD)["context"]) or "."
        if "://" in context or context.startswith("git@"):
            raise node["context"].unsupported("Torpor builds from a local folder; clone the repository first")
        folder, secrets = self._folder / context, references(node["secrets"])
        return Build(
            dockerfile=folder / (optional(node["dockerfile"]) or "."),
            context=folder,
            args=fields.pairs(node["args"], self._variables),
            target=optional(node["target"]),
            secrets={id: self._storage.content("secrets", entry, source) for entry, source, id in secrets},
            cache=not node["no_cache"].flag(),
            pull=node["pull"].flag(),
        )
