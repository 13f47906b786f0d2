import re

import pytest

from tests.support.plugin_installation import DOCS


@pytest.mark.parametrize("options", ["-k 'not samples and not graph'", pytest.param("", marks=pytest.mark.full)])
@pytest.mark.parametrize("page", ["writing-providers.md", "writing-passes.md"])
def test_the_code_runs_and_prints_what_the_page_shows(guide, monkeypatch, page, options):
    monkeypatch.setenv("PYTEST_ADDOPTS", options)
    (shown,) = re.findall(r"^```text\n(.*?)^```$", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)
    assert guide(page) == shown
