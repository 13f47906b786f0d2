"""A weight is packed once, and is unpacked when another plan needs the original."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tenonrt_cpu.kernels.gemm.int8_pmaddubsw import SegmentPacking
from tenonrt_cpu.kernels.packing import PanelLayout
from tests.support.compiler import (
    assert_matches_reference,
    build_model,
    create_compiled_session,
    generate_floats,
    list_scheduled_kernels,
)


@pytest.mark.parametrize(
    "packing",
    [
        PanelLayout(0, (7, 30), (30, 1), 0, 16),
        PanelLayout(0, (30, 7), (7, 1), 0, 4, k_group=2),
        PanelLayout(0, (30, 7), (7, 1), 0, 4, k_group=4, k_multiple=16),
        PanelLayout(0, (2, 3, 5, 7), (105, 1, 3, 15), 1, 4),
        PanelLayout(209, (30, 7), (-1, -30), 0, 8),
    ],
)
def test_unpacking_restores_the_weight_and_bfloat16_storage_matches_a_cast(packing):
    weight = generate_floats(210)
    assert packing.keeps_all(210)
    np.testing.assert_array_equal(packing.unpack(packing.pack(weight), 210), weight)

    rounded = weight.astype(ml_dtypes.bfloat16)
    expected_bytes = packing.pack(rounded).tobytes()
    narrow_packing = replace(packing, storage_dtype=rounded.dtype)
    assert narrow_packing.pack(rounded.astype(np.float32)).tobytes() == expected_bytes
    assert replace(narrow_packing, is_lossless=False).pack(weight).tobytes() == expected_bytes


@pytest.mark.parametrize("limit", [20, 128])
def test_unpacking_merges_split_segments(limit):
    weight = np.random.default_rng(0).integers(-limit, limit, 3700, np.int8)
    packing = SegmentPacking(PanelLayout(0, (100, 37), (37, 1), 0, 16, k_group=4, k_multiple=16))
    packed = packing.pack(weight)
    assert (packed[packing.segment_count] > packing.segment_count) == (limit == 128)
    np.testing.assert_array_equal(packing.unpack(packed, weight.size), weight)


@pytest.mark.parametrize(
    ("dtype", "last_weight", "generator"),
    [
        (np.float16, 0.5, "Float16WeightGemm"),
        (ml_dtypes.bfloat16, 2.0**100, "Float16WeightGemm"),
        (np.float16, 2.0**100, "TiledGemm"),
        (ml_dtypes.bfloat16, 0.1, "TiledGemm"),
    ],
)
def test_weights_are_stored_in_16_bits_only_if_that_is_lossless(dtype, last_weight, generator):
    w = generate_floats(300, 200).astype(dtype).astype(np.float32)
    w[-1, -1] = last_weight
    source = build_model("(float[n,300] x) => (float[] y) { y = MatMul(x, w) }", w=w)
    feeds = {"x": np.eye(300, dtype=np.float32)}
    assert list_scheduled_kernels(source, feeds) == [(generator, {"MatMul"})]
    np.testing.assert_array_equal(create_compiled_session(source).run(None, feeds)[0], w)


@pytest.mark.parametrize("packing", [PanelLayout(0, (7, 15), (30, 1), 0, 16), PanelLayout(0, (7, 30), (0, 1), 0, 16)])
def test_a_partial_packing_cannot_replace_the_weight(packing):
    assert not packing.keeps_all(210)


def test_operations_on_weights_are_constant_folded():
    text = "(float[n,40] x) => (float[] y) <float s = {0.5}> { w = DequantizeLinear(q, s) y = MatMul(x, w) }"
    source = build_model(text, q=(generate_floats(40, 50) * 127).astype(np.int8))
    feeds = {"x": generate_floats(3, 40)}
    assert list_scheduled_kernels(source, feeds) == [("TiledGemm", {"MatMul"})]
    assert_matches_reference(source, [feeds])


def test_plans_share_one_packing_and_can_read_the_original(monkeypatch):
    packed = []
    pack = PanelLayout.pack
    monkeypatch.setattr(PanelLayout, "pack", lambda self, array: packed.append(self) or pack(self, array))
    w = generate_floats(40, 50)
    x = generate_floats(3, 40)
    text = "(float[n,40] x, float[a,b] z) => (float[] y, float[] s) { y = MatMul(x, w) s = Add(z, w) }"
    session = create_compiled_session(build_model(text, w=w))
    np.testing.assert_allclose(session.run(["y"], {"x": x, "z": w})[0], x @ w, atol=1e-5)
    np.testing.assert_array_equal(session.run(None, {"x": x, "z": w[:1]})[1], w + w[:1])
    assert len(packed) == 1
