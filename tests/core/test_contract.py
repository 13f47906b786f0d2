"""The plugin contract keeps its released names, matches docs/plugins.md, and is all that our plugins import."""

import ast
import importlib
import re
import tomllib
from pathlib import Path

import pytest

from tenonrt import editing, matching, plugin
from tenonrt._plugins import hookspecs

ROOT = Path(__file__).parents[2]
PLUGINS_PAGE = (ROOT / "docs/plugins.md").read_text()
CONTRACTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
ALLOWED_IMPORTS = next(contract["ignored_imports"] for contract in CONTRACTS if contract["type"] == "protected")
PUBLIC_MODULES = {"tenonrt", *(line.partition(" -> ")[2] for line in ALLOWED_IMPORTS)}
EXAMPLES = sorted(ROOT.glob("docs/examples/**/*.py"))

RELEASED_CONTRACT_VERSION = 1
RELEASED_NAMES = tomllib.loads(Path(__file__).with_name("released_contract.toml").read_text())


@pytest.mark.parametrize("module_name", RELEASED_NAMES)
def test_every_released_name_is_still_exported(module_name):
    """Removing one takes a new contract version, with a list of its own."""
    assert plugin.CONTRACT_VERSION == RELEASED_CONTRACT_VERSION
    module = importlib.import_module(module_name)
    exported = getattr(module, "__all__", dir(module))
    assert [name for name in RELEASED_NAMES[module_name] if name not in exported or not hasattr(module, name)] == []


def test_the_page_lists_exactly_the_exported_names():
    assert set(re.findall(r"`(\w+)`", PLUGINS_PAGE.partition("### `tenonrt.plugin`")[2])) - {"terminate"} == set(
        plugin.__all__
    )
    assert f"`TENONRT_CONTRACT = {plugin.CONTRACT_VERSION}`" in PLUGINS_PAGE
    assert set(re.findall(r"`(tenonrt_\w+)\(\)`", PLUGINS_PAGE)) == {
        name for name in vars(hookspecs) if "tenonrt_" in name
    }


def test_the_guide_lists_every_query_and_edit():
    guide = (ROOT / "docs/writing-passes.md").read_text()
    edits = [name for name in editing.__all__ if callable(getattr(editing, name))]
    assert [name for name in (*matching.__all__, *edits) if not re.search(rf"`{name}[`(]", guide)] == []


def find_core_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "tenonrt":
            yield from ((node.module, alias.name) for alias in node.names if alias.name != "*")
        elif isinstance(node, ast.Import):
            yield from (("tenonrt", alias.name[8:]) for alias in node.names if alias.name.startswith("tenonrt."))


def is_public(module, name):
    if f"{module}.{name}" in PUBLIC_MODULES:
        return True
    return (
        module in PUBLIC_MODULES
        and name[0] != "_"
        and name in getattr(importlib.import_module(module), "__all__", [name])
    )


def test_plugins_and_examples_import_only_public_names():
    paths = [path for directory in ("custom_ops", "plugins", "providers") for path in ROOT.glob(f"{directory}/**/*.py")]
    paths = [path for path in [*paths, *EXAMPLES] if "tenonrt_testing" not in path.parts]
    assert [(path.name, *pair) for path in paths for pair in find_core_imports(path) if not is_public(*pair)] == []


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_touches_no_private_attribute(path):
    attributes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
    private = [node for node in attributes if re.match("_[a-z]", node.attr) and ast.unparse(node.value) != "self"]
    assert list(map(ast.unparse, private)) == []
