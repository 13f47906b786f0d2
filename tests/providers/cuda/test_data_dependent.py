"""Data-dependent shapes and the operators that produce them, in generated kernels with no graph break."""

import numpy as np
import pytest

import tenonrt
from tenonrt._planning import planner
from tenonrt._runtime.executor import Executor
from tests.support.compiler import build_model, generate_floats
from tests.support.dynamic_cases import CASES, build_masked_case, to_int64
from tests.support.dynamic_runs import assert_runs_match_onnxruntime
from tests.support.kernel_cases import regions
from tests.support.simulated_gpu.sessions import (
    assert_gpu_matches_reference,
    create_gpu_session,
    create_run_options,
)

_QUICK_CASES = ("compress", "top-k", "suppress-corners")
_CONTROL_FLOW_CASES = [case for case in CASES if case.startswith(("loop", "branch"))]
_DENSE_LAYER = "(float[n,8] x, bool[n] m) => (float[] y) { r = Compress<axis=0>(x, m)  p = MatMul(r, w)  y = Exp(p) }"


@pytest.fixture(autouse=True)
def disable_specialization(monkeypatch):
    """Otherwise the first values of a small feed would be constants."""
    monkeypatch.setattr(planner, "MAX_SPECIALIZED_PLANS", 0)


@pytest.fixture
def compiled_only(any_gpu, monkeypatch):
    """Fails the test at a graph break or a CuPy node."""
    monkeypatch.setattr(Executor, "run_stage", lambda *arguments: pytest.fail("the plan has a graph break"))
    monkeypatch.setattr("tenonrt_cuda.provider.CupyNode", lambda node, *_, **__: pytest.fail(f"CuPy computes {node}"))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if case in _QUICK_CASES else pytest.mark.full)
        for case in CASES
        if case not in _CONTROL_FLOW_CASES
    ],
)
def test_generated_kernels_agree_with_onnxruntime(compiled_only, case):
    source, runs = CASES[case]()
    assert_runs_match_onnxruntime(create_gpu_session(source), source, runs)


@pytest.mark.full
@pytest.mark.parametrize("case", _CONTROL_FLOW_CASES)
def test_control_flow_agrees_with_onnxruntime(any_gpu, case):
    source, runs = CASES[case]()
    assert_runs_match_onnxruntime(create_gpu_session(source, tenonrt.SessionOptions()), source, runs)


@pytest.mark.full
@pytest.mark.parametrize("case", [case for case in regions.CASES if "align" in case])
def test_roi_align(compiled_only, case):
    assert_gpu_matches_reference(*regions.CASES[case]())


@pytest.mark.parametrize(
    ("element_type", "dtype"), [("float", np.float32), pytest.param("uint8", np.uint8, marks=pytest.mark.full)]
)
def test_top_k_is_stable_for_any_length_and_k(compiled_only, element_type, dtype):
    source = build_model(
        f"({element_type}[m,n] x, int64[1] k) => ({element_type}[] y, int64[] at) {{ y, at = TopK(x, k) }}"
    )
    generator = np.random.default_rng(0)
    sizes = [(1, 1), (2, 2), (7, 0), (33, 5), (64, 64), (65, 64), (1000, 37), (1025, 1025)]
    runs = [{"x": generator.integers(0, 50, (3, length)).astype(dtype), "k": to_int64(k)} for length, k in sizes]
    assert_runs_match_onnxruntime(create_gpu_session(source), source, runs)


def test_sort_graph_is_replayed_only_for_equal_pass_counts(gpu):
    source = build_model("(float[n] x) => (float[] y, int64[] at) <int64[1] k = {9}> { y, at = TopK(x, k) }")
    session = create_gpu_session(source)
    lengths = [17, 18, 19, 32, 33, 16]
    assert_gpu_matches_reference(source, [{"x": generate_floats(length)} for length in lengths], session)
    assert gpu.count_events("graph") == 2


