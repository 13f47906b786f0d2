"""Guards, replanning when one fails, graph breaks, and value specialization."""

import itertools

import numpy as np
import pytest

import tenonrt
from tenonrt._planning import plan_cache, planner
from tests.support.compiler import REFERENCE, build_no_fallback_options
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    create_onnxruntime_session,
    create_session,
    generate_normal_floats,
    parse_model,
    to_int64,
)

ADD = "g (float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Add(a, b) }"
SUM = "g (float[2, 3, 4] x, int64[1] axes) => (y) { s = ReduceSum <keepdims = 0> (x, axes)  y = Relu(s) }"
RESHAPE = "g (float[n] x, int64[2] shape) => (y) { r = Reshape(x, shape)  y = Relu(r) }"
NONZERO = "g (float[n] x) => (y) { i = NonZero(x)  f = Cast <to = 1> (i)  y = Neg(f) }"
EACH_PROVIDER = pytest.mark.parametrize("provider", [REFERENCE, "CPUExecutionProvider"])


def test_a_new_size_needs_no_compile(recorder):
    session = create_session(ADD, ["Recorder"])
    assert recorder.compiled_op_types == [["Add"]]
    for n in (5, 0, 1, 70):
        assert_same(
            session.run(None, {"a": generate_normal_floats(n, 3), "b": generate_normal_floats(n, 3)}),
            [2 * generate_normal_floats(n, 3)],
        )
    assert recorder.compiled_op_types == [["Add"]]


@EACH_PROVIDER
def test_dimensions_that_share_a_name_may_differ_and_broadcast(provider):
    session = create_session(ADD, [provider])
    for m, n in [(4, 4), (4, 1), (1, 5), (0, 1), (1, 0), (1, 1), (6, 1)]:
        assert_same(
            session.run(None, {"a": generate_normal_floats(m, 3), "b": generate_normal_floats(n, 3)}),
            [generate_normal_floats(m, 3) + generate_normal_floats(n, 3)],
        )


def test_a_failed_guard_adds_one_plan_for_all_similar_feeds(recorder):
    session = create_session(ADD, ["Recorder"])
    for m in (4, 9, 2, 0):
        session.run(None, {"a": generate_normal_floats(m, 3), "b": generate_normal_floats(1, 3)})
    assert len(recorder.partitions) == 2


def test_the_first_plan_covers_a_slice_of_the_last_n_elements(recorder):
    model = """g (float[m] x, float[n] like) => (y) <int64[1] end = {9223372036854775807}> {
        count = Shape(like)  first = Neg(count)  tail = Slice(x, first, end)  y = Relu(tail)
    }"""
    session = create_session(model, ["Recorder"])
    x = generate_normal_floats(5)
    for n, plan_count in [(2, 1), (5, 1), (7, 1), (0, 2)]:
        assert_same(session.run(None, {"x": x, "like": generate_normal_floats(n)}), [np.maximum(x[-n:], 0)])
        assert len(recorder.partitions) == plan_count


def test_incompatible_sizes_add_no_plan(recorder):
    session = create_session(ADD, ["Recorder"])
    with pytest.raises(tenonrt.InvalidArgument, match=r"Add.*2 and 3 must be equal or 1.*'a' \[2, 3\], 'b' \[3, 3\]"):
        session.run(None, {"a": generate_normal_floats(2, 3), "b": generate_normal_floats(3, 3)})
    assert len(recorder.partitions) == 1


@EACH_PROVIDER
def test_the_assumption_that_a_size_is_positive_is_guarded(provider):
    model = """g (float[n, m] x, float[k] z) => (y) {
        s = Shape(z)  rest = Constant <value_ints = [-1]> ()  t = Concat <axis = 0> (s, rest)  y = Reshape(x, t) }"""
    feeds = [{"x": generate_normal_floats(2, 6), "z": generate_normal_floats(k)} for k in (3, 0, 1, 12)]
    assert_matches_onnxruntime(model, *feeds, providers=[provider])


