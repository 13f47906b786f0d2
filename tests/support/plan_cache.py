"""Loads models through the plan cache."""

import os
import time
from pathlib import Path

import pytest

import tenonrt
from tenonrt._cache import environment


@pytest.fixture
def plans_directory(tmp_path_factory, monkeypatch):
    """An empty plan cache. The code cache is the test session's."""
    code_directory = Path(os.environ["TENONRT_CACHE_DIR"], "code")
    code_directory.mkdir(mode=0o700, exist_ok=True)
    root = tmp_path_factory.mktemp("cache")
    (root / "code").symlink_to(code_directory)
    monkeypatch.setenv("TENONRT_CACHE_DIR", str(root))
    monkeypatch.setattr(environment, "_IMPORT_TIME_NS", time.time_ns())  # The source may be edited during a test run.
    return root / "plans"


def is_served_by_cache(session):
    """Returns whether the session has come from the cache, and has needed no graph so far."""
    return session._prepared.graph is None


def load_from_cache(path, *arguments, **keywords):
    session = tenonrt.InferenceSession(path, *arguments, **keywords)
    assert is_served_by_cache(session)
    return session
