"""Rows that reach no output are skipped, and every result equals that of the full computation."""

from unittest import mock

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt_cpu.kernels.fusion.sibling_gemms import SiblingGemms
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.target import VECTOR_UNITS
from tenonrt_loops import PassInstrumentation
from tenonrt_loops.analysis.intervals import IntervalAnalysis
from tenonrt_loops.analysis.predication import match_row_predicate
from tests.support.compiler import assert_matches_reference, build_model, create_compiled_session, generate_floats
from tests.support.guard_pages import install_guard_pages
from tests.support.models import create_onnxruntime_session

WIDTH = 24
VOCABULARY_SIZE = 50
LOWEST = np.finfo(np.float32).min
TOKEN_INPUTS = "int64[b,s] ids, int64[b,s] mask"
EMBEDDING = "e = Gather(table, ids) h0 = LayerNormalization(e, gain)"
BIAS = "m = Cast<to=1>(mask) m4 = Unsqueeze(m, middle_axes) is_padding = Equal(m4, zero)"
ADDITIVE_MASK = "bias = Where(is_padding, masked_bias, zero)"
PROJECTION = "{0}# = MatMul(h@, w{0}) {0}4# = Reshape({0}#, heads) {0}t# = Transpose<perm={1}>({0}4#)"
LAYER = f"""
    {PROJECTION.format("q", [0, 2, 1, 3])} {PROJECTION.format("k", [0, 2, 3, 1])} {PROJECTION.format("v", [0, 2, 1, 3])}
    dots# = MatMul(qt#, kt#) scores# = Div(dots#, scale) masked# = APPLY_MASK p# = Softmax(masked#)
    c# = MatMul(p#, vt#) ct# = Transpose<perm=[0,2,1,3]>(c#) context# = Reshape(ct#, merged)
    flat# = Reshape(context#, rows) projected# = Gemm(flat#, wo, gain) shape# = Shape(h@)
    o# = Reshape(projected#, shape#) r# = Add(o#, h@) n# = LayerNormalization(r#, gain)
    up# = MatMul(n#, w_up) gelu# = Gelu(up#) down# = MatMul(gelu#, w_down) sum# = Add(down#, n#)
    h# = LayerNormalization(sum#, gain)"""
GEMMS_PER_LAYER = 6
POOLINGS = {
    "first": "y = Gather<axis=1>(h2, first)",
    "last": "y = Gather<axis=1>(h2, last)",
    "mean": "w = Unsqueeze(m, last_axis) weighted = Mul(h2, w) y = ReduceSum(weighted, position_axis)",
    "max": """w = Unsqueeze(m, last_axis) is_zero = Equal(w, zero) kept = Where(is_zero, scale, h2)
        y = ReduceMax(kept, position_axis)""",
    "counted": """length = ReduceSum(mask, position_axis) end = Add(length, last) end3 = Unsqueeze(end, last_axis)
        ends = Expand(end3, one_row) y = GatherElements<axis=1>(h2, ends)""",
    "end_token": """end = ArgMax<axis=1>(ids) gathered = GatherND<batch_dims=1>(h2, end) y = MatMul(gathered, wq)""",
}


