import sys

import pytest

from tenonrt_cpu.runtime import executable
from tenonrt_cpu.runtime.thread_pool import ThreadPool


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def pool(monkeypatch):
    """Three threads, whatever this machine has."""
    thread_pool = ThreadPool(3)
    monkeypatch.setattr(executable, "get_shared_pool", lambda threads: thread_pool)
    return thread_pool


@pytest.fixture
def frequent_switches():
    previous_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(previous_interval)
