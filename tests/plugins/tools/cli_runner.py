"""Runs the `tenonrt` command in this process, on the file model.onnx in the working directory."""

import json
import shlex

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from tenonrt_tools.cli import app
from tests.support.models import parse_model

DENSE_MODEL = """g (float[batch, 4] x) => (float[batch, 3] y) {
    [matmul] p = MatMul(x, w)  [bias] q = Add(p, b)  [copy] r = Identity(q)  [relu] y = Relu(r)
}"""


def write_model(model=DENSE_MODEL, **tensors):
    """`model` is a ModelProto, or ONNX text with `tensors` as its initializers."""
    if model is DENSE_MODEL:
        tensors = {"w": (np.arange(12, dtype=np.float32).reshape(4, 3) - 4) / 4, "b": np.float32([1, 0, -1])}
    onnx.save(parse_model(model, **tensors) if isinstance(model, str) else model, "model.onnx")


def run_command(command_line, exit_code=0, stdin=None):
    result = CliRunner().invoke(app, shlex.split(command_line), input=stdin, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def run_for_json(command_line, exit_code=0, stdin=None):
    """Adds --json and parses stdout, which must be strict JSON and nothing else."""
    return json.loads(run_command(f"{command_line} --json", exit_code, stdin).stdout, parse_constant=pytest.fail)


def run_for_lines(command_line, exit_code=0):
    """Returns the lines of stdout, with whitespace collapsed."""
    return [" ".join(line.split()) for line in run_command(command_line, exit_code).stdout.splitlines()]


def run_for_error(command_line, exit_code=2):
    """Returns the last line of stderr. stdout must be empty."""
    result = run_command(command_line, exit_code)
    assert not result.stdout
    return result.stderr.splitlines()[-1]