def build_encoder(
    pooling="first",
    inputs=TOKEN_INPUTS,
    embedding=EMBEDDING,
    mask=f"{BIAS} {ADDITIVE_MASK}",
    apply_mask="Add(scores#, bias)",
    layer=LAYER,
    **overrides,
):
    layers = [
        layer.replace("APPLY_MASK", apply_mask).replace("#", str(index + 1)).replace("@", str(index))
        for index in range(2)
    ]
    text = f"({inputs}) => (float[] y) {{ {embedding} {mask} {' '.join(layers)} {POOLINGS.get(pooling, pooling)} }}"
    initializers = {
        **{name: generate_floats(WIDTH, WIDTH, seed=seed) / 3 for seed, name in enumerate(["wq", "wk", "wv", "wo"])},
        "table": generate_floats(VOCABULARY_SIZE, WIDTH),
        "gain": (WIDTH,),
        "w_up": (WIDTH, 40),
        "w_down": (40, WIDTH),
        "heads": np.array([0, 0, 2, WIDTH // 2]),
        "merged": np.array([0, 0, WIDTH]),
        "rows": np.array([-1, WIDTH]),
        "middle_axes": np.array([1, 2]),
        "last_axis": np.array([2]),
        "position_axis": np.array([1]),
        "one_row": np.array([1, 1, WIDTH]),
        "first": np.array(0),
        "last": np.array(-1),
        "zero": np.array(0, np.float32),
        "scale": np.array(3, np.float32),
        "masked_bias": np.array(LOWEST),
    }
    return build_model(text, **initializers | overrides)


def generate_masks(length):
    """Right and left padding, holes, one key, and no padding."""
    positions = np.arange(length)
    masks = [positions < length // 4, positions >= length - 5, (positions // 15) % 2 == 1, positions % 3 == 1]
    return np.array([*masks, positions == length // 2, positions >= 0], np.int64)


def generate_feeds(mask):
    return {"ids": np.random.default_rng(0).integers(1, VOCABULARY_SIZE, mask.shape), "mask": mask}


def generate_runs():
    with_empty_sequence = generate_masks(20)
    with_empty_sequence[2] = 0
    masks = [generate_masks(47), with_empty_sequence, generate_masks(150)[:3], np.ones((2, 9), np.int64)]
    return [*map(generate_feeds, masks), generate_feeds(np.ones((1, 1), np.int64))]


def count_predicated_gemms(source):
    with mock.patch.object(PassInstrumentation, "record_schedules") as record_schedules:
        create_compiled_session(source)
    schedules = [schedule for call in record_schedules.call_args_list for _, schedule in call.args[1]]
    gemms = [schedule for schedule in schedules if isinstance(schedule, TiledGemm)]
    gemms += [gemm for schedule in schedules if isinstance(schedule, SiblingGemms) for gemm in schedule.gemms]
    return sum(match_row_predicate(gemm.kernel, [gemm.batch, gemm.row]) is not None for gemm in gemms)


@pytest.mark.parametrize(
    ("pooling", "predicated_gemm_count"),
    [
        ("first", GEMMS_PER_LAYER + 2),
        ("mean", 2 * GEMMS_PER_LAYER),
        ("end_token", 2 * GEMMS_PER_LAYER),
        pytest.param("counted", 2 * GEMMS_PER_LAYER, marks=pytest.mark.full),
        pytest.param("last", GEMMS_PER_LAYER + 2, marks=pytest.mark.full),
        pytest.param("max", 2 * GEMMS_PER_LAYER, marks=pytest.mark.full),
    ],
)
def test_padded_rows_are_skipped_for_any_mask(pooling, predicated_gemm_count):
    source = build_encoder(pooling)
    assert count_predicated_gemms(source) == predicated_gemm_count
    assert_matches_reference(source, generate_runs())


@pytest.mark.full
@pytest.mark.parametrize("unit", VECTOR_UNITS)
def test_every_vector_unit_skips_rows(unit):
    assert_matches_reference(build_encoder("mean"), generate_runs(), unit)


@pytest.mark.parametrize("pooling", ["first", pytest.param("counted", marks=pytest.mark.full)])
def test_the_unwritten_memory_of_dead_rows_reaches_no_output(pooling, monkeypatch):
    relocate = install_guard_pages(monkeypatch, at_end=True)  # It fills the workspace with NaNs.
    assert_matches_reference(build_encoder(pooling), generate_runs(), relocate=relocate)


def test_results_match_onnxruntime():
    source = build_encoder()
    feeds = generate_feeds(generate_masks(47))
    (expected,) = create_onnxruntime_session(onnx.load_from_string(source)).run(None, feeds)
    np.testing.assert_allclose(create_compiled_session(source).run(None, feeds)[0], expected, atol=1e-5)


@pytest.mark.parametrize("masked_bias", [-np.inf, -1e9, -1e4, -5.0])
def test_a_key_is_skipped_only_if_its_weight_is_zero(masked_bias):
    """Large projections make some scores differ by more than 10,000, so that such a bias masks nothing."""
    weights = {"wq": generate_floats(WIDTH, WIDTH) * 100, "wk": generate_floats(WIDTH, WIDTH, seed=1) * 100}
    source = build_encoder(masked_bias=np.array(masked_bias, np.float32), **weights)
    assert_matches_reference(source, generate_runs())


@pytest.mark.full
def test_a_mask_that_selects_scores_is_recognized():
    source = build_encoder(mask=BIAS, apply_mask="Where(is_padding, masked_bias, scores#)")
    assert count_predicated_gemms(source) == GEMMS_PER_LAYER + 2
    assert_matches_reference(source, generate_runs())


@pytest.mark.full
def test_static_shapes_skip_rows():
    for batch_size, length in [(1, 47), (6, WIDTH), (2, 2)]:
        source = build_encoder("mean", f"int64[{batch_size},{length}] ids, int64[{batch_size},{length}] mask")
        assert count_predicated_gemms(source) == 2 * GEMMS_PER_LAYER
        assert_matches_reference(source, [generate_feeds(generate_masks(length)[:batch_size])])


def test_a_fed_bias_may_vary_by_query_and_be_non_finite():
    source = build_encoder(inputs="int64[b,s] ids, float[b,1,s,s] bias", mask="")
    assert count_predicated_gemms(source) == GEMMS_PER_LAYER + 2
    mask = generate_masks(40)
    runs = []
    for index, value in [((0, 0, 3, 30), 0), ((0, 0, 35, 2), np.nan), ((0, 0, 35, 2), np.inf), ((0, 0, 35), -np.inf)]:
        bias = np.where(mask[:, None, None], np.zeros((40, 1), np.float32), -np.inf)
        bias[index] = value
        runs.append({"ids": generate_feeds(mask)["ids"], "bias": bias})
    assert_matches_reference(source, runs)


def test_a_non_finite_feed_in_a_padded_row_reaches_the_output():
    source = build_encoder(inputs=f"float[b,s,{WIDTH}] h0, int64[b,s] mask", embedding="")
    assert count_predicated_gemms(source) == GEMMS_PER_LAYER + 2
    runs = []
    for value in (1, np.nan, np.inf):
        embeddings = generate_floats(6, 40, WIDTH)
        embeddings[0, 30, 5] = value
        runs.append({"h0": embeddings, "mask": generate_masks(40)})
    assert_matches_reference(source, runs)


@pytest.mark.parametrize("value", [np.nan, pytest.param(3e38, marks=pytest.mark.full)])
def test_a_padding_token_with_a_non_finite_embedding_is_not_skipped(value):
    table = generate_floats(VOCABULARY_SIZE, WIDTH)
    table[0] = value
    source = build_encoder(table=table)
    assert count_predicated_gemms(source) == 0
    feeds = generate_feeds(generate_masks(40))
    feeds["ids"] *= feeds["mask"]
    (actual,) = create_compiled_session(source).run(None, feeds)
    np.testing.assert_array_equal(np.isnan(actual).all(axis=1), ~feeds["mask"].all(axis=1))


def create_session_with_nan_padding(*arguments, **keywords):
    """With a false proof of finiteness, the NaN embedding of token 0 disappears exactly if its row is dead."""
    table = generate_floats(VOCABULARY_SIZE, WIDTH)
    table[0] = np.nan
    with mock.patch.object(IntervalAnalysis, "get_magnitude", return_value=1e6):
        return create_compiled_session(build_encoder(*arguments, **keywords, table=table))


def test_padded_rows_are_dead_at_run_time():
    feeds = generate_feeds(generate_masks(40))
    feeds["ids"] *= feeds["mask"]
    (expected,) = create_compiled_session(build_encoder("mean")).run(None, feeds)
    (actual,) = create_session_with_nan_padding("mean").run(None, feeds)
    np.testing.assert_allclose(actual, expected, atol=1e-5, equal_nan=False)


@pytest.mark.full
def test_a_fully_masked_query_keeps_keys_live_only_if_it_is_live():
    inputs = "int64[b,s] ids, float[b,1,s,s] bias"
    mask = generate_masks(40)
    is_visible = np.tri(40, dtype=bool) & (mask[:, None, None] == 1)
    feeds = {"ids": generate_feeds(mask)["ids"] * mask, "bias": np.where(is_visible, 0, LOWEST)}
    for pooling in ("first", "last"):
        assert_matches_reference(build_encoder(pooling, inputs, mask=""), [feeds])
    (expected,) = create_compiled_session(build_encoder("last", inputs, mask="")).run(None, feeds)
    (actual,) = create_session_with_nan_padding("last", inputs, mask="").run(None, feeds)
    left_padded = 1
    np.testing.assert_allclose(actual[left_padded], expected[left_padded], atol=1e-5, equal_nan=False)


def test_an_index_in_a_padded_row_is_still_checked():
    feeds = generate_feeds(generate_masks(40))
    feeds["ids"][0, 30] = VOCABULARY_SIZE
    with pytest.raises(tenonrt.errors.InvalidArgument, match="index 50 is outside axis 0"):
        create_compiled_session(build_encoder()).run(None, feeds)


@pytest.mark.parametrize(
    "pooling",
    [
        "y = Identity(h2)",
        pytest.param("y = ReduceMean(h2, position_axis)", marks=pytest.mark.full),
        pytest.param("y = Identity(p2)", marks=pytest.mark.full),
    ],
)
def test_rows_that_reach_an_output_are_not_skipped(pooling):
    source = build_encoder(pooling)
    assert count_predicated_gemms(source) == 0
    assert_matches_reference(source, generate_runs()[:1])


@pytest.mark.full
def test_dynamic_quantization_reads_padded_rows():
    quantized_attention = """exact# = MatMul(p#, vt#) bytes#, step#, offset# = DynamicQuantizeLinear(exact#)
        c# = DequantizeLinear(bytes#, step#, offset#)"""
    source = build_encoder("mean", layer=LAYER.replace("c# = MatMul(p#, vt#)", quantized_attention))
    assert count_predicated_gemms(source) == 0


@pytest.mark.parametrize("index_shape", ["", pytest.param("[3]", marks=pytest.mark.full)])
def test_a_fed_index_spares_the_other_rows_of_the_last_layer(index_shape):
    inputs = f"float[b,s,{WIDTH}] h0, int64{index_shape} position"
    source = build_encoder("y = Gather<axis=1>(h2, position)", inputs, "", "", "Identity(scores#)")
    assert count_predicated_gemms(source) == GEMMS_PER_LAYER - 2
    positions = [[0, 39, 17], [-1, -40, -1]] if index_shape else [0, 17, -1, -40]
    embeddings = generate_floats(3, 40, WIDTH)
    assert_matches_reference(source, [{"h0": embeddings, "position": np.array(position)} for position in positions])
    with pytest.raises(tenonrt.errors.InvalidArgument, match="index 40 is outside axis 1 of size 40"):
        create_compiled_session(source).run(None, {"h0": embeddings, "position": np.full_like(positions[0], 40)})
