"""A slice of a result spares the work for the other elements, and changes no answer."""

from unittest import mock

import numpy as np
import pytest

import tenonrt
from tenonrt.dims import product
from tenonrt_loops import PassInstrumentation
from tenonrt_loops.ir.indexing import get_size_hint
from tenonrt_loops.ir.tensor_ir import Contraction, sort_topologically
from tests.support.compiler import assert_matches_reference, build_model, create_compiled_session, generate_floats

WEIGHTS = {"wq": (16, 16), "wk": (16, 16), "wv": (16, 16), "wo": (16, 16), "gain": (16,)}
INDICES = {"heads": np.array([0, 0, 2, 8]), "merged": np.array([0, 0, 16]), "rows": np.array([-1, 16])}
ENCODER_LAYER = """
    q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
    q4 = Reshape(q, heads) k4 = Reshape(k, heads) v4 = Reshape(v, heads)
    qt = Transpose<perm=[0,2,1,3]>(q4) kt = Transpose<perm=[0,2,3,1]>(k4) vt = Transpose<perm=[0,2,1,3]>(v4)
    scores = MatMul(qt, kt) p = Softmax(scores) c = MatMul(p, vt) ct = Transpose<perm=[0,2,1,3]>(c)
    context = Reshape(ct, merged) flat = Reshape(context, rows) projected = Gemm(flat, wo, gain)
    shape = Shape(x) o = Reshape(projected, shape) r = Add(o, x) h = LayerNormalization(r, gain)"""


def list_contractions(source):
    """Each contraction's element count, with every symbol at its hint of 64, and whether it is fused attention."""
    with mock.patch.object(PassInstrumentation, "record_tensor_ir") as record_tensor_ir:
        create_compiled_session(source)
    _, outputs = record_tensor_ir.call_args.args
    contractions = [tensor for tensor in sort_topologically(outputs) if isinstance(tensor, Contraction)]
    return sorted((get_size_hint(product(tensor.shape)), tensor.has_softmax) for tensor in contractions)


@pytest.mark.parametrize("token_index", [0, 1, -1])
def test_a_classifier_computes_only_keys_and_values_for_other_tokens(token_index):
    text = f"(float[b,s,16] x) => (float[] y) {{ {ENCODER_LAYER} y = Gather<axis=1>(h, token) }}"
    source = build_model(text, token=np.array(token_index), **WEIGHTS, **INDICES)
    assert_matches_reference(source, [{"x": generate_floats(*shape, 16)} for shape in [(3, 7), (1, 2), (2, 33)]])
    one_token = 64 * 16
    expected = [(one_token, False), (one_token, False), (one_token, True), (64 * 2 * 64, False)]
    assert list_contractions(source) == [*expected, (64 * one_token, False), (64 * one_token, False)]


def test_a_constant_index_past_a_symbolic_axis_is_an_error():
    text = "(float[n,16] x) => (float[] y) { p = MatMul(x, wq) y = Gather(p, row) }"
    session = create_compiled_session(build_model(text, row=np.array(2), wq=(16, 16)))
    assert session.run(None, {"x": generate_floats(3, 16)})[0].shape == (16,)
    with pytest.raises(tenonrt.errors.InvalidArgument, match="index 2 is outside axis 0 of size 2"):
        session.run(None, {"x": generate_floats(2, 16)})


def test_a_tensor_that_another_consumer_reads_whole_does_not_shrink():
    text = f"(float[b,s,16] x) => (float[] h, float[] y) {{ {ENCODER_LAYER} y = Gather<axis=1>(h, token) }}"
    source = build_model(text, token=np.array(0), **WEIGHTS, **INDICES)
    assert_matches_reference(source, [{"x": generate_floats(3, 7, 16)}])
    assert list_contractions(source)[0][0] == 64 * 64 * 16


def test_an_index_is_checked_in_rows_that_are_sliced_away():
    text = "(int64[n] ids) => (float[] y) { e = Gather(wq, ids) p = MatMul(e, wk) y = Gather(p, row) }"
    session = create_compiled_session(build_model(text, row=np.array(0), wq=(16, 16), wk=(16, 16)))
    with pytest.raises(tenonrt.errors.InvalidArgument, match="index 99 is outside"):
        session.run(None, {"ids": np.array([1, 2, 99])})


PRODUCERS = [
    "{y} = MatMul({x}, w)",
    "{y} = Softmax<axis=1>({x})",
    "{y} = LayerNormalization({x}, gain)",
    "{y} = Add({x}, x)",
    "{y} = Transpose<perm=[1,0,2,3]>({x})",
    "{y} = Conv<pads=[1,1,1,1]>({x}, filters)",
    "{y}r = ReduceMax({x}, one) {y} = Sub({x}, {y}r)",
    "{y}f = Reshape({x}, rows) {y}g = Gemm({y}f, w, gain) {y}s = Shape({x}) {y} = Reshape({y}g, {y}s)",
]


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(8, 80))])
def test_random_slices_match_the_reference(seed):
    rng = np.random.default_rng(seed)
    nodes = [PRODUCERS[index].format(x=f"t{depth}", y=f"t{depth + 1}") for depth, index in enumerate(rng.choice(8, 4))]
    slices = np.array([(0, 1, 1), (-1, 99, 1), (1, 99, 3), (2, 4, 1), (-1, -99, -2), (0, 99, 2), (5, 6, 1)])
    starts, stops, steps = slices[rng.choice(len(slices), 2)].T.copy()
    declared_shape = rng.choice(["6,6,n,16", "6,6,9,16"])
    body = f"t0 = Relu(x) {' '.join(nodes)} y = Slice(t4, starts, stops, axes, steps)"
    weights = {"w": (16, 16), "gain": (16,), "filters": (6, 6, 3, 3), "one": np.array([1]), "rows": INDICES["rows"]}
    operands = {"starts": starts, "stops": stops, "steps": steps, "axes": rng.choice(4, 2, replace=False)}
    source = build_model(f"(float[{declared_shape}] x) => (float[] y) {{ {body} }}", **weights, **operands)
    heights = [9, 1, 2] if "n" in declared_shape else [9]
    assert_matches_reference(source, [{"x": generate_floats(6, 6, height, 16) / 4} for height in heights])
