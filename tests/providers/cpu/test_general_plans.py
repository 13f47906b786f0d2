"""Plans that leave sizes to the run: dynamic broadcasts, checks of unbacked sizes, and derived symbols."""

import itertools

import numpy as np
import pytest

import tenonrt
from tenonrt._planning import planner
from tenonrt.errors import InvalidArgument
from tenonrt_cpu.llvm import code_cache
from tests.support.compiler import build_model, create_compiled_session, generate_floats
from tests.support.dynamic_cases import to_int64
from tests.support.dynamic_runs import assert_runs_match_onnxruntime


@pytest.fixture
def plans(monkeypatch):
    """Gets an element for each compiled plan."""
    compiled_plans = []
    compile_plan = planner.Planner._compile_plan

    def record_plan(self, *arguments):
        compiled_plans.append(compile_plan(self, *arguments))
        return compiled_plans[-1]

    monkeypatch.setattr(planner.Planner, "_compile_plan", record_plan)
    return compiled_plans


def test_one_general_plan_serves_all_broadcast_patterns(plans, monkeypatch, guard_pages):
    monkeypatch.setattr(planner, "MAX_PLANS", 2)
    source = build_model(
        """(float[n,m] a, float[n,m] b, float[n,m] c) => (float[] y, float[] z) {
            s = Add(a, b) t = Mul(s, c) y = Sub(t, a) z = ReduceSum(y, one) }""",
        one=to_int64(1),
    )
    runs = [
        {name: generate_floats(*shape) for name, shape in zip("abc", shapes)}
        for row_count, column_count in [(3, 37), (0, 2)]
        for shapes in itertools.product(itertools.product((row_count, 1), (column_count, 1)), repeat=3)
    ]
    session = create_compiled_session(source)
    assert_runs_match_onnxruntime(session, source, runs, guard_pages)
    with pytest.raises(InvalidArgument, match="2 and 3 must be equal or 1"):
        session.run(None, {"a": generate_floats(2, 1), "b": generate_floats(3, 1), "c": generate_floats(1, 1)})
    assert len(plans) == 3


def test_a_general_plan_broadcasts_the_batch_of_a_matmul(plans, monkeypatch, guard_pages):
    monkeypatch.setattr(planner, "MAX_PLANS", 1)
    source = build_model("(float[n,m,2,k] a, float[n,m,k,5] b) => (float[] y) { y = MatMul(a, b) }")
    batches = list(itertools.product((2, 1), (3, 1)))
    runs = [
        {"a": generate_floats(*a_batch, 2, 4), "b": generate_floats(*b_batch, 4, 5)}
        for a_batch, b_batch in itertools.product(batches, batches)
    ]
    assert_runs_match_onnxruntime(create_compiled_session(source), source, runs, guard_pages)
    assert len(plans) == 2


def build_two_selections(operation):
    return build_model(
        f"""(float[n,2] x, bool[n] m, bool[n] k) => (float[] y) {{
            a = Compress<axis=0>(x, m) b = Compress<axis=0>(x, k) {operation} }}""",
        zero=to_int64(0),
        six=to_int64(6),
    )


def select_rows(first_count, second_count):
    return {"x": generate_floats(40, 2), "m": np.arange(40) < first_count, "k": np.arange(40) >= 40 - second_count}


@pytest.mark.parametrize(
    ("operation", "valid_counts", "invalid_counts", "message"),
    [
        ("y = Add(a, b)", [(3, 3), (1, 37), (37, 1), (0, 1), (1, 0), (0, 0)], (2, 3), "2 and 3 must be equal or 1"),
        ("y = Concat<axis=1>(a, b)", [(3, 3), (0, 0)], (40, 2), "must be equal, but are 40 and 2"),
        ("t = Transpose(a) y = MatMul(t, b)", [(5, 5), (0, 0)], (40, 2), "must be equal, but are 40 and 2"),
        ("y = Squeeze(a, zero)", [(1, 0)], (0, 0), "must be equal, but are 0 and 1"),
        # The Neg is needed for a size before the check, and so must not write into the static buffer of the Concat.
        (
            """n = Neg(a) i = NonZero(n) r = Reshape(n, six) c = Concat<axis=0>(r, r) f = Cast<to=1>(i)
            s = ReduceSum<keepdims=0>(f) y = Add(c, s)""",
            [(3, 0)],
            (40, 0),
            "must be equal, but are 80 and 6",
        ),
    ],
)
def test_a_requirement_on_unbacked_sizes_is_checked_without_a_graph_break(
    operation, valid_counts, invalid_counts, message, plans, guard_pages
):
    source = build_two_selections(operation)
    session = create_compiled_session(source)
    with pytest.raises(InvalidArgument, match=message):
        session.run(None, {name: guard_pages(feed) for name, feed in select_rows(*invalid_counts).items()})
    assert_runs_match_onnxruntime(session, source, [select_rows(*counts) for counts in valid_counts], guard_pages)
    assert [plan.next_planner for plan in plans] == [None]


