"""The fast path returns the executor's results, and leaves every other run to the executor."""

import threading
from functools import partial

import numpy as np
import pytest

import tenonrt
from tenonrt._planning.plan_cache import PlanCache
from tenonrt.plugin import Node
from tenonrt_cpu.runtime.dynamic_executable import DynamicPartition
from tests.support.compiler import assert_matches_reference, build_model, create_compiled_session, generate_floats
from tests.support.kernel_cases import CASES
from tests.support.models import create_session

MODEL = build_model(
    """(float[n,6] x, int64[n] at) => (float[n,4] y, float[n,4] z) {
        p = MatMul(x, w) s = Softmax(p) g = Gather(w, at) y = Add(s, g) z = Neg(s) }""",
    w=(6, 4),
)
FEEDS = {"x": generate_floats(3, 6), "at": np.array([0, 5, -1])}


@pytest.fixture
def session(monkeypatch):
    """A session after its first run. `executor_runs` gets an element for each later run on the executor."""
    session = create_compiled_session(MODEL)
    run = PlanCache.run
    session.expected = session.run(None, FEEDS)
    session.executor_runs = []
    monkeypatch.setattr(PlanCache, "run", lambda *arguments: session.executor_runs.append(1) or run(*arguments))
    return session


@pytest.mark.parametrize("case", CASES)
def test_each_kernel_matches_the_reference_on_the_fast_path(case):
    assert_matches_reference(*CASES[case]())


def test_a_small_run_takes_the_fast_path_and_returns_new_arrays(session):
    first = session.run(None, FEEDS)
    second = session.run(None, FEEDS)
    np.testing.assert_array_equal(first, session.expected)
    assert not session.executor_runs and not any(np.shares_memory(a, b) for a in first for b in second)


def test_a_plan_without_steps_takes_the_fast_path_and_returns_new_arrays():
    session = create_compiled_session(build_model("(float[3,6] x) => (int64[2] y, float[3,6] x) { y = Shape(x) }"))
    feeds = {"x": FEEDS["x"]}
    session.run(None, feeds)
    (fast_path,) = session._runner.fast_paths.values()
    shape, x = fast_path.run(feeds)
    shape[:] = 0
    assert not np.shares_memory(x, feeds["x"])
    assert fast_path.run(feeds)[0].tolist() == [3, 6]
    assert fast_path.run({"x": feeds["x"][:2]}) is None


def test_each_list_of_outputs_has_its_own_fast_path(session):
    for _ in range(3):
        np.testing.assert_array_equal(session.run(["z", "y"], FEEDS), session.expected[::-1])
    assert len(session.executor_runs) == 1


@pytest.mark.parametrize("x", [FEEDS["x"].tolist(), np.asfortranarray(FEEDS["x"]), FEEDS["x"].astype(">f4")])
def test_an_unusual_feed_goes_to_the_executor(session, x):
    np.testing.assert_array_equal(session.run(None, FEEDS | {"x": x}), session.expected)
    assert session.executor_runs


@pytest.mark.parametrize(("rows", "indices"), [(3, 1), (20_000, 20_000)], ids=["broadcast", "large"])
def test_only_sizes_that_need_another_plan_go_to_the_executor(session, rows, indices):
    feeds = {"x": generate_floats(rows, 6), "at": np.ones(indices, np.int64)}
    actual = session.run(None, feeds)
    assert bool(session.executor_runs) == (rows != indices)
    np.testing.assert_array_equal(actual, create_compiled_session(MODEL).run(None, feeds))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"at": np.array([0, 6, 0])}, "index 6 is outside"),
        ({"at": np.array([0, 1])}, "do not broadcast"),
        ({"x": generate_floats(3, 5)}, "size 5 on axis 1"),
        ({"x": generate_floats(18)}, "rank 1"),
        ({"x": generate_floats(3, 6).astype(np.float64)}, "double"),
        ({"other": generate_floats(1)}, "no input 'other'"),
    ],
)
def test_an_invalid_feed_raises_the_executors_error(session, change, message):
    with pytest.raises(tenonrt.InvalidArgument, match=message):
        session.run(None, FEEDS | change)
    np.testing.assert_array_equal(session.run(None, FEEDS), session.expected)


