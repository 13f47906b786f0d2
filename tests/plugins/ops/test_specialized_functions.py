"""An operator's specialized function serves the fast path, and agrees with onnxruntime and with the executor."""

from unittest import mock

import numpy as np
import pytest

import tenonrt
from tenonrt import errors
from tenonrt._graph.node import Node
from tests.benchmarks.sweep.case import Case
from tests.benchmarks.sweep.operands import draw_floats, draw_sequence, feed
from tests.support.models import create_onnxruntime_session, create_session

COLUMN_MAJOR = np.asfortranarray(np.arange(6, dtype=np.float32).reshape(2, 3))
CASES = [
    Case("SplitToSequence", draw_floats(2, 7), 3, axis=-1),
    Case("SplitToSequence", draw_floats(5, 2), [2, 0, 3]),
    Case("SplitToSequence", draw_floats(3), keepdims=0),
    Case("SplitToSequence", draw_floats(2, 3, 2), 1, axis=1, keepdims=0),
    Case("SplitToSequence", draw_floats(1, 3)),
    Case("ConcatFromSequence", draw_sequence(1, draw_floats(2, 3)), axis=-1),
    Case("ConcatFromSequence", draw_sequence(3, draw_floats(2, 3)), axis=-1, new_axis=1),
    Case("ConcatFromSequence", feed([COLUMN_MAJOR, COLUMN_MAJOR]), axis=0),
    Case("DFT", draw_floats(2, 6, 3, 2), None, 1, inverse=1),
    Case("DFT", draw_floats(2, 6, 3, 2), inverse=1, axis=2).at_opset(17),
    Case("ai.onnx.ml.CastMap", feed({-3: 0.1, 2: 7.0, 9: -2.5})),
    Case("ai.onnx.ml.CastMap", feed({9: 0.1, -3: 7.0, 2: -2.5})),
]


@pytest.fixture
def evaluate():
    with mock.patch.object(Node, "evaluate", autospec=True, side_effect=Node.evaluate) as evaluate:
        yield evaluate


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_fast_path_gives_onnxruntimes_result_in_new_arrays(case, evaluate):
    model, feeds = case.build_model()
    (expected,) = create_onnxruntime_session(model).run(None, feeds)
    session = create_session(model, ["CPUExecutionProvider"])
    session.run(None, feeds)
    evaluate.reset_mock()
    (actual,) = session.run(None, feeds)
    evaluate.assert_not_called()
    operands = feeds["input0"] if isinstance(feeds["input0"], list) else [feeds["input0"]]
    pairs = zip(actual, expected, strict=True) if isinstance(expected, list) else [(actual, expected)]
    for actual_array, expected_array in pairs:
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-6, strict=True)
        assert actual_array.flags.c_contiguous
        assert not any(np.shares_memory(actual_array, operand) for operand in operands)


@pytest.mark.parametrize(
    ("shapes", "pattern"), [([], "its sequence is empty"), ([(2, 3), (2, 4)], "cannot join on axis 0")]
)
def test_the_fast_path_names_the_cause_of_an_invalid_concatenation(shapes, pattern):
    model, feeds = Case("ConcatFromSequence", draw_sequence(2, draw_floats(2, 3)), axis=0).build_model()
    model.graph.input[0].type.sequence_type.elem_type.tensor_type.ClearField("shape")
    session = create_session(model, ["CPUExecutionProvider"])
    session.run(None, feeds)
    with pytest.raises(errors.InvalidArgument, match=pattern):
        session.run(None, {"input0": [np.zeros(shape, np.float32) for shape in shapes]})


def test_multinomial_of_one_row_draws_the_executors_samples(evaluate):
    logits = np.float32([[0.5, -np.inf, 2, 1, np.finfo(np.float32).min]])
    model, feeds = Case("Multinomial", feed(logits), sample_size=50, seed=3.0).build_model()
    session, executor_session = (create_session(model, ["CPUExecutionProvider"]) for _ in range(2))
    expected = [executor_session.run(None, feeds, tenonrt.RunOptions())[0] for _ in range(3)]
    actual = session.run(None, feeds)
    evaluate.reset_mock()
    actual += [session.run(None, feeds)[0] for _ in range(2)]
    evaluate.assert_not_called()
    np.testing.assert_array_equal(actual, expected, strict=True)
    with pytest.raises(errors.InvalidArgument, match="may not hold NaN"):
        session.run(None, {"input0": np.float32([[0, 1, np.nan, 2, 3]])})
