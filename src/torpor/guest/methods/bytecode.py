"""Compiles the guest's commands at boot, so that they start sooner. Their own mount is read-only."""

from __future__ import annotations

import os
import py_compile
import sys

from ..agent import STATE, agent

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


@agent.on_boot
async def compile_commands() -> None:
    commands = [f"commands/{name}" for name in os.listdir(f"{_PACKAGE}/commands") if name.endswith(".py")]
    for name in ("__init__.py", "cli.py", "local.py", "terminal.py", *commands):
        py_compile.compile(
            f"{_PACKAGE}/{name}",
            f"{STATE}/bytecode{_PACKAGE}/{name[:-3]}.{sys.implementation.cache_tag}.pyc",
            invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
        )
