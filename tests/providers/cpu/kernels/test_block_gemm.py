"""GEMMs with block-quantized weights, and the steps that are fused with them."""

import gc
import weakref

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import tenonrt
from tenonrt_cpu.kernels.gemm import block_quantized
from tenonrt_cpu.kernels.gemm.block_gemm import ResultRows
from tenonrt_cpu.kernels.packing import PanelLayout
from tests.support.compiler import (
    REFERENCE,
    assert_matches_reference,
    build_model,
    build_options,
    create_compiled_session,
    generate_floats,
    list_scheduled_kernels,
)

K = 64
BLOCK_SIZE = 32
INT8_GEMM = "BlockQuantizedInt8Gemm"
QUANTIZE = "QuantizeActivations"
LOOP_NEST = "LoopNestKernel"


def generate_weights(name, *shape, scale_dtype=ml_dtypes.bfloat16, block_size=BLOCK_SIZE):
    """The 4-bit weights `name` of `shape`, and their scales `name_scales`, which `scale_dtype` holds exactly."""
    rng = np.random.default_rng(list(name.encode()))
    *rows, k = shape
    scales = rng.uniform(-0.1, 0.1, (*rows, k // block_size)).astype(scale_dtype).astype(np.float32)
    return {name: rng.integers(0, 256, (*rows, k // 2), np.uint8), f"{name}_scales": scales}


def build_gemm_model(body, outputs, level=4, k=K, inputs="", initializers=None, **column_counts):
    """In `body`, `MUL_w(x)` multiplies `x` by weights with `column_counts["w"]` columns."""
    initializers = dict(initializers or {})
    for name, column_count in column_counts.items():
        weights = generate_weights(name, column_count, k)
        weights[name] = weights[name].reshape(column_count, -1, BLOCK_SIZE // 2)
        initializers = weights | initializers
        attributes = f"K={k}, N={column_count}, bits=4, block_size={BLOCK_SIZE}, accuracy_level={level}"
        for operand in "xn":
            node = f"com.microsoft.MatMulNBits <{attributes}> ({operand}, {name}, {name}_scales)"
            body = body.replace(f"MUL_{name}({operand})", node)
    declarations = ", ".join(f"float[] {name}" for name in outputs)
    return build_model(f"(float[batch,length,{k}] x{inputs}) => ({declarations}) {{ {body} }}", 23, **initializers)


def generate_exact_rows(*shape):
    """Each block is int8 values times a power of 2, so quantizing it loses nothing."""
    quantized = np.random.default_rng(shape).integers(-127, 128, shape)
    quantized[..., ::BLOCK_SIZE] = 127
    return np.float32(quantized / 64)


def list_schedule_names(source, feeds):
    return [name for name, _ in list_scheduled_kernels(source, feeds)]


def skip_without_int8():
    if QUANTIZE not in list_schedule_names(build_gemm_model("y = MUL_w(x)", "y", w=1), RUNS[0]):
        pytest.skip("the host has no int8 dot product")


RUNS = [{"x": generate_exact_rows(*shape, K)} for shape in [(1, 1), (0, 3), (3, 5), (2, 1), (1, 301)]]
SWIGLU = "s = Sigmoid(gate) t = Mul(gate, s) y = Mul(t, up)"
FUSIONS = {
    "residual": ("p = MUL_w(x) y = Add(p, x)", "y", {"w": K}, 0),
    "partial-panel": ("p = MUL_w(x) y = Relu(p)", "y", {"w": 75}, 0),
    "split-gate": (f"p = MUL_w(x) gate, up = Split <axis=-1, num_outputs=2> (p) {SWIGLU}", "y", {"w": 256}, 0),
    "sibling-gate": (f"gate = MUL_w(x) up = MUL_v(x) {SWIGLU}", "y", {"w": 70, "v": 70}, 0),
    "siblings": ("a = MUL_w(x) p = MUL_v(x) b = Neg(p) c = MUL_u(x)", "abc", {"w": 100, "v": 33, "u": 64}, 0),
    "unaligned-gate": (f"p = MUL_w(x) gate, up = Split <axis=-1, num_outputs=2> (p) {SWIGLU}", "y", {"w": 74}, 1),
    "result-is-output": ("p = MUL_w(x) y = Relu(p)", "py", {"w": 40}, 1),
    "transposed-result": ("p = MUL_w(x) y = Transpose <perm=[2,0,1]> (p)", "y", {"w": 40}, 1),
    "row-reduction": ("p = MUL_w(x) y = Softmax(p)", "y", {"w": 40}, 1),
}
"""The body, the outputs, the weights, and how many kernels remain after the GEMM."""


@pytest.mark.parametrize("case", FUSIONS)
@pytest.mark.parametrize(
    ("unit", "level"),
    [(None, 4), *(pytest.param(*case, marks=pytest.mark.full) for case in [("avx2", 4), ("neon+dot", 4), (None, 0)])],
)
def test_fused_gemms_agree_with_the_reference(case, unit, level, guard_pages):
    body, outputs, column_counts, _ = FUSIONS[case]
    assert_matches_reference(build_gemm_model(body, outputs, level, **column_counts), RUNS, unit, guard_pages)


@pytest.mark.parametrize("case", FUSIONS)
def test_gemms_of_one_input_and_their_epilogues_are_one_step(case):
    skip_without_int8()
    body, outputs, column_counts, remaining_count = FUSIONS[case]
    names = list_schedule_names(build_gemm_model(body, outputs, **column_counts), RUNS[0])
    assert names[:2] == [QUANTIZE, INT8_GEMM]
    assert len(names) == 2 + remaining_count


def test_a_sibling_whose_epilogue_reads_the_first_result_stays_a_later_step():
    body = "a = MUL_w(x) s = Softmax(a) p = MUL_v(x) b = Add(p, s)"
    assert_matches_reference(build_gemm_model(body, "asb", w=64, v=64), RUNS)


@pytest.mark.parametrize(("outputs", "step_count"), [("ab", 2), ("abn", 3)])
def test_a_normalization_that_only_gemms_read_is_fused_into_their_quantization(outputs, step_count):
    skip_without_int8()
    body = "n = RMSNormalization(x, gain) a = MUL_w(n) b = MUL_v(n)"
    source = build_gemm_model(body, outputs, initializers={"gain": (K,)}, w=40, v=64)
    feeds = {"x": generate_floats(3, 5, K)}
    assert len(list_schedule_names(source, feeds)) == step_count
    exact = tenonrt.InferenceSession(source, providers=[REFERENCE]).run(["a", "b"], feeds)
    peer = onnxruntime.InferenceSession(source).run(["a", "b"], feeds)
    for result, peer_result, expected in zip(create_compiled_session(source).run(None, feeds), peer, exact):
        assert np.linalg.norm(result - expected) < 1.1 * np.linalg.norm(peer_result - expected)


GEMM = "com.microsoft.MatMulNBits <K=64, N={n}, bits=4, block_size=32, accuracy_level={level}>"
SURROUNDINGS = {
    "one-static-row": ("float[1,64] x", "n = Neg(x) p = GEMM(n, w, w_scales) y = Add(p, x)", (1, K)),
    "vector": ("float[64] x", "n = Neg(x) p = GEMM(n, w, w_scales) y = Add(p, x)", (K,)),
    "transposed-input": ("float[a,b,64] x", "n = Transpose <perm=[1,0,2]> (x) y = GEMM(n, w, w_scales)", (3, 4, K)),
    "broadcast-result": ("float[a,1,64] x", "p = GEMM(x, w, w_scales) y = Add(p, table)", (3, 1, K)),
    "some-rows": ("float[4,64] x", "p = GEMM(x, w, w_scales) a, y = Split <num_outputs=2> (p)", (4, K)),
    "concatenated": (
        "float[a,64] x",
        "p = GEMM(x, w, w_scales) q = GEMM(x, v, v_scales) y = Concat <axis=1> (p, x, q)",
        (9, K),
    ),
    "loop-state": (
        "float[a,64] x",
        """y = Loop <body = body (int64 i, bool go, float[a,64] state) => (bool again, float[a,64] next) {
            again = Identity(go) p = GEMM(x, w, w_scales) q = GEMM(x, v, v_scales) t = Mul(state, p) next = Add(t, q)
        }> (three, "", x)""",
        (9, K),
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("case", SURROUNDINGS)
def test_fusion_is_right_for_other_shapes_and_consumers(case, level, guard_pages):
    declaration, body, shape = SURROUNDINGS[case]
    body = body.replace("GEMM", GEMM.format(n=K, level=level))
    weights = generate_weights("w", K, K) | generate_weights("v", K, K)
    source = build_model(f"({declaration}) => (float[] y) {{ {body} }}", table=(5, K), three=np.array(3), **weights)
    assert_matches_reference(source, [{"x": generate_exact_rows(*shape)}], None, guard_pages)


@pytest.mark.parametrize("level", [0, 4])
def test_weights_that_are_inputs_are_packed_before_a_fused_step(level, guard_pages):
    gemm = GEMM.format(n=40, level=level)
    inputs = "float[m,64] x, uint8[40,32] w, float[40,2] w_scales, uint8[40,32] v, float[40,2] v_scales"
    body = f"y = {gemm} (x, w, w_scales) p = {gemm} (x, v, v_scales) z = Relu(p)"
    feeds = {"x": generate_exact_rows(11, K)} | generate_weights("w", 40, K) | generate_weights("v", 40, K)
    assert_matches_reference(
        build_model(f"({inputs}) => (float[] y, float[] z) {{ {body} }}"), [feeds], None, guard_pages
    )


def test_float16_activations_round_as_in_the_reference():
    weights = generate_weights("w", K, K)
    weights["w_scales"] = weights["w_scales"].astype(np.float16)
    body = f"p = {GEMM.format(n=K, level=4)} (x, w, w_scales) y = Relu(p)"
    source = build_model(f"(float16[m,64] x) => (float16[] y) {{ {body} }}", **weights)
    feeds = {"x": generate_exact_rows(11, K).astype(np.float16)}
    (expected,) = tenonrt.InferenceSession(source, providers=[REFERENCE]).run(None, feeds)
    np.testing.assert_array_max_ulp(create_compiled_session(source).run(None, feeds)[0], expected, 1)


@pytest.mark.parametrize("scale_dtype", [np.float32, np.float16])
def test_scales_of_other_precisions_are_exact(scale_dtype):
    scales = generate_weights("w", 40, K, scale_dtype=scale_dtype)["w_scales"]
    assert_matches_reference(build_gemm_model("y = MUL_w(x)", "y", initializers={"w_scales": scales}, w=40), RUNS)


def test_a_huge_scale_does_not_overflow():
    source = build_gemm_model("y = MUL_w(x)", "y", initializers={"w_scales": np.full((8, 2), 2.0**110, "f")}, w=8)
    assert_matches_reference(source, RUNS[:1])


def test_a_row_has_the_same_result_in_any_batch_and_a_nan_stays_in_its_row():
    skip_without_int8()
    session = create_compiled_session(build_gemm_model("y = MUL_w(x)", "y", w=40))
    x = generate_floats(1, 23, K)
    x[0, 4, 7] = np.nan
    x[0, 5] = 0
    (together,) = session.run(None, {"x": x})
    apart = np.concatenate([session.run(None, {"x": x[:, [row]]})[0] for row in range(23)], 1)
    np.testing.assert_array_equal(together, apart)
    np.testing.assert_array_equal(np.isnan(together[0]), np.broadcast_to(np.arange(23)[:, None] == 4, (23, 40)))
    assert not together[0, 5].any()


@pytest.mark.full
def test_a_panel_that_is_too_long_for_scratch_is_unpacked_in_registers():
    k = 1 << 15
    assert_matches_reference(build_gemm_model("y = MUL_w(x)", "y", k=k, w=3), [{"x": generate_exact_rows(1, 11, k)}])


def build_tied_model(kind, vocabulary_size):
    if kind == "float":
        text = (
            f"(float[batch,length,{K}] x, int64[n] ids) => (float[] y, float[] e)"
            '{ y = Einsum <equation="blk,nk->bln"> (x, w) e = Gather(w, ids) }'
        )
        return build_model(text, w=(vocabulary_size, K))
    gather = "com.microsoft.GatherBlockQuantized <bits=4, block_size=32> (table, ids, w_scales)"
    shape = np.array([vocabulary_size, K // 2])
    body = f"y = MUL_w(x) table = Reshape(w, shape) e = {gather}"
    return build_gemm_model(body, "ye", inputs=", int64[n] ids", initializers={"shape": shape}, w=vocabulary_size)


@pytest.mark.parametrize("kind", ["float", "4-bit"])
def test_a_tied_weight_is_resident_only_in_its_packed_form(kind, monkeypatch):
    source = build_tied_model(kind, 1003)
    feeds = RUNS[0] | {"ids": np.array([0, 77, -1, 999])}
    assert_matches_reference(source, [feeds])
    originals = []
    pack = PanelLayout.pack

    def pack_and_track(layout, array):
        originals.append(weakref.ref(array))
        return pack(layout, array)

    monkeypatch.setattr(PanelLayout, "pack", pack_and_track)
    session = create_compiled_session(source)
    session.run(None, feeds)
    gc.collect()
    assert originals
    assert all(original() is None for original in originals)


def build_experts_model(level):
    attributes = f'k=2, block_size=32, activation_type="swiglu", swiglu_fusion=1, accuracy_level={level}'
    node = f'y = com.microsoft.QMoE <{attributes}> (x, router, w, w_scales, "", v, v_scales)'
    text = f"(float[tokens,{K}] x, float[tokens,5] router) => (float[] y) {{ {node} }}"
    return build_model(text, **generate_weights("w", 5, 192, K), **generate_weights("v", 5, K, 96))


@pytest.mark.parametrize(
    ("level", "max_error", "disables_prepacking"),
    [(4, 0.02, "0"), *(pytest.param(0, 1e-5, setting, marks=pytest.mark.full) for setting in "01")],
)
def test_experts_are_multiplied_where_they_are_packed(level, max_error, disables_prepacking):
    source = build_experts_model(level)
    options = build_options({"session.disable_prepacking": disables_prepacking})
    session = tenonrt.InferenceSession(source, options, ["CPUExecutionProvider"])
    oracle = tenonrt.InferenceSession(source, providers=[REFERENCE])
    for token_count in (1, 3, 40):
        feeds = {"x": generate_floats(token_count, K), "router": generate_floats(token_count, 5)}
        (result,) = session.run(None, feeds)
        (expected,) = oracle.run(None, feeds)
        assert np.linalg.norm(result - expected) < max_error * np.linalg.norm(expected)
    assert sum(name.startswith("BlockQuantized") for name in list_schedule_names(source, feeds)) == 4


class RowCountingGemm(block_quantized.BlockQuantizedInt8Gemm):
    """Each result is the count of rows in its work item, which share one pass over a panel of weights."""

    def _emit_products(self, scope, panels, first_a_row, row_count):
        builder = scope.builder
        counts = builder.allocate_scratch(self.tile.dtype, self.tile.nr)
        counts.store(row_count.to(self.tile.dtype).splat(self.tile.nr))
        with builder.loop(0, row_count) as row:
            yield ResultRows(row, builder.constant(1), counts, product_stride=0)


@pytest.mark.parametrize("unit", ["avx2", "avx512"])
def test_a_batch_of_up_to_16_reads_each_panel_of_weights_once(unit, monkeypatch):
    monkeypatch.setattr(block_quantized, "BlockQuantizedInt8Gemm", RowCountingGemm)
    session = create_compiled_session(build_gemm_model("y = MUL_w(x)", "y", k=5632, w=576), unit, threads=2)
    for batch_size in range(2, 17):
        (row_counts,) = session.run(None, {"x": generate_floats(batch_size, 1, 5632)})
        assert (row_counts == batch_size).all()