@pytest.mark.parametrize(
    ("exclusive", "reverse"),
    [(1, 1), *(pytest.param(*flags, marks=pytest.mark.full) for flags in [(0, 0), (0, 1), (1, 0)])],
)
def test_prefix_sums_across_chunks(compiled_only, exclusive, reverse):
    node = f"y = CumSum <exclusive={exclusive}, reverse={reverse}> (x, axis)"
    source = build_model(f"(float[2,n,3] x) => (float[] y) <int64 axis = {{1}}> {{ {node} }}")
    assert_gpu_matches_reference(source, [{"x": generate_floats(2, length, 3)} for length in (0, 1, 512, 513, 1280)])


@pytest.mark.full
def test_suppression_of_more_boxes_than_threads(compiled_only):
    text = """(float[b,n,4] boxes, float[b,c,n] scores) => (int64[] y)
        <int64[1] limit = {40}, float[1] iou = {0.3}, float[1] threshold = {0.2}>
        { y = NonMaxSuppression(boxes, scores, limit, iou, threshold) }"""
    generator = np.random.default_rng(0)
    feeds = {"boxes": generator.random((2, 700, 4), np.float32), "scores": generator.random((2, 2, 700), np.float32)}
    source = build_model(text)
    assert_runs_match_onnxruntime(create_gpu_session(source), source, [feeds])


def test_only_the_size_is_downloaded_and_each_stage_is_a_graph(gpu):
    source = build_model(_DENSE_LAYER, w=(8, 20))
    session = create_gpu_session(source)
    runs = [{"x": generate_floats(600, 8), "m": np.arange(600) < count} for count in (65, 66, 67, 68, 69)]
    assert_gpu_matches_reference(source, runs[:-1], session)
    gpu.events.clear()
    assert_gpu_matches_reference(source, runs[-1:], session)
    assert gpu.get_event_details("download") == [8, 69 * 20 * 4]
    assert (gpu.count_events("graph"), gpu.count_events("kernel")) == (2, 0)


def test_graph_id_allows_any_data_dependent_size(any_gpu):
    source, runs = build_masked_case(_DENSE_LAYER, [8], w=(8, 20))
    session = create_gpu_session(source)
    for feeds in runs[:3] * 2:
        (result,) = session.run(None, feeds, create_run_options(gpu_graph_id=1))
        np.testing.assert_allclose(result, tenonrt.InferenceSession(source).run(None, feeds)[0], rtol=1e-5)


def test_size_is_shared_across_a_cupy_node(any_gpu):
    text = """(float[n] x, bool[n] m, int64[1] at, float[1] new) => (float[] y) {
        a = Compress(x, m)  s = ScatterElements(x, at, new)  t = ReduceMax(s)  y = Add(a, t) }"""
    source, runs = build_masked_case(text)
    runs = [feeds | {"at": to_int64(0), "new": np.float32([9])} for feeds in runs[:3]]
    assert_runs_match_onnxruntime(create_gpu_session(source), source, runs)


@pytest.mark.parametrize(
    ("node", "valid", "invalid", "cause"),
    [
        ("y, at = TopK(x, k)", 2, 5, "TopK 'n0': its k is 5, but must be from 0 to 4"),
        ("y = Reshape(x, k)", 4, 3, "Reshape 'n0'"),
        ("y = ConstantOfShape(k)", 2, 1 << 60, "ConstantOfShape 'n0'.*too large"),
    ],
)
def test_invalid_size_raises_and_the_session_recovers(compiled_only, node, valid, invalid, cause):
    source = build_model(f"(float[n] x, int64[1] k) => (float[] y) {{ {node} }}")
    session = create_gpu_session(source)
    feeds = {"x": generate_floats(4), "k": to_int64(valid)}
    for _ in range(3):
        with pytest.raises(tenonrt.InvalidArgument, match=cause):
            session.run(None, feeds | {"k": to_int64(invalid)})
        assert_runs_match_onnxruntime(session, source, [feeds])