def test_an_input_without_a_declared_rank_accepts_any_rank(recorder):
    session = create_session("g (float[] x) => (y) { y = Relu(x) }", ["Recorder"])
    for shape in [(2,), (), (2, 3), (5,)]:
        assert_same(
            session.run(None, {"x": generate_normal_floats(*shape)}), [np.maximum(generate_normal_floats(*shape), 0)]
        )
    assert len(recorder.partitions) == 3


def test_without_a_fallback_the_oldest_plans_are_evicted(recorder, monkeypatch):
    monkeypatch.setattr(planner, "MAX_PLANS", 3)
    monkeypatch.setattr(planner, "MAX_GENERAL_PLANS", 0)
    monkeypatch.setattr(planner, "MAX_SPECIALIZED_PLANS", 0)
    session = create_session(RESHAPE, ["Recorder"], build_no_fallback_options())
    for row_counts, plan_count in [((1, 2, 3, 4, 6, 3, 4, 6), 5), ((2,), 6)]:
        for row_count in row_counts:
            session.run(None, {"x": generate_normal_floats(12), "shape": [row_count, -1]})
        assert len(recorder.partitions) == plan_count


def assert_planning_stops(model, runs, compiled_plans, providers):
    """Returns the number of plans that `runs` took. No later pass over them may add any."""
    session = create_session(model, providers)
    oracle = create_onnxruntime_session(model)
    plan_counts = []
    for _ in range(2):
        for feeds in runs:
            assert_same(session.run(None, feeds), oracle.run(None, feeds))
        plan_counts.append(len(compiled_plans))
    assert plan_counts[0] == plan_counts[1]
    return plan_counts[0]


@pytest.fixture
def compiled_plans(monkeypatch):
    """Gets an element for each plan. The bounds are small, so that few runs exceed them."""
    plans = []
    compile_plan = planner.Planner._compile_plan

    def record_plan(self, *arguments):
        plans.append(compile_plan(self, *arguments))
        return plans[-1]

    monkeypatch.setattr(planner.Planner, "_compile_plan", record_plan)
    monkeypatch.setattr(planner, "MAX_PLANS", 2)
    monkeypatch.setattr(planner, "MAX_GENERAL_PLANS", 1)
    monkeypatch.setattr(planner, "MAX_SPECIALIZED_PLANS", 0)
    monkeypatch.setattr(plan_cache, "MAX_PLANNERS", 2)
    return plans


@EACH_PROVIDER
def test_independent_guards_bisect_the_graph_and_then_add_no_plan(provider, compiled_plans):
    """Each Reshape has a guard on whether its first size is 0, which copies the input's."""
    inputs = ", ".join(f"float[k{index}] z{index}" for index in range(4))
    nodes = " ".join(
        f"s{index} = Shape(z{index})  t{index} = Concat <axis = 0> (s{index}, rest)"
        f"  x{index + 1} = Reshape(x{index}, t{index})"
        for index in range(4)
    )
    model = parse_model(f"g (float[n, m] x0, {inputs}) => (x4, x1, s0) {{ {nodes} }}", rest=to_int64([-1]))
    runs = [
        {"x0": generate_normal_floats(2, 6)}
        | {f"z{index}": np.ones(size, np.float32) for index, size in enumerate(sizes)}
        for sizes in itertools.product((3, 0), (4, 0), (6, 0), (12, 0))
    ]
    assert_planning_stops(model, runs, compiled_plans, [provider])
    assert not any(compiled.executor.plan.input_types.count(None) for compiled in compiled_plans[:4])


@EACH_PROVIDER
def test_a_single_node_with_ever_new_ranks_is_planned_without_types(provider, compiled_plans):
    model = parse_model("g (float[] x) => (y) { y = Relu(x) }")
    runs = [{"x": generate_normal_floats(*[2] * rank)} for rank in range(8)]
    assert assert_planning_stops(model, runs, compiled_plans, [provider]) <= 4


