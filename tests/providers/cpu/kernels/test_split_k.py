"""A narrow GEMM that divides its k blocks among threads gives the same bits as on one thread."""

import numpy as np
import pytest

from tenonrt.plugin import InvalidArgument
from tenonrt_cpu.kernels.gemm import tiled
from tests.support.compiler import build_model, create_compiled_session, generate_floats

K = 20_001


@pytest.fixture
def require_split_k(monkeypatch):
    tiles = []
    create_split_k = tiled.create_split_k

    def record_tile(tile, *arguments):
        tiles.append(tile)
        return create_split_k(tile, *arguments)

    monkeypatch.setattr(tiled, "create_split_k", record_tile)
    yield
    assert tiles


def test_float_results_do_not_depend_on_the_thread_count(guard_pages, require_split_k):
    weights = generate_floats(K, 21)
    source = build_model(f"(float[m,{K}] x) => (float[m,21] y) {{ p = MatMul(x, w) y = Relu(p) }}", w=weights)
    serial, parallel = (create_compiled_session(source, "avx2", threads) for threads in (1, 7))
    for row_count in (1, 5, 13, 0, 90, 5):
        x = generate_floats(row_count, K)
        (expected,) = serial.run(None, {"x": x})
        np.testing.assert_allclose(expected, np.maximum(np.float64(x) @ weights, 0), atol=2e-4)
        np.testing.assert_array_equal(parallel.run(None, {"x": guard_pages(x)})[0], expected)


@pytest.mark.parametrize("limit", [20, 127], ids=["int16-sums", "full-range"])
def test_integer_sums_are_exact(limit, require_split_k):
    rng = np.random.default_rng(0)
    weights = rng.integers(-limit, limit, (K, 16), np.int8)
    source = build_model(f"(uint8[m,{K}] x) => (int32[m,16] y) {{ y = MatMulInteger(x, w) }}", w=weights)
    session = create_compiled_session(source, "avx2", threads=4)
    for row_count in (3, 11, 50):
        x = rng.integers(0, 256, (row_count, K), np.uint8)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.int32(x) @ np.int32(weights))


def test_a_failed_check_in_the_epilogue_is_reported():
    text = f"(uint8[m,{K}] x, int32[m,16] d) => (int32[m,16] y) {{ p = MatMulInteger(x, w) y = Div(p, d) }}"
    session = create_compiled_session(build_model(text, w=np.ones((K, 16), np.int8)), "avx2", threads=4)
    with pytest.raises(InvalidArgument, match="Div"):
        session.run(None, {"x": np.ones((8, K), np.uint8), "d": np.zeros((8, 16), np.int32)})
