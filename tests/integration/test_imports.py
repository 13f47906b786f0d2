import graphlib
import importlib
import re
import sys
import tomllib
from pathlib import Path

import grimp
import pytest

from tests.support.plugin_installation import run_python

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.fixture(scope="module")
def graph():
    packages = PROJECT["tool"]["importlinter"]["root_packages"]
    return grimp.build_graph(*packages, include_external_packages=True, cache_dir=None)


def test_each_dependency_is_imported_and_scipy_is_not(graph):
    names = {re.match(r"[\w-]+", requirement)[0] for requirement in PROJECT["project"]["dependencies"]}
    assert {name.removeprefix("google-").replace("-", "_") for name in names} <= graph.modules
    assert "scipy" not in graph.modules


def test_no_module_is_in_an_import_cycle(graph):
    """import-linter forbids cycles among siblings. This also forbids those between a package and its modules."""
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 500


@pytest.mark.parametrize(
    ("statement", "expected_packages"),
    [
        ("import tenonrt; tenonrt.SessionOptions(); tenonrt.OrtValue.ortvalue_from_shape_and_type([1], 1)", set()),
        ("import tenonrt_compat; tenonrt_compat.install(); import onnxruntime", {"tenonrt_compat", "onnxruntime"}),
    ],
)
def test_importing_loads_neither_onnx_nor_a_plugin(statement, expected_packages):
    script = f"import sys, numpy; before = set(sys.modules); {statement}; print(*sys.modules.keys() - before)"
    modules = set(run_python("-c", script).split())
    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    assert {name for name in packages if not name.startswith("_sysconfig")} - {"numpy", "ml_dtypes"} == {
        "tenonrt",
        *expected_packages,
    }
    assert "importlib.metadata" not in modules


@pytest.mark.parametrize("module_name", ["tenonrt", "tenonrt.plugin", "tenonrt_loops"])
def test_every_export_resolves(module_name):
    module = importlib.import_module(module_name)
    assert [name for name in module.__all__ if not hasattr(module, name) or name not in dir(module)] == []
