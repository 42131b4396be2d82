"""Reads the fields of a service that take several forms."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torpor.compose.model import Port, Restart
from torpor.compose.nodes import Node, at
from torpor.compose.variables import read_env_file
from torpor.units import MIB, parse_duration, parse_size

_MAX_PORTS = 64
_RANGE = r"\d{1,5}(?:-\d{1,5})?"
_PORT = re.compile(rf"(?:(?:(.{{1,50}}):)?({_RANGE})?:)?({_RANGE})(?:/(\w+))?", re.ASCII)
_SIGNAL = r"(SIG)?(HUP|INT|QUIT|ABRT|KILL|USR1|USR2|ALRM|TERM|WINCH|PWR)|[1-9]|[1-5][0-9]|6[0-4]"
_HEALTH_TIMES = ("interval", "timeout", "start_period", "start_interval")
_RESTARTS: dict[str, Restart] = {
    "no": "never",
    "none": "never",
    "false": "never",
    "always": "always",
    "any": "always",
    "unless-stopped": "always",
    "on-failure": "on-failure",
}


def optional(node: Node) -> str | None:
    return node.text() or None if node else None


def words(node: Node) -> list[str] | None:
    """A command. Text is split as a shell would, but no shell runs it."""
    if not isinstance(node.value, str):
        return [each.text() for each in node.items()] if node else None
    try:
        return shlex.split(node.value)
    except ValueError as error:
        raise node.invalid(str(error).lower()) from None


def pairs(node: Node, unset: Mapping[str, str]) -> dict[str, str]:
    """A mapping, or a list of NAME=VALUE. A name with no value takes that in `unset`, or is left out."""
    if isinstance(node.value, list):
        split = (each.text().partition("=") for each in node.value)
        given = {name: value if equals else unset.get(name) for name, equals, value in split}
    else:
        given = {name: each.text() if each else unset.get(name) for name, each in node.mapping().items()}
    return {name: value for name, value in given.items() if value is not None}


def named(node: Node) -> dict[str, Node]:
    """A mapping of names to their options, or a list of names that have none."""
    if isinstance(node.value, list):
        return {each.text(): Node(None, each.line, each.path) for each in node.value}
    return node.mapping()


def seconds(node: Node) -> float:
    text = node.text()
    with at(node.place):
        return parse_duration(text)


def signal(node: Node) -> str | None:
    if (name := optional(node)) and not re.fullmatch(_SIGNAL, name, re.IGNORECASE | re.ASCII):
        raise node.invalid(f"{name[:80]!r} is not a signal that ends a program, such as SIGINT")
    return name


def environment(service: Node, folder: Path, variables: Mapping[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for entry in service["env_file"].items():
        is_long = isinstance(entry.value, dict)
        path = folder / (entry.only(("path", "required"))["path"] if is_long else entry).text()
        if not is_long or entry["required"].flag(True) or path.exists():
            with at(entry.place):
                found |= read_env_file(path, variables)
    return found | pairs(service["environment"], variables)


def health(node: Node) -> dict[str, Any]:
    node.only(("test", "retries", "disable", *_HEALTH_TIMES))
    found: dict[str, Any] = {name: seconds(node[name]) for name in _HEALTH_TIMES if node[name]}
    found |= {"retries": node["retries"].read(int)} if node["retries"] else {}
    found = {name: value for name, value in found.items() if value > 0}  # 0 leaves the image's
    if node["disable"].flag():
        return {"command": []}
    if isinstance((test := node["test"]).value, str):
        found["command"] = ["/bin/sh", "-c", test.text()]
    elif test.items():
        kind, rest = test.items()[0].choice("cmd", "cmd-shell", "none"), [e.text() for e in test.items()[1:]]
        if kind != "none" and not rest:
            raise test.invalid("the command is missing")
        found["command"] = {"cmd": rest, "cmd-shell": ["/bin/sh", "-c", " ".join(rest)], "none": []}[kind]
    return found


def restart(service: Node) -> Restart:
    if policy := service["deploy"]["restart_policy"]:
        return _RESTARTS[policy.only(("condition",))["condition"].choice("any", "none", "on-failure")]
    if (optional(service["restart"]) or "").startswith("on-failure:"):
        raise service["restart"].unsupported("Torpor cannot count restarts; write `on-failure` alone")
    return _RESTARTS[service["restart"].choice(*_RESTARTS)]


def limits(service: Node) -> dict[str, Any]:
    deploy = service["deploy"].only(("resources", "replicas", "restart_policy", "labels"))
    for count in (deploy["replicas"], service["scale"]):
        if count and count.read(int) != 1:
            raise count.unsupported("a service is one sandbox; fork the group for more")
    resources = deploy["resources"].only(("limits", "reservations"))
    resources["reservations"].only(("cpus", "memory"))
    most, found = resources["limits"].only(("cpus", "memory")), dict[str, Any]()
    if (cpus := most["cpus"] or service["cpus"]) and cpus.read(float):
        if not 0 < cpus.read(float) < math.inf:
            raise cpus.invalid("write a number of CPUs, such as 0.5")
        found["cpus"] = max(cpus.read(float), 0.25)
    sizes = {"memory_mb": (most["memory"] or service["mem_limit"], 128)}
    sizes["disk_mb"] = service["storage_opt"].only(("size",))["size"], 16
    for name, (node, least) in sizes.items():
        if text := optional(node):
            with at(node.place):
                size = parse_size(text, unit=1)
            found |= {name: max(math.ceil(size / MIB), least)} if size else {}
    return found


def ports(node: Node) -> list[Port]:
    found: dict[tuple[int, bool], Port] = {}
    for entry in node.items():
        for port in _ports(entry):
            if found.setdefault((port.port, port.tcp), port) is not port:
                raise entry.unsupported(f"port {port.port} can be published only once")
        if len(found) > _MAX_PORTS:
            raise entry.unsupported(f"a service can publish at most {_MAX_PORTS} ports")
    return list(found.values())


def _ports(entry: Node) -> list[Port]:
    if is_long := isinstance(entry.value, dict):
        entry.only(("target", "published", "host_ip", "protocol", "app_protocol", "mode", "name"))
        parts = [optional(entry[key]) for key in ("host_ip", "published", "target", "protocol")]
        text = "{}:{}:{}/{}".format(parts[0] or "127.0.0.1", parts[1] or "", parts[2], parts[3] or "tcp")
    else:
        text = entry.text()
    if not (match := _PORT.fullmatch(text)):
        raise entry.invalid(f"{text[:80]!r} is not a port; write a form such as 8080:80")
    address, published, target, protocol = match.groups()
    if (protocol or "tcp").lower() != "tcp":
        raise entry.unsupported(f"Torpor publishes TCP ports alone, not {protocol[:80]}")
    if address not in (None, "127.0.0.1", "0.0.0.0"):
        raise entry.unsupported("Torpor publishes a port on 127.0.0.1 or on 0.0.0.0")
    inner = _range(entry, target)
    outer = _range(entry, published) if published not in (None, "0") else [None] * len(inner)
    if len(inner) != len(outer):
        raise entry.invalid("the two ranges differ in length")
    if is_long and not published and (optional(entry["app_protocol"]) or "").lower() == "http":
        return [Port(entry.place, port, None, False, False) for port in inner]
    return [Port(entry.place, *pair, address == "0.0.0.0", True) for pair in zip(inner, outer, strict=True)]


def _range(entry: Node, text: str) -> range:
    first, _, last = text.partition("-")
    if not 0 < int(first) <= int(last or first) < 65536:
        raise entry.invalid(f"{text} is not a port from 1 to 65535, or a range of them")
    return range(int(first), int(last or first) + 1)
