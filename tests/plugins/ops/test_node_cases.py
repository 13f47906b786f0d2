"""ONNX's node test cases. Select some with `-k "Reference and gather"`."""

import onnx
import pytest

import tenonrt
from tenonrt.errors import Error
from tenonrt_testing import check_node_case, node_cases, without_fallback
from tenonrt_testing.known_failures import BORDERLINE_CASE, KNOWN_FAILURES
from tenonrt_testing.samples import get_samples_by_operator

COMPILED_FAMILIES = ("arithmetic", "activations", "logic", "casts", "reductions")
VIEW_OPERATORS = (
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Slice Split Concat Tile DepthToSpace SpaceToDepth"
)
COMPILED_OPERATORS = {key.split("-")[1] for key in get_samples_by_operator() if key.startswith(COMPILED_FAMILIES)}
COMPILED_OPERATORS.update(VIEW_OPERATORS.split())
COMPILED_DTYPES = {
    "bool",
    "float32",
    "float64",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


def must_compile(case):
    values = [value for data_set in case.data_sets for values in data_set for value in values]
    if not all(hasattr(value, "dtype") and value.dtype.name in COMPILED_DTYPES for value in values):
        return False
    nodes = onnx.load_from_string(case.model).graph.node
    return len(nodes) == 1 and nodes[0].op_type in COMPILED_OPERATORS


def to_pytest_param(case):
    reason = KNOWN_FAILURES.get(case.name)
    strict = case.name != BORDERLINE_CASE
    marks = [pytest.mark.xfail(reason=reason, raises=(AssertionError, Error), strict=strict)] if reason else []
    return pytest.param(case, id=case.name, marks=marks)


@pytest.mark.parametrize("case", [to_pytest_param(case) for case in node_cases()])
@pytest.mark.parametrize("provider", tenonrt.get_available_providers())
def test_node_case(provider, case):
    tenonrt.set_seed(0)  # Otherwise a known failure of a random operator would sometimes pass.
    check_node_case(case, provider)


@pytest.mark.parametrize("case", [to_pytest_param(case) for case in node_cases() if must_compile(case)])
def test_elementwise_reduction_and_view_cases_need_no_fallback(case):
    check_node_case(case, "CPUExecutionProvider", without_fallback())


def test_at_least_99_percent_of_node_cases_pass():
    """`test_node_case` requires every provider to pass each case that is not in `KNOWN_FAILURES`."""
    assert len(KNOWN_FAILURES) <= 0.01 * len(node_cases())
    assert KNOWN_FAILURES.keys() <= {case.name for case in node_cases()}
