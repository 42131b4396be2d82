"""Commands, routes, tables and features each live in their own module, found by looking."""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType


def modules(package: str, *, packages_only: bool = False) -> list[ModuleType]:
    """Import the package's public modules and subpackages, in the order of their names."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = sorted(each.name for each in found if each.ispkg or not packages_only)
    return [importlib.import_module(f"{package}.{name}") for name in names if not name.startswith("_")]
