import json

import pytest
from typer.testing import CliRunner

from tenonrt_tools.cli import app
from tests.core.plugins.test_registry import TRIPLE

UNAVAILABLE_PROVIDER = """
    def create_provider(settings):
        raise OSError("[bold] no driver")

    @hookimpl
    def tenonrt_providers():
        return [ProviderFactory("AbsentProvider", create_provider)]
"""


@pytest.fixture
def run_plugins_command(install, monkeypatch):
    install("acme", TRIPLE)
    install("duplicate", TRIPLE)
    install("broken", "import a_module_that_is_absent")
    install("absent", UNAVAILABLE_PROVIDER)
    install("skipped", "1 / 0")
    monkeypatch.setenv("TENONRT_DISABLED_PLUGINS", "skipped")
    return lambda *options: CliRunner().invoke(app, ["plugins", *options], env={"COLUMNS": "120"}).stdout


def test_the_table_has_each_plugin_and_then_each_problem(run_plugins_command, caplog):
    lines = [" ".join(line.split()) for line in run_plugins_command().splitlines()]
    assert {
        "absent absent 1.0 loaded AbsentProvider (unavailable)",
        "acme acme 1.0 loaded operators: local::Triple",
        "broken broken 1.0 failed",
        "skipped skipped 1.0 disabled",
        "AbsentProvider is unavailable: OSError: [bold] no driver",
        "broken (broken) was not loaded: ModuleNotFoundError: No module named 'a_module_that_is_absent'",
    } <= set(lines)
    assert lines[-1].startswith("The plugins acme (acme) and duplicate (duplicate) both define version 1 of Triple")
    assert not caplog.records


def test_json_has_every_name(run_plugins_command):
    report = json.loads(run_plugins_command("--json"))
    plugins = {plugin["name"]: plugin for plugin in report["plugins"]}
    assert (report["contract"], len(report["conflicts"])) == (1, 1)
    assert (plugins["cpu"]["distribution"], plugins["cpu"]["status"]) == ("tenonrt", "loaded")
    assert plugins["cpu"]["providers"] == [{"name": "CPUExecutionProvider", "unavailable": None}]
    assert {"Relu", "ai.onnx.ml::Scaler"} <= set(plugins["ops"]["operators"])
    assert "ConstantFolding" in plugins["passes"]["passes"]
    assert plugins["broken"]["failure"].startswith("ModuleNotFoundError")