def test_one_planner_serves_all_combinations_of_overridden_initializers(compiled_plans):
    model = parse_model(
        "g (float[3] a, float[3] b, float[3] c, float[3] d) => (y) { y = Sum(a, b, c, d) }",
        **{name: index + generate_normal_floats(3) for index, name in enumerate("abcd")},
    )
    subsets = [names for count in range(5) for names in itertools.combinations("abcd", count)]
    runs = [{name: np.ones(3, np.float32) for name in names} for names in subsets]
    assert assert_planning_stops(model, runs, compiled_plans, [REFERENCE]) <= 6


def test_one_planner_serves_all_ranks_of_feeds_for_scalar_inputs(compiled_plans):
    model = parse_model("g (float a, float b, float c) => (y) { y = Sum(a, b, c) }")
    shapes = itertools.product([(), (1,), (2,)], repeat=3)
    runs = [{name: generate_normal_floats(*shape) for name, shape in zip("abc", row)} for row in shapes]
    session = create_session(model, [REFERENCE])
    plan_counts = []
    for feeds in runs * 3:
        assert_same(session.run(None, feeds), [np.asarray(feeds["a"] + feeds["b"] + feeds["c"])])
        plan_counts.append(len(compiled_plans))
    assert plan_counts[-1] == plan_counts[-len(runs) - 1]


def test_only_the_backward_slice_of_the_fetches_runs(recorder):
    model = "g (float[3] x, int64[1] i) => (a, b) { a = Neg(x)  b = Gather(x, i) }"
    assert_same(
        create_session(model, ["Recorder"]).run(["a", "a"], {"x": generate_normal_floats(3), "i": to_int64([9])}),
        [-generate_normal_floats(3)] * 2,
    )


@EACH_PROVIDER
def test_an_initializer_that_is_an_input_can_be_overridden(provider):
    session = create_session(
        parse_model("g (float[3] x, float[3] w) => (y) { n = Neg(w)  y = Add(x, n) }", w=generate_normal_floats(3)),
        [provider],
    )
    assert_same(
        session.run(None, {"x": generate_normal_floats(3), "w": 3 * generate_normal_floats(3)}),
        [-2 * generate_normal_floats(3)],
    )
    assert_same(session.run(None, {"x": generate_normal_floats(3)}), [np.zeros(3, np.float32)])


def test_the_stage_after_a_data_dependent_size_is_compiled_once(recorder):
    session = create_session(NONZERO, ["Recorder"])
    for x in ([1, 0, 2], [0, 0], [3], []):
        assert_same(session.run(None, {"x": x}), [-np.array(np.nonzero(x), np.float32)])
    assert recorder.compiled_op_types == [["Cast", "Neg"]]


@EACH_PROVIDER
def test_data_dependent_sizes_broadcast_with_each_other(provider):
    model = "g (float[n] a, float[m] b) => (y, s) { i = NonZero(a)  j = NonZero(b)  y = Add(i, j)  s = Shape(a) }"
    feeds = [([1, 1], [0, 1, 1]), ([1, 1, 1], [0, 1]), ([0, 1], [1, 1]), ([0], [1])]
    assert_matches_onnxruntime(
        model, *({"a": np.float32(a), "b": np.float32(b)} for a, b in feeds), providers=[provider]
    )


def test_a_failed_guard_after_a_graph_break_runs_nothing_twice(plug):
    calls = []

    @tenonrt.plugin.operator("Tick", domain="local", shape=tenonrt.plugin.like_input, pure=False)
    def tick(xp, x):
        calls.append(x)
        return x

    plug(operators=[tick])
    session = create_session("g (float[n] a, int64[m] b) => (y) { t = local.Tick(a)  i = NonZero(t)  y = Add(i, b) }")
    for a in ([1, 1], [0, 1], [0, 1]):
        session.run(None, {"a": a, "b": [1, 2]})
    assert len(calls) == 3


