import sys
import types
from importlib.metadata import EntryPoint

import pytest

from tenonrt._plugins import registry
from tenonrt.plugin import hookimpl
from tests.support.models import RecordingProvider

_STANDARD_ENTRY_POINTS = [EntryPoint(name, f"tenonrt_{name}", "tenonrt") for name in ("ops", "passes", "reference")]


def create_hook(definitions):
    return hookimpl(lambda: definitions)


@pytest.fixture
def plug(monkeypatch):
    """Installs a plugin beside the standard ones. The reference provider is then the only fallback."""

    def install(**definitions_by_category):
        module = types.ModuleType("tenonrt_on_trial")
        module.TENONRT_CONTRACT = 1
        for category, definitions in definitions_by_category.items():
            setattr(module, f"tenonrt_{category}", create_hook(definitions))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        plugins = registry.Registry([*_STANDARD_ENTRY_POINTS, EntryPoint("trial", module.__name__, "tenonrt")])
        assert not plugins.failures
        monkeypatch.setattr(registry, "get_registry", lambda: plugins)

    return install


@pytest.fixture
def recorder(plug):
    """The provider "Recorder", which claims every node whose types are known."""
    provider = RecordingProvider()
    plug(providers=[provider.build_factory("Recorder")])
    return provider