def test_the_fast_path_checks_specialized_values():
    source = build_model("(float[n,6] x, int64[1] axes) => (float[] y) { y = ReduceSum(x, axes) }")
    assert_matches_reference(source, [{"x": generate_floats(6, 6), "axes": np.array([axis])} for axis in (0, 0, 1)])


@pytest.mark.parametrize("bound", [False, True])
def test_a_run_with_options_can_be_terminated_after_fast_runs(bound):
    session = create_compiled_session(
        build_model("""(float[3] x, bool condition) => (float[] y) { y = Loop ("", condition, x) <
            body = b (int64 i, bool on, float[] p) => (bool again, float[] q) { again = Identity(on) q = Neg(p) }> }""")
    )
    feeds = {"x": generate_floats(3), "condition": np.array(False)}
    binding = session.io_binding()
    options = tenonrt.RunOptions()
    for name, feed in feeds.items():
        binding.bind_cpu_input(name, feed)
    binding.bind_output("y")
    run = partial(session.run_with_iobinding, binding) if bound else partial(session.run, None, feeds)
    for _ in range(3):
        run()
    feeds["condition"][...] = True
    threading.Timer(0.05, setattr, [options, "terminate", True]).start()
    with pytest.raises(tenonrt.Fail, match="terminate"):
        run(options)


STRING_MODEL = """g (string[n] x, float[n] w) => (float[n] y, string[n] z) { z = Identity(x)
    e = ai.onnx.ml.LabelEncoder<keys_strings=["a", "nan"], values_floats=[1.0, 2.0]>(x) y = Mul(e, w) }"""
MAP_MODEL = """g (map(string, float) x) => (float[1,2] y) {
    v = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(x) y = Neg(v) }"""


def create_warm_session(model, feeds, monkeypatch):
    """Returns a session whose later runs fail unless they take the fast path, or are rejected before they start."""
    session = create_session(model, ["CPUExecutionProvider"])
    session.run(None, feeds)
    monkeypatch.delattr(PlanCache, "run")
    return session


@pytest.mark.parametrize(
    "x", [["a", "nan"], np.array(["a", "nan"]), np.array([b"a", np.nan], object), np.array(["a", "nan"], object)]
)
def test_the_fast_path_converts_strings(x, monkeypatch):
    feeds = {"x": x, "w": np.float32([3, 5])}
    y, z = create_warm_session(STRING_MODEL, feeds, monkeypatch).run(None, feeds)
    assert y.tolist() == [3, 10] and z.tolist() == ["a", "nan"] and z is not x


@pytest.mark.parametrize(
    ("x", "message"), [(np.array([b"\xff"], object), "UTF-8"), (np.float32([1]), "type"), ([["a"]], "rank 2")]
)
def test_the_fast_path_rejects_invalid_strings(x, message, monkeypatch):
    session = create_warm_session(STRING_MODEL, {"x": ["a"], "w": np.float32([1])}, monkeypatch)
    with pytest.raises(tenonrt.InvalidArgument, match=message):
        session.run(None, {"x": x, "w": np.float32([1])})


def test_the_fast_path_validates_maps(monkeypatch):
    session = create_warm_session(MAP_MODEL, {"x": {}}, monkeypatch)
    assert session.run(None, {"x": {"b": 2, "c": 1.0}})[0].tolist() == [[0, -2]]
    assert session.run(None, {"x": {"a": 1e300, "b": np.float16(1)}})[0].tolist() == [[-np.inf, -1]]
    assert session.run(None, {"x": {"a": 1e300}})[0].tolist() == [[-np.inf, 0]]
    for x in ({"a": "1"}, {1: 1.0}, {"c": None}, [1.0], None):
        with pytest.raises(tenonrt.InvalidArgument, match="The feed for 'x'"):
            session.run(None, {"x": x})


