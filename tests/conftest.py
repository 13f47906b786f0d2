import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A failed code generator raises, here and in child processes, where a user's session would fall back.
os.environ["TENONRT_STRICT_COMPILE"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_code_cache(tmp_path_factory):
    os.environ["TENONRT_CACHE_DIR"] = str(tmp_path_factory.mktemp("code-cache"))
