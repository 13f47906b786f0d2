import json

import pytest
from typer.testing import CliRunner

from tenonrt_tools.cli import app
from tests.plugins.tools.cli_runner import write_model
from tests.support.plugin_installation import pip_install, run_python, run_tests


def run_new(*arguments):
    return CliRunner().invoke(app, ["new", *map(str, arguments)], env={"COLUMNS": "300"})


@pytest.mark.parametrize(
    ("plugin_type", "test_filter"),
    [
        ("provider", "Add-contract or Tanh-node-cases"),
        ("operators", ""),
        ("pass", ""),
        pytest.param("provider", "", marks=pytest.mark.full),
    ],
)
def test_the_package_installs_and_passes_its_own_tests(tmp_path, plugin_type, test_filter):
    result = run_new(plugin_type, "acme-NPU", "--in", tmp_path)
    assert result.exit_code == 0, result.output
    project = tmp_path / "acme-NPU"
    assert " passed" in run_tests(project, pip_install(project, tmp_path / "site"), options=["-k", test_filter])


@pytest.mark.parametrize(
    ("name", "provider"), [("acme-npu", "AcmeNpuExecutionProvider"), ("Acme.NPU_v2", "AcmeNPUV2ExecutionProvider")]
)
def test_a_new_provider_is_selected_by_its_package_name(tmp_path, name, provider):
    assert run_new("provider", name).exit_code == 0
    site = pip_install(tmp_path / name, tmp_path / "site")
    write_model("g (float[2] x) => (float[2] y) { y = Add(x, x) }")

    def run_with_provider(command):
        arguments = [command, "model.onnx", "-i", "x=[1,2]", "-p", name, "--json"]
        return json.loads(run_python("-c", "from tenonrt_tools.cli import app; app()", *arguments, sites=[site]))

    assert run_with_provider("run") == {"y": [2, 4]}
    assert [node["providers"] for node in run_with_provider("explain")["nodes"]] == [[provider]]


@pytest.mark.parametrize("name", ["cpu", "C.P.U", "Reference"])
def test_a_name_that_selects_an_installed_provider_is_rejected(tmp_path, name):
    result = run_new("provider", name)
    assert result.exit_code == 2
    assert "already selects" in result.output
    assert not list(tmp_path.iterdir())


@pytest.mark.full
def test_the_packages_pass_mypy(tmp_path, request):
    for plugin_type in ("provider", "operators", "pass"):
        run_new(plugin_type, f"acme-{plugin_type}", "--in", tmp_path)
    arguments = ["-m", "mypy", "--no-explicit-package-bases", *tmp_path.glob("*/src/*")]
    assert "no issues found in 3" in run_python(*arguments, cwd=request.config.rootpath)


@pytest.mark.parametrize(
    "name", ["../up", "a b", "9lives", "a--b", "a..b", "a.", 'x"', "größe", "", "class", "json", "numpy"]
)
def test_an_invalid_module_name_is_rejected(tmp_path, name):
    result = run_new("pass", name, "--in", tmp_path / "inner")
    assert result.exit_code == 2
    assert "Invalid value for NAME" in result.output
    assert not list(tmp_path.iterdir())


def test_an_existing_directory_is_not_overwritten(tmp_path):
    readme = tmp_path / "acme/README.md"
    readme.parent.mkdir()
    readme.write_text("original")
    assert "cannot be created: File exists" in run_new("pass", "acme", "--in", tmp_path).output
    assert list(readme.parent.iterdir()) == [readme]
    assert readme.read_text() == "original"
