"""The behavior that all commands which take a model share."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from tenonrt_tools.cli import analysis_commands, app, model_commands
from tests.plugins.tools.cli_runner import run_command, run_for_error, run_for_json, write_model
from tests.support.models import parse_model
from tests.support.plugin_installation import DOCS, run_python

COMMANDS = {
    command.callback.__name__: command
    for command in model_commands.app.registered_commands + analysis_commands.app.registered_commands
}
UNPRINTABLE_NAME = "[bold]:smile:\x1b[2J\r\n\u202e"


def format_command(name, model_path):
    if name == "compile":
        return f"compile {model_path} -o out.tenon"
    return f"optimize {model_path} out.onnx" if name == "optimize" else f"{name} {model_path}"


@pytest.mark.parametrize("name", COMMANDS)
def test_exit_codes_for_a_missing_or_invalid_model_file(name):
    Path("text.onnx").write_text("hello")
    assert "absent.onnx" in run_for_error(format_command(name, "absent.onnx"), 2)
    assert run_for_error(format_command(name, "."), 2).startswith("Error: ")
    assert "text.onnx" in run_for_error(format_command(name, "text.onnx"), 3)


@pytest.mark.parametrize("name", ["run", "bench", "explain", "compare"])
def test_exit_codes_for_a_model_that_cannot_run(name):
    write_model("g (float[2] x) => (float[2] y) { y = local.Unknown(x) }")
    assert "Nothing can run Unknown" in run_for_error(f"{name} model.onnx", 4)
    write_model("g (float[2] x, int64 i) => (y) { [lookup] y = Gather(x, i) }")
    assert "Gather 'lookup'" in run_for_error(f"{name} model.onnx -i x=[1,2] -i i=5", 2)


@pytest.mark.parametrize(
    ("command", "exit_code"),
    [("inspect", 0), ("run", 0), ("explain --nodes", 0), ("compare", 0), ("run --dim absent=1", 2), ("run -i y=1", 2)],
)
def test_names_are_escaped_and_not_interpreted_as_markup(command, exit_code):
    model = parse_model("g (float[n] x) => (float[n] y) { y = Exp(x) }")
    [node] = model.graph.node
    [graph_input] = model.graph.input
    [graph_output] = model.graph.output
    model.producer_name = node.name = graph_input.type.tensor_type.shape.dim[0].dim_param = UNPRINTABLE_NAME
    graph_input.name = node.input[0] = f"{UNPRINTABLE_NAME}x"
    graph_output.name = node.output[0] = f"{UNPRINTABLE_NAME}y"
    write_model(model)
    output = run_command(f"{command} model.onnx", exit_code).output
    assert r"[bold]:smile:\x1b[2J\r\n\u202e" in output
    assert output.replace("\n", "").isprintable()


def test_characters_that_stdout_cannot_encode_are_escaped():
    write_model("g (string x) => (y) { y = Identity(x) }")
    result = CliRunner(charset="ascii").invoke(app, ["run", "model.onnx", "-i", 'x="é"'])
    assert (result.exit_code, result.stdout.split()[-1]) == (0, r"'\xe9'")


def test_custom_operators_are_loaded():
    write_model("g (float[2] x) => (float[2] y) { y = local.Twice(x) }")
    definition = '@operator("Twice", domain="local")\ndef twice(xp, x):\n    return x + x\n'
    Path("twice.py").write_text(f"from tenonrt.plugin import operator\n{definition}")
    assert run_for_json("run model.onnx -i x=[1,2] --custom-ops twice.py") == {"y": [2, 4]}
    assert run_for_json("inspect model.onnx --custom-ops twice.py")["problems"] == []


def test_help_imports_no_slow_package():
    script = "import sys, tenonrt_tools.cli as cli; cli.app(['--help'], standalone_mode=False); print(*sys.modules)"
    imported_modules = run_python("-c", script).splitlines()[-1].split()
    assert {"numpy", "onnx", "onnx_ir", "pyarrow", "tenonrt"}.isdisjoint(imported_modules)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.full) if name == "bench" else name for name in COMMANDS]
)
def test_the_examples_in_the_help_run(name):
    write_model()
    x = np.ones((2, 4), np.float32)
    np.save("x.npy", x)
    np.savez("inputs.npz", x=x)
    printed_examples = re.findall(r"^ *tenonrt (.*?) *$", run_command(f"{name} --help").stdout, re.MULTILINE)
    assert len(printed_examples) >= 2
    for example in re.findall("^tenonrt (.*)", COMMANDS[name].epilog, re.MULTILINE):
        run_command(f"{example} --rounds 1" if name == "bench" else example)


@pytest.mark.full
def test_the_examples_in_the_docs_run():
    """Runs each `$` line, whose output must contain the lines below it. `...` matches any text."""
    page = (DOCS / "command-line.md").read_text()
    exec(re.search("```python\n(.*?)```", page, re.DOTALL)[1], {})
    examples = re.findall(r"^\$ tenonrt (.*)\n((?:(?![$`]).*\n)*)", page, re.MULTILINE)
    assert {shlex.split(command)[0] for command, _ in examples} == set(COMMANDS)
    for command, expected in examples:
        exit_code = 1 if "disagrees" in expected else 0
        output = " ".join(run_command(command, exit_code).output.split())
        for line in expected.splitlines():
            fragments = " ".join(line.split()).split("...")
            assert re.search(".*".join(map(re.escape, fragments)), output), output
