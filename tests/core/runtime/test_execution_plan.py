"""A plan that is written by hand, with no model, runs alike on the executor and through both forms of the fast path."""

import numpy as np
import pytest

from tenonrt._runtime.execution_plan import Buffer, ExecutionPlan, Guards, InputTransfer, Step
from tenonrt._runtime.executor import Executor
from tenonrt._runtime.fast_path import generate_fast_path
from tenonrt._shapes.guards import Condition
from tenonrt.plugin import HOST, BaseExecutable, Symbol, TensorType, Unpooled

LENGTH = Symbol("length")
VECTOR = TensorType(np.float32, [LENGTH])
SCALAR = TensorType(np.int64, [])
MAX_DIRECT_LENGTH = 4


class Double(BaseExecutable):
    def __call__(self, inputs, call):
        return [np.add(inputs[0], inputs[0], out=call.output(0))]

    def supports_direct_call(self):
        return True

    def create_direct_call(self, sizes, input_count):
        def run_direct_call(x, y):
            np.add(x, x, out=y)
            return True

        return run_direct_call if sizes[LENGTH] <= MAX_DIRECT_LENGTH else None


@pytest.fixture
def executor():
    """Doubles `x`, which must have at least two elements, in a plan that is specialized on `factor` being 2."""
    plan = ExecutionPlan(
        input_types=[VECTOR, SCALAR],
        guards=Guards({Condition(LENGTH - 2, False): True}, {1: np.int64(2).tobytes()}),
        buffers=[Buffer(HOST, VECTOR), Buffer(HOST, SCALAR), Buffer(HOST, VECTOR), Buffer(HOST, VECTOR)],
        input_transfers=[InputTransfer(0, 2)],
        steps=[Step(Double(), HOST, inputs=[2], outputs=[3], description="Double")],
        outputs=[3, 3, 0],
    )
    return Executor(plan, {HOST.memory: Unpooled(HOST)})


@pytest.fixture
def fast_path(executor):
    return generate_fast_path(executor, dict.fromkeys(["x", "factor"], np.asarray))


def create_feeds(length=3):
    return {"x": np.arange(length, dtype=np.float32), "factor": np.array(2, np.int64)}


@pytest.mark.parametrize("length", [2, MAX_DIRECT_LENGTH + 1])
def test_every_entry_point_returns_the_same_unaliased_results(executor, fast_path, length):
    feeds = create_feeds(length)
    x = feeds["x"]
    inputs = list(feeds.values())
    buffers = [np.empty_like(x) for _ in range(3)]
    for results in (
        executor.run(inputs, executor.match_inputs(inputs), unaliased=True),
        fast_path.run(feeds),
        fast_path.bind(feeds)(),
        fast_path.bind(feeds, buffers)(),
    ):
        np.testing.assert_array_equal(results, [2 * x, 2 * x, x])
        assert len({array.ctypes.data for array in [x, *results]}) == 4
    np.testing.assert_array_equal(buffers, [2 * x, 2 * x, x])


@pytest.mark.parametrize(
    "change",
    [{"x": np.zeros(1, np.float32)}, {"x": np.zeros(3)}, {"x": np.zeros((3, 1), np.float32)}, {"factor": np.array(3)}],
    ids=["condition", "dtype", "rank", "value"],
)
def test_every_entry_point_checks_each_guard(executor, fast_path, change):
    feeds = create_feeds() | change
    assert executor.match_inputs(list(feeds.values())) is None
    assert fast_path.run(feeds) is None
    run = fast_path.bind(feeds)
    assert run is None or run() is None


def test_a_bound_fast_path_checks_specialized_values_in_every_run(fast_path):
    feeds = create_feeds()
    run = fast_path.bind(feeds)
    assert run() is not None
    feeds["factor"][...] = 3
    assert run() is None


@pytest.mark.parametrize("invalid_buffer", [np.zeros(4, np.float32), np.zeros(3)], ids=["shape", "dtype"])
def test_a_buffer_of_another_type_is_rejected_before_any_is_written(fast_path, invalid_buffer):
    valid_buffer = np.zeros(3, np.float32)
    assert fast_path.run(create_feeds(), [valid_buffer, None, invalid_buffer]) is None
    assert not valid_buffer.any()
