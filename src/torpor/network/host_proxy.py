"""The proxy and the package mirrors that this host is configured with."""

from __future__ import annotations

import base64
import configparser
import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from torpor.errors import InvalidError
from torpor.network.rules import HOST_ALIAS, Rule, Target, parse_host
from torpor.toolchain import mirror

DEFAULT_PORTS = {"http": 80, "https": 443}
DEBIAN = Target("deb.debian.org", 80)

# A network with a transparent mirror resolves these names to a private address. Their owners, and not a
# guest, decide what else they resolve to, so exempting them gives a guest no address of its choosing.
_APT_INDEXES = (
    *("deb.debian.org", "security.debian.org"),
    *("archive.ubuntu.com", "security.ubuntu.com", "ports.ubuntu.com"),
)
_OTHER_INDEXES = (
    *("pypi.org", "files.pythonhosted.org", "registry.npmjs.org", "registry.yarnpkg.com"),
    *("conda.anaconda.org", "dl-cdn.alpinelinux.org"),
)
_MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Endpoint:
    """An http or https URL from the host's configuration."""

    scheme: str
    target: Target
    path: str
    authorization: bytes | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str) -> Endpoint:
        parts = urlsplit(url.strip())
        if parts.scheme not in DEFAULT_PORTS or not parts.hostname:
            raise ValueError("it must be an http:// or https:// URL")
        target = Target(parse_host(parts.hostname), parts.port or DEFAULT_PORTS[parts.scheme])
        if parts.username is None:
            return cls(parts.scheme, target, parts.path)
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        return cls(parts.scheme, target, parts.path, b"Basic " + base64.b64encode(login.encode()))

    @property
    def authority(self) -> str:
        return str(self.target).removesuffix(f":{DEFAULT_PORTS[self.scheme]}")

    @property
    def guest_target(self) -> Target:
        return (
            Target(HOST_ALIAS, self.target.port)
            if self.target.host in ("localhost", "127.0.0.1")
            else self.target
        )

    @property
    def guest_url(self) -> str:
        """The URL as a guest would use it. It has no login, which stays on the host."""
        return f"{self.scheme}://{replace(self, target=self.guest_target).authority}{self.path}"


@dataclass(frozen=True)
class HostProxy:
    """The host's proxies and package mirrors, and the environment that points a guest at the mirrors."""

    http_proxy: Endpoint | None = None
    https_proxy: Endpoint | None = None
    apt_proxy: Endpoint | None = None
    no_proxy: tuple[Rule, ...] = ()
    mirrors: frozenset[Target] = frozenset()
    apt_hosts: frozenset[str] = frozenset()
    guest_env: Mapping[str, str] = field(default_factory=dict)
    debian_mirror: Callable[[], mirror.Mirror] | None = None  # called on first use, as asking apt is slow

    @classmethod
    def of_host(
        cls, environ: Mapping[str, str], proxy: str | None, mirrors: Iterable[str], etc: Path = Path("/etc")
    ) -> HostProxy:
        """Read the environment and the settings of pip, npm and apt.

        `proxy` and `mirrors` are Torpor's own settings. Blocks.
        """
        pip, npm = _pip_settings(environ, etc), _npm_registry(environ, etc)
        index, extra = (
            _endpoints([pip.get("index-url", "")]),
            _endpoints(pip.get("extra-index-url", "").split()),
        )
        sources, apt_proxy = _apt_settings(etc / "apt")
        env = {}
        if index:
            env["PIP_INDEX_URL"] = env["UV_INDEX_URL"] = index[0].guest_url
        if extra:
            env["PIP_EXTRA_INDEX_URL"] = env["UV_EXTRA_INDEX_URL"] = " ".join(
                each.guest_url for each in extra
            )
        if plain := [str(each.guest_target) for each in index + extra if each.scheme == "http"]:
            env["PIP_TRUSTED_HOST"] = " ".join(host.removesuffix(":80") for host in plain)
        if npm:
            env["NPM_CONFIG_REGISTRY"] = npm[0].guest_url
        exempt = {Target(host, port) for host in _APT_INDEXES + _OTHER_INDEXES for port in (80, 443)}
        for each in (*index, *extra, *npm, *sources, *(_setting("TORPOR_MIRRORS", url) for url in mirrors)):
            exempt |= {each.target, each.guest_target}
        return cls(
            http_proxy=_proxy(environ, proxy, "http_proxy"),
            https_proxy=_proxy(environ, proxy, "https_proxy"),
            apt_proxy=apt_proxy,
            no_proxy=_no_proxy(environ.get("no_proxy") or environ.get("NO_PROXY", "")),
            mirrors=frozenset(exempt),
            apt_hosts=frozenset((*_APT_INDEXES, *(each.target.host for each in sources))),
            guest_env=env,
            debian_mirror=functools.cache(mirror.choose),
        )

    def debian_file(self, path: str) -> Endpoint | None:
        """Where the host's own mirror has this path of Debian's archive. It blocks."""
        match = re.fullmatch(r"/debian(-security)?(/(dists|pool)/.*)", path)
        # The mirror's server may hold more than the archive, and a guest gets only the archive.
        if match is None or self.debian_mirror is None or re.search(r"\.\.[/;]|\\|%", unquote(path)):
            return None
        chosen = self.debian_mirror()
        base = Endpoint.parse(chosen.security_url if match[1] else chosen.url)
        return None if base.target.host == DEBIAN.host else replace(base, path=base.path + match[2])

    def proxy_for(self, target: Target, *, plain_http: bool) -> Endpoint | None:
        if any(rule.matches(target) for rule in self.no_proxy):
            return None
        if target.host == "localhost" or (target.address and target.address.is_loopback):
            return None  # the proxy would take it for its own loopback
        if not plain_http:
            return self.https_proxy
        return self.apt_proxy if self.apt_proxy and target.host in self.apt_hosts else self.http_proxy