def test_a_size_check_in_a_branch_runs_only_with_it(plans):
    source = build_model(
        """(float[n,2] x, bool[n] m, bool[n] k) => (float[] y) {
            a = Compress<axis=0>(x, m) b = Compress<axis=0>(x, k) p = Shape(a) q = Shape(b)
            d = Sub(p, q) e = ReduceSum<keepdims=0>(d) differ = Cast<to=9>(e)
            y = If(differ) <then_branch = t () => (float[] u) { u = ReduceSum(a) },
                else_branch = f () => (float[] v) { s = Add(a, b) v = ReduceSum(s) }> }"""
    )
    runs = [select_rows(2, 3), select_rows(4, 4)]
    assert_runs_match_onnxruntime(create_compiled_session(source), source, runs)
    assert len(plans) == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_the_pieces_of_a_long_concatenation_share_kernels(axis, monkeypatch, plans, guard_pages):
    keys = set()
    load_functions = code_cache.load_functions

    def record_key(key, *arguments):
        keys.add(key)
        return load_functions(key, *arguments)

    monkeypatch.setattr(code_cache, "load_functions", record_key)
    names = [f"x{index}" for index in range(40)]
    inputs = ", ".join(f"float[{f'{name}_size,3' if axis == 0 else f'3,{name}_size'}] {name}" for name in names)
    source = build_model(
        f"({inputs}) => (float[] y, int64[] s) {{ y = Concat<axis={axis}>({', '.join(names)}) s = Shape(y) }}"
    )
    session = tenonrt.InferenceSession(source)
    runs = [
        {name: generate_floats(*np.roll([index % period, 3], axis)) for index, name in enumerate(names)}
        for period in (7, 7, 23, 1)
    ]
    assert_runs_match_onnxruntime(session, source, runs, guard_pages)
    assert len(plans) == 1
    assert len(keys) <= 4


COMPUTED_SIZE = "a = Compress(x, m) f = Cast<to=7>(a) n = ReduceSum(f)"
"""`n` is a one-element vector that depends on data."""
COMPUTED_SHAPE_CASES = {
    "constant-of-shape": "s = Concat<axis=0>(three, n) c = ConstantOfShape(s) y = Add(c, column)",
    "expand": "s = Concat<axis=0>(one, n) e = Expand(column, s) y = Neg(e)",
    "expand-unbacked": "r = Unsqueeze(a, one) s = Concat<axis=0>(one, n) y = Expand(r, s)",
    "resize": """w = Add(n, one) s = Concat<axis=0>(one, one, three, w)
        y = Resize<mode="linear">(image, "", "", s)""",
    "resize-nearest": """w = Add(n, one) s = Concat<axis=0>(one, one, w, w) y = Resize(image, "", "", s)""",
    "reshape": """c = Concat<axis=0>(a, a, a) k = Shape(a) s = Concat<axis=0>(k, three) y = Reshape(c, s)""",
    "slice-from-end": "k = Shape(a) start = Neg(k) y = Slice(x, start, last)",
    "slice-either-sign": "k = Shape(a) start = Sub(k, three) y = Slice(x, start, last)",
    "lstm": """w = Concat<axis=0>(a, row) r = Unsqueeze(w, steps) s, y = LSTM<hidden_size=1>(r, gates, gates)""",
    "concat-empty": """w = Add(n, one) s = Concat<axis=0>(one, w) c = ConstantOfShape(s)
        e = Slice(column, one, one) y = Concat<axis=0>(e, c)""",
    "loop": """k = Size(a) y = Loop(k, "", row) <body = b (int64 i, bool c, float[1] s) => (bool d, float[1] t) {
        d = Identity(c) start = Unsqueeze(i, zero) end = Add(start, one) v = Slice(a, start, end)
        w = ReduceSum(v) t = Add(s, w) }>""",
}


@pytest.mark.parametrize("case", COMPUTED_SHAPE_CASES)
def test_a_computed_shape_is_compiled_at_load_into_one_plan(case, plans, guard_pages):
    source = build_model(
        f"(float[99] x, bool[99] m) => (float[] y) {{ {COMPUTED_SIZE} {COMPUTED_SHAPE_CASES[case]} }}",
        zero=to_int64(0),
        one=to_int64(1),
        three=to_int64(3),
        steps=to_int64(1, 2),
        last=to_int64(98),
        row=generate_floats(1),
        column=generate_floats(3, 1),
        image=generate_floats(1, 1, 5, 4),
        gates=generate_floats(1, 4, 1),
    )
    session = create_compiled_session(source)
    assert len(plans) == 1
    runs = [{"x": np.linspace(1, 3, 99, dtype=np.float32), "m": np.arange(99) < count} for count in (3, 0, 20)]
    assert_runs_match_onnxruntime(session, source, runs, guard_pages)
    assert len(plans) == 1


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        ("s = Neg(n) y = ConstantOfShape(s)", "the size -4 is negative"),
        ("s = Concat<axis=0>(n, two) y = Expand(column, s)", "must be equal, but are 4 and 3"),
    ],
)
def test_an_invalid_computed_shape_is_an_error(operation, message):
    source = build_model(
        f"(float[99] x, bool[99] m) => (float[] y) {{ {COMPUTED_SIZE} {operation} }}",
        two=to_int64(2),
        column=generate_floats(3, 1),
    )
    with pytest.raises(InvalidArgument, match=message):
        create_compiled_session(source).run(None, {"x": np.ones(99, np.float32), "m": np.arange(99) < 4})


def test_a_recurrent_layer_over_no_selected_steps_gives_zero_states(plans):
    source = build_model(
        """(float[99,1,1] x, bool[99] m) => (float[] y) {
            a = Compress<axis=0>(x, m) s, y = RNN<hidden_size=1>(a, one, one, "", "", one) }""",
        one=np.ones((1, 1, 1), np.float32),
    )
    (y,) = create_compiled_session(source).run(None, {"x": generate_floats(99, 1, 1), "m": np.zeros(99, bool)})
    assert y.tolist() == [[[0]]]
    assert len(plans) == 1
