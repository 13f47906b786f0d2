from tests.integration.examples.guides import run_guide
from tests.support.plugin_installation import DOCS


def test_the_page_on_serving_runs(tmp_path):
    assert run_guide(DOCS / "serving.md", tmp_path) == "[1, 20, 300]\n[4, 50]\n6\n"
