"""Where this daemon answers over TCP. The sockets are bound here, and `torpor.daemon` serves them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import ipaddress
import json
import logging
import os
import random
import re
import socket
import urllib.parse
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from torpor import authorities, config, durable
from torpor.core.feature import Feature
from torpor.core.host import Host
from torpor.errors import InvalidError, SetupError
from torpor.network import self_signed
from torpor.network.authority import Authority
from torpor.settings import Section

_LOOPBACK = "127.0.0.1"
_BACKLOG = 2048
# Below the ports that the kernel gives to outgoing connections, one of which could take it between runs.
_LOOPBACK_PORTS = range(20000, 32000)

log = logging.getLogger(__name__)


def split_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:(\[[0-9a-fA-F:.]+\]|[\w.-]*):)?([0-9]{1,5})", text.strip(), re.ASCII)
    if match is None or int(match[2]) > 65535:
        raise ValueError(f"{text[:80]!r} is not HOST:PORT, such as 127.0.0.1:8420, 0.0.0.0:443 or [::]:443")
    return _LOOPBACK if match[1] is None else match[1].strip("[]") or "0.0.0.0", int(match[2])


@functools.cache  # so that the address that decides on TLS is the one that is bound
def _resolve(name: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    """Resolve an address to listen on. IPv4 sorts first, so that `localhost` is 127.0.0.1."""
    family, *_, address = min(socket.getaddrinfo(name, port, type=socket.SOCK_STREAM))
    return family, address


def _address(value: object) -> str:
    split_address(str(value))
    return str(value)


def _origin(url: str) -> str:
    url = url.strip().rstrip("/")
    if not re.fullmatch(r"https?://(\[[0-9a-f:.]+\]|[\w.-]+)(:[0-9]{1,5})?", url, re.ASCII | re.IGNORECASE):
        raise ValueError("write https://HOST or https://HOST:PORT, with no path")
    _ = urllib.parse.urlsplit(url).port  # raises if it is out of range
    return url.lower()


def _file(path: Path, info: ValidationInfo) -> Path:
    if "-----BEGIN" in str(path):  # errors about a file quote its name
        raise ValueError("give the path of a file, not what the file holds")
    return config.path_of(str(info.field_name), path)


class ServerSettings(Section):
    listen: Annotated[str, BeforeValidator(_address)] | None = None
    tls_cert: Annotated[Path, AfterValidator(_file)] | None = None
    tls_key: Annotated[Path, AfterValidator(_file)] | None = None
    tls_self_signed: bool = False
    no_tls: bool = False  # plain HTTP even beyond loopback
    public_url: Annotated[str, AfterValidator(_origin)] | None = None
    listener_domain: str | None = None

    @property
    def asks_for_tls(self) -> bool:
        return bool(self.tls_cert or self.tls_self_signed)

    @property
    def scheme(self) -> str:
        """`https`, unless `listen` is loopback or the operator has declined TLS."""
        plain = self.no_tls or self.listen is None
        if self.listen and not plain:
            with contextlib.suppress(OSError, UnicodeError):  # binding it fails too, and says why
                plain = ipaddress.ip_address(_resolve(*split_address(self.listen))[1][0]).is_loopback
        return "http" if plain and not self.asks_for_tls else "https"

    def refuse_contradictions(self) -> None:
        for wrong, problem in (
            (self.tls_key and not self.tls_cert, "--tls-key needs --tls-cert"),
            (self.tls_cert and self.tls_self_signed, "give --tls-cert or --tls-self-signed, not both"),
            (self.no_tls and self.asks_for_tls, "give --no-tls or a certificate, not both"),
            (self.asks_for_tls and not self.listen, "TLS needs --listen HOST:PORT"),
            (self.listener_domain and not self.listen, "--listener-domain needs --listen HOST:PORT"),
        ):
            if wrong:
                raise InvalidError(f"{problem} (as an option or a setting)", code="invalid_setting")


class Serving(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.settings = ServerSettings.load()
        self.listening: socket.socket | None = None
        self.listen_url: str | None = None
        self.authority: Authority | None = None  # if the server makes its own certificate
        self.loopback: asyncio.Future[socket.socket] = asyncio.get_running_loop().create_future()
        self._loopback_url: str | None = None
        self._port_file = host.home / "loopback.json"
        self._open = contextlib.ExitStack()

    async def start(self) -> None:
        if self.settings.listen is not None:
            self._listen(*split_address(self.settings.listen))
        if self._port_file.exists():
            self.loopback_url()

    async def close(self) -> None:
        self._open.close()

    def url(self) -> str:
        """The base URL of links that are given to people."""
        return self.settings.public_url or self.listen_url or self.loopback_url()

    def fingerprint(self) -> str | None:
        return authorities.fingerprint(self.authority.certificate) if self.authority else None

    def loopback_url(self) -> str:
        """The URL of plain HTTP for this machine alone.

        The port opens at the first call, and again at each start of the daemon.
        """
        if self._loopback_url is None:
            former = self._former_port()
            listener = self._bind_loopback(former)
            port = listener.getsockname()[1]
            if port != former:
                durable.write(self._port_file, json.dumps({"format": 1, "port": port}).encode())
                if former is not None:
                    log.warning("port %d is taken, so links to it are dead; now using %d", former, port)
            self._loopback_url = f"http://{_LOOPBACK}:{port}"
            self.loopback.set_result(listener)
        return self._loopback_url

    def _listen(self, name: str, port: int) -> None:
        try:
            self.listening = self._bind(name, port)
        except (OSError, UnicodeError) as error:
            reason = os.strerror(number) if (number := getattr(error, "errno", 0) or 0) > 0 else error
            message = f"cannot listen on {self.settings.listen} ({reason}); give --listen another address"
            raise SetupError(message, code="listen_failed") from error
        bound, port = self.listening.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        secure = self.settings.scheme == "https"
        if secure and not self.settings.tls_cert:
            self.authority = self_signed.authority_for(self.host.operator_key)
        if not secure and not address.is_loopback:
            log.warning("with --no-tls, API keys reach this server in the clear")
        if secure and (self.settings.public_url or "").startswith("http:"):
            log.warning("this server speaks TLS, but --public-url says http://; write https://, or --no-tls")
        shown = _LOOPBACK if address.is_unspecified else f"[{name}]" if ":" in name else name
        self.listen_url = f"{'https' if secure else 'http'}://{shown}:{port}"

    def _bind(self, name: str, port: int) -> socket.socket:
        family, address = _resolve(name, port)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=name == "::")
        return self._open.enter_context(listener)

    def _bind_loopback(self, former: int | None) -> socket.socket:
        for port in filter(None, (former, *random.sample(_LOOPBACK_PORTS, 20))):
            with contextlib.suppress(OSError):
                return self._bind(_LOOPBACK, port)
        return self._bind(_LOOPBACK, 0)

    def _former_port(self) -> int | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if 0 < (port := int(json.loads(self._port_file.read_bytes())["port"])) < 65536:
                return port
        return None
