from tests.integration.examples.guides import run_guide
from tests.support.plugin_installation import DOCS


def test_the_page_on_memory_runs(tmp_path):
    assert run_guide(DOCS / "memory.md", tmp_path).endswith("[[[3. 3. 3. 3.]]]\n")
