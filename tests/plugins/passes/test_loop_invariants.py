import numpy as np
import pytest

import tenonrt
from tenonrt_testing import assert_matches
from tests.plugins.passes.harness import (
    DIM_SIZES,
    apply_and_check,
    assert_same_results,
    assert_unchanged,
    build_model,
    create_oracle,
    generate_feeds,
    generate_floats,
    parametrize_cases,
)

PASS = "InvariantStateElimination"
WEIGHT = generate_floats(4, 4)
STEP = "t = MatMul(a, b)  next = Tanh(t)"
RESULTS = "float[4, 4] y, float[4, 4] z"


def build_loop(statements, body_outputs, outputs=RESULTS, node_outputs="y, z", trip_count=3, opset=21):
    """The state `a` starts as the feed `x`, and `b` as the constant `w`."""
    declared_outputs = ", ".join(f"float[4, 4] {name}" for name in body_outputs.split())
    body = f"""body (int64 i, bool c, float[4, 4] a, float[4, 4] b) => (bool d, {declared_outputs})
        {{ d = Identity(c)  {statements} }}"""
    node = f"{node_outputs} = Loop(count, start, x, w) <body = {body}>"
    return build_model("float[4, 4] x", node, outputs, opset, count=np.int64(trip_count), start=True, w=WEIGHT)


def build_scan():
    node = """z, y, rows = Scan(w, x, steps) <num_scan_inputs = 1, scan_output_axes = [1], body = body
        (float[4, 4] b, float[4, 4] a, float[4] step) => (float[4, 4] same, float[4, 4] next, float[4, 4] row)
        { same = Identity(b)  t = MatMul(a, b)  next = Add(t, step)  row = Neg(t) }>"""
    return build_model("float[4, 4] x, float[5, 4] steps", node, f"{RESULTS}, float[4, 5, 4] rows", w=WEIGHT)


def build_nested_loops():
    inner = """next, same = Loop(count, start, a, b) <body = inner
        (int64 j, bool e, float[4, 4] p, float[4, 4] q) => (bool f, float[4, 4] r, float[4, 4] s)
        { f = Identity(e)  r = MatMul(p, q)  s = Identity(q) }>"""
    return build_loop(inner, "next same")


def count_loop_inputs(graph):
    """The input count of each Loop or Scan, outermost first."""
    counts = []
    for node in graph.node:
        if node.op_type in ("Loop", "Scan"):
            [body] = [attribute.g for attribute in node.attribute if attribute.name == "body"]
            counts += [len(node.input), *count_loop_inputs(body)]
    return counts


@parametrize_cases(
    identity=(build_loop(f"{STEP}  same = Identity(b)", "next same"), [3]),
    direct=(build_loop(STEP, "next b"), [3]),
    outer_value=(build_loop(f"{STEP}  same = Identity(x)", "same next"), [3]),
    first_state=(build_loop(f"{STEP}  same = Identity(a)", "same next"), [3]),
    no_iterations=(build_loop(STEP, "next b", trip_count=0), [3]),
    stacked=(build_loop(STEP, "next b b", f"{RESULTS}, float[3, 4, 4] rows", "y, z, rows"), [3]),
    assigned_to_another_state=(build_loop("", "b b"), [3]),
    all_states=(build_loop("", "a b"), [3]),
    only_a_scan_output=(build_loop(STEP, "a b next", "float[3, 4, 4] rows", "y, z, rows"), [2]),
    old_loop_keeps_a_state=(build_loop(STEP, "a b next", "float[3, 4, 4] rows", "y, z, rows", opset=10), [3]),
    scan=(build_scan(), [2]),
    nested=(build_nested_loops(), [3, 3]),
)
def test_invariant_states_are_read_from_the_outer_scope(case):
    before, expected_counts = case
    after = apply_and_check(before)
    assert count_loop_inputs(after.graph) == expected_counts
    assert_same_results(before, after, DIM_SIZES[:1])
    feeds = generate_feeds(before, DIM_SIZES[0])
    actual = tenonrt.InferenceSession(before.SerializeToString()).run(None, feeds)
    assert_matches(actual, create_oracle(before).run(None, feeds))


@pytest.mark.parametrize(
    ("statements", "body_outputs"),
    [("", "b a"), (f"{STEP}  other = Neg(b)", "next other"), (f"{STEP}  other = Identity(x)", "next other")],
)
def test_states_that_change_are_kept(statements, body_outputs):
    assert_unchanged(build_loop(statements, body_outputs), PASS)