def _setting(name: str, url: str) -> Endpoint:
    try:
        return Endpoint.parse(url)
    except ValueError:  # its text may quote a password
        raise InvalidError(
            f"bad setting {name}: it must be an http:// or https:// URL", code="invalid_setting"
        ) from None


def _proxy(environ: Mapping[str, str], setting: str | None, variable: str) -> Endpoint | None:
    given = {"TORPOR_UPSTREAM_PROXY": setting} | {
        name: environ.get(name) for name in (variable, variable.upper(), "all_proxy", "ALL_PROXY")
    }
    for name, url in given.items():
        if url:
            if url.lower() == "none":
                return None
            # A proxy that cannot be used is an error. Going around it would be the worse surprise.
            hint = name if setting else f"{name} (TORPOR_UPSTREAM_PROXY overrides it, also with `none`)"
            return _setting(hint, url if "://" in url else f"http://{url}")
    return None


def _no_proxy(text: str) -> tuple[Rule, ...]:
    rules = []
    for entry in text.replace(",", " ").split():
        name = entry.removeprefix("*.").removeprefix(".")
        for spelling in (name, f"*.{name}"):
            with contextlib.suppress(InvalidError):
                rules.append(Rule.parse(spelling))
    return tuple(rules)


def _endpoints(urls: Iterable[str]) -> list[Endpoint]:
    """Parse the URLs that a guest could use, and skip `file:` and the like."""
    found = []
    for url in urls:
        with contextlib.suppress(ValueError):
            found.append(Endpoint.parse(url))
    return found


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MAX_FILE_BYTES)
    except OSError:
        return ""


def _home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or "/nonexistent")


def _pip_settings(environ: Mapping[str, str], etc: Path) -> dict[str, str]:
    config = Path(environ.get("XDG_CONFIG_HOME") or _home(environ) / ".config")
    files = [
        etc / "xdg/pip/pip.conf",
        etc / "pip.conf",
        _home(environ) / ".pip/pip.conf",
        config / "pip/pip.conf",
    ]
    if chosen := environ.get("PIP_CONFIG_FILE"):
        files = [] if chosen == "/dev/null" else [*files, Path(chosen)]
    parser = configparser.RawConfigParser(strict=False)
    for path in files:
        with contextlib.suppress(configparser.Error):
            parser.read_string(_text(path))
    sections = [parser[name] for name in ("global", "install") if name in parser]
    values = {key.replace("_", "-"): value for section in sections for key, value in section.items()}
    for variable in ("UV_INDEX_URL", "UV_DEFAULT_INDEX", "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"):
        if environ.get(variable):
            values["extra-index-url" if "EXTRA" in variable else "index-url"] = environ[variable]
    return values


def _npm_registry(environ: Mapping[str, str], etc: Path) -> list[Endpoint]:
    variables = {name.lower(): value for name, value in environ.items()}
    user_file = Path(variables.get("npm_config_userconfig") or _home(environ) / ".npmrc")
    text = f"{_text(etc / 'npmrc')}\n{_text(user_file)}"
    urls = re.findall(r"""(?im)^[ \t]*registry[ \t]*=[ \t]*["']?([^\s"']+)""", text)
    return _endpoints([variables.get("npm_config_registry", ""), *reversed(urls)])[:1]


def _apt_settings(folder: Path) -> tuple[list[Endpoint], Endpoint | None]:
    lists = [
        folder / "sources.list",
        *folder.glob("sources.list.d/*.list"),
        *folder.glob("sources.list.d/*.sources"),
    ]
    lines = [line.partition("#")[0] for path in lists for line in _text(path).splitlines()]
    sources = [word for line in lines if re.match(r"(?i)\s*(deb|uris:)", line) for word in line.split()]
    settings = "\n".join(map(_text, [*sorted(folder.glob("apt.conf.d/*")), folder / "apt.conf"]))
    proxies = _endpoints(re.findall(r'(?im)^[ \t]*Acquire::http::Proxy[ \t]+"([^"]*)"', settings)[-1:])
    return _endpoints(sources), proxies[0] if proxies else None
