"""Every public name and signature of onnxruntime is either supported, or listed as unsupported with a reason."""

from fnmatch import filter as filter_names

import pytest

from tenonrt_compat.unsupported_api import UNSUPPORTED, find_reason, format_table
from tests.plugins.compat.api_comparison import MODULES, TORCH_MODULES, find_api_gaps
from tests.support.plugin_installation import DOCS


@pytest.mark.parametrize("modules", [MODULES, pytest.param(TORCH_MODULES, marks=pytest.mark.full)])
def test_every_api_gap_has_a_reason(modules):
    assert sorted(name for name in find_api_gaps(modules) if not find_reason(name)) == []


@pytest.mark.full
def test_every_unsupported_pattern_matches_a_gap():
    gaps = find_api_gaps(MODULES + TORCH_MODULES)
    assert [pattern for patterns in UNSUPPORTED for pattern in patterns if not filter_names(gaps, pattern)] == []


def test_the_migration_guide_has_the_current_table():
    assert format_table() in (DOCS / "migrating.md").read_text(), f"Put this in docs/migrating.md:\n{format_table()}"