def test_the_stage_after_a_data_dependent_rank_keeps_symbolic_shapes(recorder):
    model = """g (seq(float[]) s, float[n, m] like) => (y) {
        zero = Constant <value_int = 0> ()  x = SequenceAt(s, zero)  t = Shape(like)
        r = Reshape(x, t)  y = Relu(r) }"""
    session = create_session(model, ["Recorder"])
    for n in range(1, 9):
        assert_same(
            session.run(None, {"s": [generate_normal_floats(2 * n)], "like": generate_normal_floats(n, 2)}),
            [generate_normal_floats(2 * n).reshape(n, 2).clip(0)],
        )
    assert recorder.compiled_op_types == [["Shape", "Reshape", "Relu"]]


def test_a_long_chain_of_stages_needs_no_deep_stack():
    nodes = " ".join(f"s{n} = SequenceConstruct(x{n})  x{n + 1} = SequenceAt(s{n}, zero)" for n in range(60))
    session = create_session(parse_model(f"g (float[2] x0) => (x60) {{ {nodes} }}", zero=to_int64(0)))
    assert_same(session.run(None, {"x0": generate_normal_floats(2)}), [generate_normal_floats(2)])


def test_a_plan_is_specialized_on_the_fed_axes(recorder):
    session = create_session(SUM, ["Recorder"], build_no_fallback_options())
    for axis, scale in [(0, 1), (2, 1), (0, 2), (2, 3)]:
        x = scale * generate_normal_floats(2, 3, 4)
        assert_same(session.run(None, {"x": x, "axes": to_int64([axis])}), [x.sum(axis).clip(0)])
    assert recorder.compiled_op_types == [["ReduceSum", "Relu"]] * 2


def test_a_plan_copies_its_specialized_values(recorder):
    session = create_session(SUM, ["Recorder"])
    axes = to_int64([0])
    session.run(None, {"x": generate_normal_floats(2, 3, 4), "axes": axes})
    axes[0] = 1
    for fed_axes in (axes, to_int64([0])):
        assert_same(
            session.run(None, {"x": generate_normal_floats(2, 3, 4), "axes": fed_axes}),
            [generate_normal_floats(2, 3, 4).sum(fed_axes[0]).clip(0)],
        )


def test_a_small_input_that_determines_no_shape_is_not_specialized(recorder):
    session = create_session(RESHAPE, ["Recorder"], build_no_fallback_options())
    for scale in (1, 2, 3):
        assert_same(
            session.run(None, {"x": scale * generate_normal_floats(6), "shape": [2, 3]}),
            [scale * generate_normal_floats(6).reshape(2, 3).clip(0)],
        )
    assert len(recorder.partitions) == 1


@pytest.mark.parametrize(
    ("settings", "compile_count"), [(None, planner.MAX_SPECIALIZED_PLANS + 1), (build_no_fallback_options(), 12)]
)
def test_values_that_keep_changing_get_a_general_plan_if_there_is_a_fallback(recorder, settings, compile_count):
    session = create_session(RESHAPE, ["Recorder"], settings)
    for n in range(1, 13):
        assert_same(
            session.run(None, {"x": generate_normal_floats(2 * n), "shape": [n, 2]}),
            [generate_normal_floats(2 * n).reshape(n, 2).clip(0)],
        )
    assert len(recorder.partitions) == compile_count


def test_invalid_values_are_rejected_by_name_and_add_no_plan(recorder):
    session = create_session(SUM, ["Recorder"], build_no_fallback_options())
    with pytest.raises(tenonrt.InvalidArgument, match=r"ReduceSum.*axis 7 is outside"):
        session.run(None, {"x": generate_normal_floats(2, 3, 4), "axes": [7]})
    assert not recorder.partitions


def test_a_load_compiles_the_stages_after_graph_breaks(recorder):
    model = """g (float[n, 2] x) => (y) {
        i = NonZero(x)  f = Cast <to = 1> (i)  j = NonZero(f)  y = Neg(j) }"""
    session = create_session(model, ["Recorder"])
    assert recorder.compiled_op_types == [["Cast"], ["Neg"]]
    x = np.float32([[1, 0], [0, 2]])
    assert_same(session.run(None, {"x": x}), [-np.array(np.nonzero(np.nonzero(x)))])
    assert len(recorder.partitions) == 2
