from tests.core.conftest import plug  # noqa: F401
