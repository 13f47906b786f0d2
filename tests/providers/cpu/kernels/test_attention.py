"""Fused attention on NaN softmax rows, on padding masks, and on operands that are reshaped along the head size."""

from unittest import mock

import numpy as np
import pytest

from tenonrt_cpu.kernels.attention import prefill, scheduler
from tenonrt_cpu.kernels.attention.generator import Attention
from tests.support.compiler import (
    assert_matches_reference,
    build_model,
    create_compiled_session,
    generate_floats,
    list_scheduled_kernels,
)

LOWEST = np.finfo(np.float32).min
NAN_GUARDED_ATTENTION = build_model(
    """(float[2,n,12] q, float[2,12,m] k, float[2,m,10] v, float[n,m] mask) => (float[] y) {
        s = MatMul(q, k) b = Add(s, mask) p = Softmax(b) i = IsNaN(p) w = Where(i, zero, p) y = MatMul(w, v) }""",
    zero=np.array(0, np.float32),
)


def create_feeds(query_count, key_count):
    return {
        "q": generate_floats(2, query_count, 12),
        "k": generate_floats(2, 12, key_count),
        "v": generate_floats(2, key_count, 10),
        "mask": generate_floats(query_count, key_count),
    }


@pytest.mark.parametrize("query_count", [1, 37])
def test_a_guarded_row_has_weights_of_zero_that_still_multiply_the_values(query_count, unit, guard_pages):
    runs = []
    for first_score, other_scores in [(-np.inf, -np.inf), (np.nan, 0), (np.inf, 0), (0, 0)]:
        for value in (1, np.nan, np.inf):
            feeds = create_feeds(query_count, 300)
            feeds["mask"][-1] = other_scores
            feeds["mask"][-1, 0] = first_score
            feeds["v"][1, 290, 9] = value
            runs.append(feeds)
    assert_matches_reference(NAN_GUARDED_ATTENTION, runs, unit, guard_pages)


def test_guarded_attention_is_fused():
    assert [generator for generator, _ in list_scheduled_kernels(NAN_GUARDED_ATTENTION, create_feeds(9, 9))] == [
        "Attention",
        "MergeKeySegments",
    ]


@pytest.mark.parametrize("operands", ["r, x", "x, r", "r, r"])
def test_heads_that_are_merged_into_the_head_size_stay_fused(operands, unit, guard_pages):
    queries, keys = operands.split(", ")
    text = f"""(float[b,4,n,4] h, float[b,n,16] x) => (float[] y) {{
        t = Transpose<perm=[0,2,1,3]>(h) r = Reshape(t, shape) k = Transpose<perm=[0,2,1]>({keys})
        s = MatMul({queries}, k) p = Softmax(s) y = MatMul(p, x) }}"""
    source = build_model(text, shape=np.array([0, 0, 16]))
    runs = [{"h": generate_floats(2, 4, length, 4), "x": generate_floats(2, length, 16)} for length in (9, 1, 40)]
    assert_matches_reference(source, runs, unit, guard_pages)
    assert ("Attention", {"MatMul", "Softmax"}) in [
        (generator, nodes & {"MatMul", "Softmax"}) for generator, nodes in list_scheduled_kernels(source, runs[0])
    ]


def build_masked_attention(mask_type, apply_mask):
    text = f"""(float[2,n,32] q, float[2,m,32] k, float[2,m,20] v, {mask_type} mask) => (float[] y) {{
        t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) scaled = Mul(s, scale) masked = {apply_mask}
        p = Softmax(masked) y = MatMul(p, v) }}"""
    return build_model(text, scale=np.array(-0.25, np.float32), lowest=np.array(LOWEST))


def create_padded_feeds(mask_type, start, stop, masked_score=LOWEST):
    """The second sequence is padded before the key `start` and from the key `stop` on. The scores are exact."""
    is_visible = np.ones((2, 37 if ",n," in mask_type else 1, 300), bool)
    is_visible[1, :, :start] = False
    is_visible[1, :, stop:] = False
    mask = is_visible if mask_type.startswith("bool") else np.where(is_visible, np.float32(0), np.float32(masked_score))
    shapes = {"q": (2, 37, 32), "k": (2, 300, 32), "v": (2, 300, 20)}
    return {name: np.round(generate_floats(*shape) * 4) / 4 for name, shape in shapes.items()} | {"mask": mask}


