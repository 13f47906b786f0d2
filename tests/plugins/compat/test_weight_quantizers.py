"""The NumPy quantizers write the same codes and scales as those of onnxruntime's extension module."""

import numpy as np
import pytest
from onnxruntime.capi import _pybind_state as oracle

from tenonrt_compat import weight_quantizers

BLOCK_SIZE = 16
pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float16])
SHAPES = pytest.mark.parametrize("shape", [(64, 8), (48, 5), (37, 6), (21, 3)])


def generate_weights(shape, dtype):
    weights = np.random.default_rng(0).normal(size=shape)
    weights[:BLOCK_SIZE, 0] = 0
    weights[:, 1] = np.abs(weights[:, 1])
    weights[:BLOCK_SIZE, 2] = np.arange(-8, 8) + 0.5
    return weights.astype(dtype)


def run_quantizer(module, name, weights, buffers, *parameters):
    packed, *others = [buffer.copy() for buffer in buffers]
    result = getattr(module, name)(packed, weights, *others, *parameters)
    return [result, packed, *others]


def clear_padding(rows, used_bit_count):
    """onnxruntime leaves arbitrary bits after the last code of each row."""
    rows &= np.packbits(np.arange(8 * rows.shape[1]) < used_bit_count, bitorder="little")


@SHAPES
@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("bit_count", [2, 4, 8])
def test_matmul_nbits_layout(bit_count, is_symmetric, shape, dtype):
    row_count, column_count = shape
    block_count = -(-row_count // BLOCK_SIZE)
    buffers = [
        np.zeros((column_count, block_count, BLOCK_SIZE * bit_count // 8), np.uint8),
        np.zeros((column_count, block_count), dtype),
        np.zeros((column_count, -(-block_count * bit_count // 8)), np.uint8),
    ]
    arguments = generate_weights(shape, dtype), buffers, BLOCK_SIZE, column_count, row_count, is_symmetric
    actual, expected = (
        run_quantizer(module, f"quantize_matmul_{bit_count}bits", *arguments) for module in (weight_quantizers, oracle)
    )
    for _, packed, _, zero_points in (actual, expected):
        clear_padding(packed.reshape(column_count, -1), row_count * bit_count)
        clear_padding(zero_points, block_count * bit_count)
    np.testing.assert_equal(actual, expected)


@SHAPES
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_dequantize_linear_layout(is_symmetric, shape, dtype):
    row_count, column_count = shape
    block_count = -(-row_count // BLOCK_SIZE)
    buffers = [
        np.zeros((row_count * column_count + 1) // 2, np.uint8),
        np.zeros((block_count, column_count), dtype),
        np.zeros((block_count * column_count + 1) // 2, np.uint8),
    ]
    arguments = generate_weights(shape, dtype), buffers, BLOCK_SIZE, column_count, row_count, is_symmetric
    name = "quantize_qdq_matmul_4bits"
    np.testing.assert_equal(run_quantizer(weight_quantizers, name, *arguments), run_quantizer(oracle, name, *arguments))


@SHAPES
@pytest.mark.parametrize("quant_type", [0, 1])
def test_bitsandbytes_layout(quant_type, shape, dtype):
    weights = generate_weights(shape, dtype)
    buffers = [np.zeros((weights.size + 1) // 2, np.uint8), np.zeros(-(-weights.size // BLOCK_SIZE), dtype)]
    arguments = "quantize_matmul_bnb4", weights, buffers, BLOCK_SIZE, quant_type, *shape
    np.testing.assert_equal(run_quantizer(weight_quantizers, *arguments), run_quantizer(oracle, *arguments))


def test_a_buffer_of_the_wrong_size_is_rejected(dtype):
    buffers = [np.zeros(3, np.uint8), np.zeros(4, dtype), np.zeros(4, np.uint8)]
    with pytest.raises(RuntimeError, match="packed must have 32 elements, but has 3"):
        run_quantizer(weight_quantizers, "quantize_matmul_4bits", np.ones((16, 4), dtype), buffers, 16, 4, 16, True)
