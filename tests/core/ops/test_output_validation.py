"""An invalid output raises an error that names the plugin and the node, before any consumer reads it."""

from typing import Annotated

import numpy as np
import pytest

import tenonrt
import tenonrt_cpu
from tenonrt.plugin import Formal, TensorType, like_input, operator
from tests.support.compiler import CPU, REFERENCE
from tests.support.models import create_session, generate_normal_floats, parse_model

ERROR_PREFIX = r"It 'mine', from the plugin trial \(tenonrt_on_trial\).*: "
FEEDS = {"x": generate_normal_floats(5)}
MODEL = "g (float[n] x) => (y) { a = Abs(x)  [mine] b = local.It(a)  y = Add(b, x) }"


def raise_key_error(x):
    raise KeyError("no such key")


def overwrite_input(x):
    x[...] = 0
    return x


INVALID_FUNCTIONS = {
    "raises": (raise_key_error, "KeyError: 'no such key'"),
    "float64": (
        lambda x: np.asarray(x, np.float64),
        r"returned tensor\(double\), but its shape rule returned tensor\(float\)",
    ),
    "integers": (lambda x: np.asarray(x, np.int32), r"returned tensor\(int32\)"),
    "shorter": (lambda x: x[1:], r"returned shape \[4\], but its shape rule returned tensor\(float\)\[5\]"),
    "rank": (lambda x: x[None], r"returned shape \[1, 5\]"),
    "none": (lambda x: None, "returned NoneType, but must return an array"),
    "too few outputs": (lambda x: (), "returned 0 outputs, but the node has 1"),
    "foreign dtype": (lambda x: np.zeros(5, "datetime64[s]"), "which ONNX does not have"),
    "objects": (lambda x: np.full(5, None), "NoneType objects, but those must be str"),
    "writes its input": (overwrite_input, "read-only"),
}
on_each_invalid_function = pytest.mark.parametrize(("body", "cause"), INVALID_FUNCTIONS.values(), ids=INVALID_FUNCTIONS)


@pytest.fixture
def create_session_with(plug):
    """Installs an operator together with the CPU provider."""

    def create(definition, model=MODEL):
        plug(operators=[definition], providers=tenonrt_cpu.tenonrt_providers())
        return create_session(model, [CPU, REFERENCE])

    return create


def define_operator(function, **keywords):
    return operator("It", domain="local", **keywords)(function)


@on_each_invalid_function
def test_an_invalid_function_is_reported(create_session_with, body, cause):
    session = create_session_with(define_operator(lambda xp, x: body(x), shape=like_input))
    for _ in range(2):
        with pytest.raises(tenonrt.errors.Error, match=ERROR_PREFIX + f".*{cause}"):
            session.run(None, FEEDS)


@on_each_invalid_function
def test_an_invalid_kernel_is_reported(create_session_with, body, cause):
    definition = define_operator(lambda xp, x: x)
    definition.kernel(CPU)(body)
    with pytest.raises(tenonrt.errors.Error, match=ERROR_PREFIX + f".*{cause}"):
        create_session_with(definition).run(None, FEEDS)


@on_each_invalid_function
def test_constant_folding_does_not_hide_an_error(create_session_with, body, cause):
    model = parse_model("g (float[5] x) => (y) { [mine] b = local.It(w)  y = Add(b, x) }", w=generate_normal_floats(5))
    with pytest.raises(tenonrt.errors.Error, match=ERROR_PREFIX + f".*{cause}"):
        create_session_with(define_operator(lambda xp, x: body(x), shape=like_input), model).run(None, FEEDS)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda xp, x: xp.cast(x, np.float64), r"returned tensor\(double\)"),
        (lambda xp, x: xp.sum(x, [0]), r"returned shape \[1\]"),
    ],
)
def test_an_invalid_function_that_traces_is_not_compiled(create_session_with, function, cause):
    with pytest.raises(tenonrt.Fail, match=ERROR_PREFIX + f".*{cause}"):
        create_session_with(define_operator(function, shape=like_input)).run(None, FEEDS)


@pytest.mark.parametrize(
    ("shape_rule", "cause"),
    [
        (raise_key_error, "KeyError"),
        (lambda x: x.shape, "must return a TensorType"),
        (lambda x: TensorType(x.dtype, [-1]), "a dim must be an int >= 0"),
        (lambda x: TensorType(x.dtype, [None]), "a dim must be an int >= 0"),
    ],
)
def test_an_invalid_rule_is_reported_at_load(create_session_with, shape_rule, cause):
    with pytest.raises(tenonrt.errors.Error, match=ERROR_PREFIX + f".*{cause}"):
        create_session_with(define_operator(lambda xp, x: x, shape=shape_rule))


def test_a_rule_that_differs_on_symbolic_and_concrete_dims_is_reported(create_session_with):
    def shape_rule(x):
        return TensorType(x.dtype, [2] if isinstance(x.shape[0], int) else x.shape)

    with pytest.raises(tenonrt.Fail, match=ERROR_PREFIX + r"its shape rule returned tensor\(float\)\[2\] now"):
        create_session_with(define_operator(lambda xp, x: x[:2], shape=shape_rule)).run(None, FEEDS)


def test_without_a_rule_the_annotation_and_the_model_still_hold(create_session_with):
    def annotated(xp, x) -> Annotated[object, Formal("float32")]:
        return np.asarray(x, np.float64)

    with pytest.raises(
        tenonrt.Fail, match=ERROR_PREFIX + r"its result 'output 0' is tensor\(double\), but must be one of"
    ):
        create_session_with(define_operator(annotated)).run(None, FEEDS)
    model = "g (float[n] x) => (float[n] y) { [mine] y = local.It(x) }"
    with pytest.raises(
        tenonrt.Fail, match=ERROR_PREFIX + r"its function returned tensor\(double\), but the model declares 'y'"
    ):
        create_session_with(define_operator(lambda xp, x: np.asarray(x, np.float64)), model).run(None, FEEDS)
