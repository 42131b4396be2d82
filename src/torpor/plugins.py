"""Imports every module of a folder: commands, routes, tables, checks and bench suites are found so."""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType


def modules(package: str) -> list[ModuleType]:
    """Import the package's public modules and subpackages, in the order of their names."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = sorted(each.name for each in found)
    return [importlib.import_module(f"{package}.{name}") for name in names if not name.startswith("_")]
