"""A node that is not compiled says why, and a misspelled `Namespace` method is an error at load."""

import inspect
import math
import re

import numpy as np
import pytest

import tenonrt
from tenonrt.plugin import NUMPY, TensorType, like_input, operator, unknown_dim
from tests.support.compiler import CPU, REFERENCE, build_no_fallback_options, build_options
from tests.support.models import assert_same, create_session, generate_normal_floats

MODEL = "g (float[m, n] x) => (y) { [mine] y = local.It(x) }"


def create_session_with(function, model=MODEL, options=None, provider=CPU, **keywords):
    options = options or build_options()
    if function is not None:
        options.register_custom_ops_library(operator("It", domain="local", **keywords)(function))
    return create_session(model, [provider], options)


@pytest.fixture
def get_fallback_reason(tmp_path):
    def get_fallback_reason(function, model=MODEL, **keywords):
        options = build_options(enable_profiling=True, profile_file_prefix=tmp_path / "profile")
        session = create_session_with(function, model, options, **keywords)
        (assignment,) = [assignment for assignment in session.get_assignments() if "'mine'" in assignment.node]
        assert assignment.provider == REFERENCE
        return assignment.refusals[CPU]

    return get_fallback_reason


def find_location(function, text):
    """Returns `file:line` of the first line of `function` that contains `text`."""
    lines, first_line = inspect.getsourcelines(function)
    offset = next(offset for offset, line in enumerate(lines) if text in line)
    return f"{__file__}:{first_line + offset}"


FLOAT_DIM_ARITHMETIC = {
    "x / n": lambda xp, x: x / x.shape[-1],
    "n / x": lambda xp, x: x.shape[-1] / x,
    "x + n": lambda xp, x: x + x.shape[-1],
    "n - x": lambda xp, x: x.shape[-1] - x,
    "n * x": lambda xp, x: x.shape[-1] * x,
    "x ** n": lambda xp, x: abs(x) ** x.shape[-1],
    "x / polynomial": lambda xp, x: x / (x.shape[0] * x.shape[1] // 2 + 1),
    "x < n": lambda xp, x: 4 * x < x.shape[-1],
    "x == n": lambda xp, x: xp.ceil(x) == x.shape[-1],
    "n == x": lambda xp, x: x.shape[-1] == xp.ceil(x),
    "n != x": lambda xp, x: x.shape[-1] != xp.ceil(x),
    "maximum": lambda xp, x: xp.maximum(4 * x, x.shape[-1]),
    "where": lambda xp, x: xp.where(x > 0, x, x.shape[0]),
    "mean": lambda xp, x: xp.sum(x, [-1]) / x.shape[-1],
    "constant": lambda xp, x: x / xp.sqrt(xp.constant(x.shape[-1], x.dtype)),
}
INTEGER_DIM_ARITHMETIC = {
    "x * n": lambda xp, x: x * x.shape[-1],
    "n - x": lambda xp, x: x.shape[-1] - x,
    "divide": lambda xp, x: xp.divide(x, x.shape[-1]),
    "fmod": lambda xp, x: xp.fmod(x, x.shape[-1]),
}
SHAPES = [(2, 3), (5, 1), (1, 2), (0, 4)]


@pytest.mark.parametrize("function", FLOAT_DIM_ARITHMETIC.values(), ids=FLOAT_DIM_ARITHMETIC)
def test_arithmetic_with_a_symbolic_dim_is_compiled(function):
    session = create_session_with(function, options=build_no_fallback_options())
    for shape in SHAPES:
        x = generate_normal_floats(*shape)
        assert_same(session.run(None, {"x": x}), [function(NUMPY, x)])


@pytest.mark.parametrize("function", INTEGER_DIM_ARITHMETIC.values(), ids=INTEGER_DIM_ARITHMETIC)
def test_integer_arithmetic_with_a_symbolic_dim_is_compiled(function):
    session = create_session_with(function, MODEL.replace("float", "int32"), build_no_fallback_options())
    for shape in SHAPES:
        x = np.int32(20 * generate_normal_floats(*shape))
        assert_same(session.run(None, {"x": x}), [function(NUMPY, x)])


def test_a_dim_outside_the_range_of_an_integer_dtype_does_not_wrap():
    session = create_session_with(lambda xp, x: x < x.shape[-1], MODEL.replace("float", "int8"))
    for column_count in (3, 300):
        x = np.full((1, column_count), 100, np.int8)
        assert_same(session.run(None, {"x": x}), [x < column_count])


def index_in_python(xp, x):
    doubled = x + x
    return doubled[::-1]


def scale_in_python(xp, x):
    doubled = x + x
    return doubled / math.sqrt(x.shape[-1])


def sort_with_library(xp, x):
    doubled = x + x
    return xp.library.sort(doubled)


@pytest.mark.parametrize("shape_rule", [None, like_input])
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (index_in_python, "reads the elements of an array in Python"),
        (scale_in_python, r"TypeError.*convert a symbolic dim with xp\.constant"),
        (sort_with_library, "needs the whole array library"),
    ],
)
def test_the_fallback_reason_has_the_cause_and_the_line(get_fallback_reason, function, cause, shape_rule):
    reason = get_fallback_reason(function, shape=shape_rule)
    assert re.search(cause, reason)
    assert reason.endswith(f"(at {find_location(function, 'return')})")


