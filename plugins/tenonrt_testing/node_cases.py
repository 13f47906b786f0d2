"""Runs the cases that onnx generates for each operator, with their own tolerances."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

import tenonrt
from tenonrt._support.cache_root import get_user_cache_directory
from tenonrt.plugin import replacing
from tenonrt_testing.comparison import Tolerance, assert_matches

REFERENCE = "ReferenceExecutionProvider"
CPU = "CPUExecutionProvider"


@dataclass(frozen=True)
class NodeCase:
    name: str
    model: bytes
    data_sets: Sequence[tuple[Sequence[Any], Sequence[Any]]]
    """Pairs of inputs and expected outputs."""
    tolerance: Tolerance


@cache
def node_cases() -> list[NodeCase]:
    """Returns every case, sorted by name. Generation is slow, so they are stored in the user's cache directory."""
    versions = "-".join(library.__version__ for library in (onnx, np, ml_dtypes))  # Each affects the pickle.
    path = Path(get_user_cache_directory(), "tenonrt-testing", f"node-cases-{versions}.pickle")
    if not path.exists():
        cases = _generate_node_cases()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as stream:
            pickle.dump(cases, stream)
    return pickle.loads(path.read_bytes())


def check_node_case(case: NodeCase, provider: str, options: tenonrt.SessionOptions | None = None) -> None:
    session = tenonrt.InferenceSession(case.model, options, [provider])
    names = [arg.name for arg in session.get_inputs()]
    for inputs, outputs in case.data_sets:
        results = session.run(None, dict(zip(names, inputs)))
        for index, (result, expected) in enumerate(zip(results, outputs, strict=True)):
            # onnx's own runner allows bfloat16 two units in the last place.
            min_relative = 2**-6 if getattr(expected, "dtype", None) == ml_dtypes.bfloat16 else 0
            tolerance = Tolerance(max(case.tolerance.relative, min_relative), case.tolerance.absolute)
            assert_matches(result, expected, tolerance, f"output {index}")


def collect_failures(
    cases: Iterable[NodeCase], provider: str, options: tenonrt.SessionOptions | None = None
) -> dict[str, str]:
    """Returns the error of each failing case, by name."""
    errors = {}
    for case in cases:
        try:
            check_node_case(case, provider, options)
        except Exception as error:
            errors[case.name] = f"{type(error).__name__}: {error}"
    return errors


def without_fallback() -> tenonrt.SessionOptions:
    options = tenonrt.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


def _generate_node_cases() -> list[NodeCase]:
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        generated: list[Any] = load_model_tests(kind="node")
    return [
        NodeCase(case.name, case.model.SerializeToString(), _to_arrays(case.data_sets), Tolerance(case.rtol, case.atol))
        for case in sorted(generated, key=lambda case: case.name)
    ]


def _to_arrays(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_to_arrays(item) for item in value]
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
