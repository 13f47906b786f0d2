import pytest

from tests.core.plugins.test_registry import install  # noqa: F401 (a fixture)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