def test_a_compiled_step_gets_a_contiguous_copy_of_a_shortcuts_result(monkeypatch):
    model = """g (string[n] x) => (int64[n] y) { t, counts = StringSplit(x) y = Neg(counts) }"""
    monkeypatch.setattr(Node, "evaluate", lambda node, inputs: [None, np.arange(2 * inputs[0].size)[::2]])
    session = create_warm_session(model, {"x": ["a"]}, monkeypatch)
    assert session.run(None, {"x": ["a", "b", "c"]})[0].tolist() == [0, -2, -4]


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_a_small_run_with_unbacked_sizes_needs_no_call(dtype, monkeypatch):
    model = f"""g ({dtype}[n,3] x, bool[n] mask) => ({dtype}[] y, int64[] indices, {dtype}[n,3] z) {{
        rows = Compress<axis=0>(x, mask) y = Concat<axis=0>(rows, rows) indices = NonZero(mask) z = Neg(x) }}"""
    x = generate_floats(4, 3).astype(np.float32 if dtype == "float" else np.float16)
    session = create_warm_session(model, {"x": x, "mask": np.ones(4, bool)}, monkeypatch)
    monkeypatch.setattr(DynamicPartition, "__call__", None)
    masks = [np.array(mask, bool) for mask in ([1, 0, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1], [0, 1], [])]
    results = [session.run(None, {"x": x[: len(mask)], "mask": mask}) for mask in masks]
    for mask, (y, indices, z) in zip(masks, results):
        np.testing.assert_array_equal(y, np.tile(x[: len(mask)][mask], [2, 1]), strict=True)
        np.testing.assert_array_equal(indices, np.array(mask.nonzero()), strict=True)
        np.testing.assert_array_equal(z, -x[: len(mask)], strict=True)
        assert y.flags.owndata


def test_a_small_run_with_unbacked_sizes_reports_a_failed_check(monkeypatch):
    model = "g (float[n] x, int64[n] at) => (float[] y) { i = NonZero(at) j = Gather(at, i) y = Gather(x, j) }"
    feeds = {"x": np.float32([5, 6, 7]), "at": np.array([2, 0, 1])}
    session = create_warm_session(model, feeds, monkeypatch)
    assert session.run(None, feeds)[0].tolist() == [[7, 6]]
    with pytest.raises(tenonrt.InvalidArgument, match="index 3 is outside"):
        session.run(None, feeds | {"at": np.array([3, 0, 1])})


SEQUENCE_MODEL = """g (seq(float[]) s, float[2] x, int64 i) => (seq(float[]) y, int64 length) {
    y = SequenceInsert(s, x, i) length = SequenceLength(y) }"""
SEQUENCE_FEEDS = {"s": [np.float32([1])], "x": np.float32([8, 9]), "i": np.array(1)}


@pytest.mark.parametrize("sequence", [[np.float32([1]), np.float32([])], ([1.0], []), [np.ones(1, ">f4"), []]])
def test_the_fast_path_converts_sequences_and_copies_their_elements(sequence, monkeypatch):
    session = create_warm_session(SEQUENCE_MODEL, SEQUENCE_FEEDS, monkeypatch)
    y, length = session.run(None, SEQUENCE_FEEDS | {"s": sequence})
    assert [element.tolist() for element in y] == [[1], [8, 9], []] and length == 3
    assert all(element.dtype == np.float32 for element in y)
    assert not np.shares_memory(y[0], sequence[0]) and not np.shares_memory(y[1], SEQUENCE_FEEDS["x"])


@pytest.mark.parametrize(
    ("sequence", "message"),
    [([np.float64([1])], "double"), (np.float32([1]), "a list"), (None, "a list"), ([], "position 1 is outside")],
)
def test_the_fast_path_rejects_invalid_sequences(sequence, message):
    session = create_session(SEQUENCE_MODEL, ["CPUExecutionProvider"])
    session.run(None, SEQUENCE_FEEDS)
    with pytest.raises(tenonrt.InvalidArgument, match=message):
        session.run(None, SEQUENCE_FEEDS | {"s": sequence})
