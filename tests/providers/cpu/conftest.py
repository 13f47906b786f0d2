import pytest

from tenonrt_cpu import cache_sizes
from tenonrt_cpu.target import VECTOR_UNITS
from tests.support.guard_pages import install_guard_pages
from tests.support.plan_cache import plans_directory  # noqa: F401


@pytest.fixture(autouse=True)
def baseline_cache_sizes(monkeypatch):
    """The cases' shapes cross the boundaries of these blocks, whatever caches the host has."""
    monkeypatch.setattr(cache_sizes, "get_cache_sizes", lambda: cache_sizes.BASELINE_CACHE_SIZES)


@pytest.fixture(params=[name for name in VECTOR_UNITS if "+" not in name])
def unit(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["guard-page-before", "guard-page-after"])
def guard_pages(request, monkeypatch):
    """Puts a guard page beside every buffer of a run, and returns a function that copies a feed beside one."""
    return install_guard_pages(monkeypatch, request.param)
