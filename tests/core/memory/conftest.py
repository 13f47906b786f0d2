import pytest

from tenonrt._memory import allocator_registry
from tests.core.conftest import plug  # noqa: F401
from tests.core.memory.second_device import RemoteProvider, SecondDevice


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(allocator_registry, "ALLOCATORS", {})


@pytest.fixture
def second(plug):  # noqa: F811
    """The device of the provider "Second", which has Neg, Add and Reshape."""
    provider = RemoteProvider("Neg", "Add", "Reshape", device=SecondDevice())
    plug(providers=[provider.factory("Second")])
    return provider.device
