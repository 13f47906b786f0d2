from pathlib import Path

from tenonrt.plugin import Namespace
from tenonrt_testing.namespace_page import generate_namespace_page

PAGE = (Path(__file__).parents[3] / "docs" / "namespace.md").read_text(encoding="utf-8")


def test_namespace_page_is_up_to_date():
    assert generate_namespace_page() == PAGE, "Run: python -m tenonrt_testing namespace > docs/namespace.md"


def test_namespace_page_names_every_public_member():
    assert [name for name in vars(Namespace) if not name.startswith("_") and f"`{name}" not in PAGE] == []
