"""Checks of the settings, the folders and the kernel."""

from __future__ import annotations

import os
import platform
import subprocess
import tempfile

from torpor import config, plugins, settings
from torpor.cli.checks import Check, CheckContext
from torpor.errors import SetupError
from torpor.toolchain import debian, ensure_program, host
from torpor.units import format_size

_HOME_BYTES = 1 << 30


def _kernel(context: CheckContext) -> str:
    debian.machine()
    try:
        process = os.pidfd_open(os.getpid())
        try:
            os.waitid(os.P_PIDFD, process, os.WEXITED | os.WNOHANG)
        finally:
            os.close(process)
    except ChildProcessError:
        pass  # the kernel understood, and this process is not its own child
    except (OSError, AttributeError) as error:
        message = f"cannot follow a process by descriptor ({error}); use Linux 5.4 or later, or WSL 2"
        raise SetupError(message, code="unsupported_host") from error
    return f"Linux {platform.release()} on {platform.machine()}"


def _settings(context: CheckContext) -> str:
    for package in ("torpor.daemon", "torpor.routes.v1"):
        plugins.modules(package)
    for section in settings.Section.__subclasses__():
        section.load()
    settings.refuse_unknown_keys()
    return f"from the environment and {file}" if (file := config.config_file()).exists() else "no config file"


def _home(context: CheckContext) -> str:
    free = host.require_space(config.ensure_home(context.home), _HOME_BYTES)
    with tempfile.TemporaryDirectory(prefix=".doctor-", dir=context.home) as scratch:
        with open(os.open(f"{scratch}/probe", os.O_WRONLY | os.O_CREAT, 0o700), "w") as probe:
            probe.write("#!/bin/sh\n")
        try:
            subprocess.run([f"{scratch}/probe"], check=False)
        except PermissionError as error:
            message = (
                f"programs cannot run from {context.home}; set TORPOR_HOME to a folder not mounted noexec"
            )
            raise SetupError(message, code="home_unusable") from error
    return f"{context.home}, {format_size(free)} free"


def _user_namespaces(context: CheckContext) -> str:
    host.try_user_namespaces()
    return "made one"


def _network(context: CheckContext) -> str:
    ip, nft, _ = (ensure_program(context.cache, name, context.progress) for name in ("ip", "nft", "nsenter"))
    host.try_veth(ip)
    host.try_nftables(nft)
    return "made a veth pair and an nftables rule in a private namespace"


CHECKS = [
    Check("kernel", _kernel),
    Check("settings", _settings),
    Check("home", _home),
    Check("user namespaces", _user_namespaces, after=("kernel",)),
    Check("network", _network, after=("user namespaces",)),
]
