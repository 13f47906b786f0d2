from pathlib import Path

from tenonrt_testing.operator_page import generate_operator_page


def test_operator_page_is_up_to_date():
    committed_page = (Path(__file__).parents[3] / "docs" / "operators.md").read_text(encoding="utf-8")
    assert committed_page == generate_operator_page(), "Run: python -m tenonrt_testing page > docs/operators.md"
