"""Nothing is left out of the lists of features and runtimes."""

import importlib
import pkgutil

from torpor.core.feature import Feature
from torpor.features import registry
from torpor.runtime.base import Runtime
from torpor.runtime.registry import RUNTIMES


def defined(base, package):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
    return sorted(kind.__name__ for kind in base.__subclasses__() if kind.__module__.startswith("torpor."))


def test_every_feature_is_listed_once(monkeypatch):
    monkeypatch.setenv("TORPOR_DATABASE_URL", "postgresql://localhost/unused")
    listed = [kind.__name__ for kind in registry.features()]
    assert sorted(listed) == defined(Feature, "torpor.features")
    assert listed[:3] == ["Fleet", "Shutdown", "KeyPolicy"]


def test_every_runtime_is_listed_once():
    assert sorted(kind.__name__ for kind in RUNTIMES) == defined(Runtime, "torpor.runtime")
