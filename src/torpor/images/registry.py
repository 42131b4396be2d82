"""Pulls with skopeo, which brings the mirrors, certificates and logins that the host's user has set up."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import ipaddress
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torpor.errors import (
    ForbiddenError,
    NotFoundError,
    TorporError,
    UnavailableError,
)
from torpor.images.archives import ARCHITECTURE, wrong_architecture
from torpor.images.layers import too_large
from torpor.images.logins import without_logins
from torpor.images.recipe import Login

_POLICY = "/etc/containers/policy.json"
_SIZE_CHECK = 0.5
_MAX_OUTPUT = 16_384


@dataclass(frozen=True)
class Network:
    """The network namespace and the proxy that are skopeo's only way out."""

    wrapper: list[str]  # the command that it runs under
    descriptor: int  # which the wrapper inherits
    proxy: str


def _is_loopback(host: str) -> bool:
    name = re.sub(r":[0-9]+$", "", host).strip("[]")
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"


def _failure(reference: str, output: str) -> TorporError:
    """The error for a failed pull.

    It goes by skopeo's message, as its exit codes do not tell these causes apart.
    """
    detail = (re.findall(r'level=fatal msg="(.*)"', output) or [output.strip()])[-1].replace('\\"', '"')[
        -600:
    ]
    # The reference is repeated in the message, and may itself contain any of the words looked for.
    words = detail.replace(re.split(r"[:@]", reference.partition("/")[2])[0], "").lower()
    if "no image found in" in words:
        return wrong_architecture(f"other platforms than linux/{ARCHITECTURE}")
    if re.search(r"unauthorized|authentication required|invalid username|denied|forbidden", words) and (
        "permission denied" not in words
    ):
        return ForbiddenError(
            f"the registry refused the login for {reference}, or hides that there is no such image; check "
            f"the name, and give a username and password ({detail})",
            code="registry_login_refused",
        )
    if re.search(r"manifest unknown|name unknown|not found", words):
        return NotFoundError(
            f"the registry has no {reference}; check the name and the tag ({detail})", code="image_not_found"
        )
    return UnavailableError(f"cannot pull {reference}: {detail}", code="registry_unavailable")


def _token(login: Login) -> str:
    return base64.b64encode(f"{login.username}:{login.password.get_secret_value()}".encode()).decode()


def _size(folder: Path) -> int:
    total = 0
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


async def pull(
    skopeo: str,
    reference: str,
    login: Login | None,
    host_logins: bool,
    network: Network,
    folder: Path,
    limit: int,
    log: Callable[[str], None],
) -> None:
    """Copy the image that a normalised reference names into `folder`, in skopeo's `dir:` format.

    Without `host_logins`, it leaves a second folder beside that one.
    """
    host = reference.partition("/")[0]
    argv = [skopeo, "--override-os=linux", f"--override-arch={ARCHITECTURE}", "copy", "--remove-signatures"]
    if not (os.path.exists(_POLICY) or os.path.exists(Path.home() / ".config/containers/policy.json")):
        argv.insert(1, "--insecure-policy")  # the policy that skopeo's packages install: ask for no signature
    if _is_loopback(host):  # as Docker does
        argv.append("--src-tls-verify=false")
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    if not host_logins:
        options, env = await asyncio.to_thread(without_logins, folder.with_suffix(".home"), reference)
        argv += options

    async def relay(stream: asyncio.StreamReader) -> str:
        tail = ""
        while chunk := await stream.read(_MAX_OUTPUT):
            log(text := chunk.decode(errors="replace"))
            tail = (tail + text)[-_MAX_OUTPUT:]
        return tail

    # The password goes in a file without a name: any user of the host can read a command line.
    with open(os.memfd_create("login"), "w") as logins:
        if login or not host_logins:
            json.dump({"auths": {host: {"auth": _token(login)}} if login else {}}, logins)
            logins.flush()
            argv.append(f"--src-authfile=/proc/self/fd/{logins.fileno()}")
        process = await asyncio.create_subprocess_exec(
            *network.wrapper,
            *argv,
            f"docker://{reference}",
            f"dir:{folder}",
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            pass_fds=[logins.fileno(), network.descriptor],
            env=env | {"HTTP_PROXY": network.proxy, "HTTPS_PROXY": network.proxy},
        )
    assert process.stdout
    output = asyncio.create_task(relay(process.stdout))
    try:
        while not (await asyncio.wait([output], timeout=_SIZE_CHECK))[0]:
            if await asyncio.to_thread(_size, folder) > limit:
                raise too_large(limit)
        if await process.wait():
            raise _failure(reference, output.result())
    finally:
        output.cancel()
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