def test_a_standard_operator_reports_a_data_dependent_shape(get_fallback_reason):
    reason = get_fallback_reason(None, MODEL.replace("local.It", "Unique <axis = 0>"))
    assert re.fullmatch(r"its output shape depends on data \(at .*tenonrt_ops.*\.py:\d+\)", reason)


def test_a_custom_operator_reports_a_data_dependent_shape(get_fallback_reason):
    def select_positive(xp, x):
        return x[x > 0]

    reason = get_fallback_reason(select_positive, shape=lambda x: TensorType(x.dtype, [unknown_dim()]))
    assert reason == f"its output shape depends on data (at {find_location(select_positive, 'def')})"


def test_the_fallback_reason_names_a_container(get_fallback_reason):
    reason = get_fallback_reason(None, MODEL.replace("local.It", "SequenceConstruct"))
    assert reason == "it has an output of type seq(tensor(float)), which is not a tensor"


def misspell_directly(xp, x):
    doubled = x + x
    return xp.rsqrt(doubled)


def misspell_in_closure(xp, x):
    return xp.iterate(1, [x], lambda index, state: [xp.rsqrt(state)])[0]


def misspell_after_indexing(xp, x):
    reversed_rows = x[::-1]
    return xp.rsqrt(reversed_rows)


@pytest.mark.parametrize("provider", [CPU, REFERENCE])
@pytest.mark.parametrize("keywords", [{}, {"shape": like_input}, {"pure": False}], ids=["plain", "rule", "impure"])
@pytest.mark.parametrize("function", [misspell_directly, misspell_in_closure, misspell_after_indexing])
def test_a_misspelled_method_raises_at_load(function, keywords, provider):
    location = re.escape(find_location(function, "rsqrt"))
    with pytest.raises(tenonrt.Fail, match=rf"It 'mine'.* uses xp\.rsqrt at {location}, .*Did you mean xp\.sqrt"):
        create_session_with(function, provider=provider, **keywords)


def test_a_misspelled_method_in_a_called_function_raises_at_load():
    location = re.escape(find_location(misspell_directly, "rsqrt"))
    with pytest.raises(tenonrt.Fail, match=rf"It 'mine'.* uses xp\.rsqrt at {location}, .*Did you mean xp\.sqrt"):
        create_session_with(lambda xp, x: misspell_directly(xp, x))


def test_a_float_function_without_a_method_suggests_map():
    with pytest.raises(tenonrt.Fail, match=r'Did you mean xp\.map\("tan", x\)\?'):
        create_session_with(lambda xp, x: xp.tan(x))


def rebind_namespace(xp, x):
    xp = xp.library
    return xp.sort(x)


def probe_namespace(xp, x):
    return xp.sort(x) if hasattr(xp, "sort") else np.sort(x)


@pytest.mark.parametrize("function", [rebind_namespace, probe_namespace])
def test_an_attribute_that_is_valid_at_run_time_is_not_reported(function):
    x = generate_normal_floats(2, 3)
    assert_same(create_session_with(function).run(None, {"x": x}), [np.sort(x)])