MASK_FORMS = [
    pytest.param("float[2,1,m]", "Add(scaled, mask)", marks=pytest.mark.full),
    ("float[2,n,m]", "Add(mask, scaled)"),
    pytest.param("bool[2,n,m]", "Where(mask, scaled, lowest)", marks=pytest.mark.full),
]


@pytest.mark.parametrize(("mask_type", "apply_mask"), MASK_FORMS)
@pytest.mark.parametrize("unit", [None, pytest.param("avx2", marks=pytest.mark.full)])
def test_padding_is_skipped_only_where_it_cannot_reach_the_result(mask_type, apply_mask, unit, guard_pages):
    runs = [create_padded_feeds(mask_type, *bounds) for bounds in [(0, 41), (150, 300), (9, 10), (0, 0)]]
    for name, index, value in [
        ("v", np.s_[1, 299, 19], np.inf),
        ("v", np.s_[1, 0, 0], np.nan),
        ("k", np.s_[1, 200, 31], np.nan),
        ("k", np.s_[1, 200, 31], 2**18),  # Its score outweighs the mask.
        ("k", np.s_[1, 20:140, 0], 2**18),  # So does the decrease of the unmasked scores.
        ("mask", np.s_[1, :1, 290], mask_type.startswith("bool")),  # The first query attends to this key.
        ("mask", np.s_[1, 5:6], -1e4 if mask_type.startswith("float") else False),  # This query attends to none.
    ]:
        feeds = create_padded_feeds(mask_type, 20, 140, -1e4)
        feeds[name][index] = value
        runs.append(feeds)
    assert_matches_reference(build_masked_attention(mask_type, apply_mask), runs, unit, guard_pages)


class UniformAttention(Attention):
    """Gives a weight of 1 to each key that prefill does not skip. Its name gives it its own code cache key."""

    def emit(self, builder):
        with mock.patch.object(prefill, "emit_softmax_exp", lambda x: x.coerce(1.0)):
            super().emit(builder)


@pytest.mark.parametrize(("mask_type", "apply_mask"), MASK_FORMS)
def test_prefill_computes_no_padded_key(mask_type, apply_mask, monkeypatch):
    monkeypatch.setattr(scheduler, "Attention", UniformAttention)
    session = create_compiled_session(build_masked_attention(mask_type, apply_mask), optimize=False)
    for start, stop, masked_score in [(0, 42, LOWEST), (150, 300, -np.inf), (20, 140, -1e4)]:
        feeds = create_padded_feeds(mask_type, start, stop, masked_score)
        (y,) = session.run(None, feeds)
        np.testing.assert_allclose(y[0], np.tile(feeds["v"][0].mean(0), (37, 1)), 0, 1e-6)
        np.testing.assert_allclose(y[1], np.tile(feeds["v"][1, start:stop].mean(0), (37, 1)), 0, 1e-6)


@pytest.mark.parametrize(("query_count", "key_count"), [(64, 3), (190, 270)])
def test_a_static_query_count_takes_wide_panels(query_count, key_count, guard_pages, monkeypatch):
    inputs = f"float[b,{query_count},3,20] q, float[b,m,3,20] k, float[b,m,3,20] v, float[b,1,1,m] mask"
    text = f"""({inputs}) => (float[] y) {{
        a = Transpose<perm=[0,2,1,3]>(q) c = Transpose<perm=[0,2,3,1]>(k) d = Transpose<perm=[0,2,1,3]>(v)
        s = MatMul(a, c) t = Add(s, mask) p = Softmax(t) y = MatMul(p, d) }}"""
    mask = np.zeros((2, 1, 1, key_count), np.float32)
    mask[1, ..., key_count // 2 :] = LOWEST
    feeds = {
        "q": generate_floats(2, query_count, 3, 20),
        "k": generate_floats(2, key_count, 3, 20),
        "v": generate_floats(2, key_count, 3, 20)[::-1].copy(),
        "mask": mask,
    }
    monkeypatch.setattr(scheduler, "Attention", mock.Mock(wraps=Attention))
    assert_matches_reference(build_model(text), [feeds], "avx512", guard_pages)
    assert scheduler.Attention.call_args.args[1].nr == 64
