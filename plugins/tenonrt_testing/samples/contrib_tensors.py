"""The general-purpose operators of com.microsoft, and onnxruntime's transfer nodes."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, extremes, tensor
from tenonrt_testing.oracles import run_onnxruntime
from tenonrt_testing.samples.contrib_attention import make_unit_tensor, to_int32
from tenonrt_testing.samples.contrib_fused import make_contrib_sample
from tenonrt_testing.samples.contrib_quantized import draw_array
from tenonrt_testing.variants import Variant

BOXES = [[0, 0, 1, 1], [0.1, 0.3, 0.8, 0.6], [0.9, 1.2, -0.2, 0.4]]
WORDS = to_int32([[1, 2, 3, 4, 5], [3, 0, 0, 0, 0], [0, 0, 0, 0, 0], [5, 4, 1, 0, 0]])
# Each of ggml's type numbers, with the element and byte counts of its block.
PACKED_BLOCKS = {
    2: (32, 18),
    6: (32, 22),
    8: (32, 34),
    13: (256, 176),
    14: (256, 210),
    16: (256, 66),
    17: (256, 74),
    18: (256, 98),
    20: (32, 18),
    22: (256, 82),
    23: (256, 136),
    42: (64, 18),
    0: (1, 4),
    1: (1, 2),
    30: (1, 2),
}


def make_crop_sample(crop_size: list[int], batch_indices: Any = (1, 0, 1), **attributes: Any) -> Sample:
    operands = [tensor(2, 3, 5, 6), BOXES, to_int32(batch_indices), to_int32(crop_size)]
    return make_contrib_sample("CropAndResize", *operands, **attributes)


def make_deconvolution_sample(pads: list[int], **attributes: Any) -> Sample:
    operands = [make_unit_tensor(1, 2, 4, 5), make_unit_tensor(2, 3, 3, 3), np.array(pads)]
    return make_contrib_sample("ConvTransposeWithDynamicPads", *operands, attributes.pop("bias", None), **attributes)


def make_word_sample(words: Any, **attributes: Any) -> Sample:
    operands = [words, make_unit_tensor(4, 1, 2, 3), make_unit_tensor(4), make_unit_tensor(6, 3)]
    return make_contrib_sample("WordConvEmbedding", *operands, **attributes)


def make_bnb4_sample(a: Any, **attributes: Any) -> Sample:
    operands = [a, draw_array(np.uint8, 0, 256, 53), tensor(7, low=0.1, high=1)]
    return make_contrib_sample(
        "MatMulBnb4", *operands, **{"K": 21, "N": 5, "block_size": 16, "quant_type": 1} | attributes
    )


def _multiply_untransposed(a: Any, b: Any, absmax: Any) -> Any:
    identity = np.eye(21, dtype=a.dtype)
    variant = Variant(make_bnb4_sample(identity), 1, [identity, b, absmax], [a.dtype, b.dtype, absmax.dtype])
    (transposed_weights,) = run_onnxruntime(variant.build_model(), variant.build_feeds())
    return a @ transposed_weights.T


def make_fpq4_sample(k: int, has_zero_points: int, **attributes: Any) -> Sample:
    """Packs random [5, 64] weights, of which the first `k` columns are used."""
    codes = draw_array(np.uint8, 0, 16, 5, 2, 32)
    scales = draw_array(np.float32, -0.1, 0.1, 5, 2, 1)
    zero_points = draw_array(np.uint8, 0, 16, 5, 2, 1) if has_zero_points else np.full((5, 2, 1), 8, np.uint8)
    fields = [scales.view(np.uint8), zero_points[..., :has_zero_points], codes[..., :16] | codes[..., 16:] << 4]
    weights = ((codes.astype(np.float32) - zero_points) * scales).reshape(5, 64)[:, :k]
    operands = [make_unit_tensor(2, 3, k), np.concatenate(fields, 2).ravel(), np.array([k, 5])]
    sample = make_contrib_sample("MatMulFpQ4", *operands, **{"blk_quant_type": has_zero_points} | attributes)
    return sample.gives(lambda a, *_: a @ weights.T, because="onnxruntime runs it only on processors with AVX-512")


def make_packed_sample(packed_type: int, **attributes: Any) -> Sample:
    element_count, byte_count = PACKED_BLOCKS.get(packed_type, (1, 1))
    # With bit 6 clear, every float in the table is finite.
    table = draw_array(np.uint8, 0, 256, 4, 2 * byte_count) & 0xBF
    attributes = {"packed_type": packed_type, "K": 2 * element_count, "output_dtype": 1} | attributes
    return make_contrib_sample("GatherPacked", table, np.array([[3, 1], [-1, 4]]), **attributes)


SAMPLES = [
    Sample("MemcpyFromHost", tensor(2, 3)).opsets(21).over(np.float32, np.int64),
    Sample("MemcpyToHost", tensor(2, 3)).opsets(21).over(np.float32, np.int64),
    make_contrib_sample("SampleOp", tensor(2, 3)),
    *(make_contrib_sample("ExpandDims", tensor(2, 3), np.int32(axis)).over(np.float32, object) for axis in (0, -1, 2)),
    make_contrib_sample("ExpandDims", tensor(2, 3), np.int32(3)).refused("axis 3 is outside"),
    make_contrib_sample("GatherND", tensor(2, 3, 4), to_int32([[1, 2], [0, -1]])).over(np.float32, np.int8),
    make_contrib_sample("GatherND", tensor(2, 3), np.array([[2]])).refused("index 2"),
    make_contrib_sample("Pad", tensor(2, 3), np.array([[1, 0, 2, -1]]), [1.5]),
    *(make_contrib_sample("Pad", tensor(3, 3), np.array([1, 2, 0, 1]), mode=mode) for mode in ("reflect", "edge")),
    make_contrib_sample("Pad", tensor(2, 3), np.array([1, 2])).refused("pads"),
    make_contrib_sample("Range", 2, [7]).over(np.float32, np.float64, np.int16, np.int32, np.int64),
    make_contrib_sample("Range", [7], -2, -3).over(np.float32, np.int64),
    make_contrib_sample("Range", 1, 5, 0).refused("delta"),
    make_contrib_sample("Trilu", tensor(2, 3, 4)).over(np.float32, np.int64),
    make_contrib_sample("Trilu", tensor(3, 4), np.array([-1]), upper=0),
    make_contrib_sample("Trilu", tensor(3)).refused("rank"),
    make_contrib_sample("Unique", [2, 1, 1, 3, 4, 3]).outputs(3),
    make_contrib_sample("Unique", tensor(2, 2)).outputs(3).refused("must have rank 1"),
    *(
        make_contrib_sample("GridSample", tensor(1, 2, 4, 5), tensor(1, 3, 2, 2, low=-1.2, high=1.2), **attributes)
        for attributes in ({}, {"mode": "nearest", "padding_mode": "border"}, {"mode": "bicubic", "align_corners": 1})
    ),
    make_contrib_sample("GridSample", tensor(1, 2, 4, 5), tensor(1, 3, 2, 2), mode="area").refused("'mode' is 'area'"),
    make_contrib_sample("MatMulInteger16", extremes(2, 3, 4), extremes(4, 5)).over(np.int16),
    make_contrib_sample("MatMulInteger16", tensor(3, 4), tensor(3, 5)).over(np.int16).refused("inner sizes"),
    make_deconvolution_sample([1, 0, 2, 1], strides=[2, 2], output_padding=[1, 0], bias=tensor(3)),
    make_deconvolution_sample([0, 1, 1, 0], dilations=[2, 1], group=2),
    *(make_deconvolution_sample([1, 1, 1, 1], strides=[2, 2], auto_pad=mode) for mode in ("SAME_UPPER", "VALID")),
    make_deconvolution_sample([1, 1]).refused("twice the spatial rank"),
    make_contrib_sample("UnfoldTensor", tensor(2, 8, 3), dim=1, size=3, step=2).over(np.float32, np.int64),
    make_contrib_sample("UnfoldTensor", tensor(2, 4), size=4),
    make_contrib_sample("UnfoldTensor", tensor(2, 4), size=5).refused("the length of axis 1"),
    make_contrib_sample("UnfoldTensor", tensor(2, 4), size=2, step=0).refused("size and step"),
    make_contrib_sample("Inverse", [[0, 2, 1], [1, 0, 0], [4, 1, 3]]).over(np.float32, np.float64, np.float16),
    *(make_contrib_sample("Inverse", tensor(*shape)).over(np.float64) for shape in ([2, 3, 5, 5], [4, 1, 1])),
    make_contrib_sample("Inverse", tensor(2, 3)).refused("rows and of columns"),
    make_crop_sample([3, 4], extrapolation_value=7.0),
    make_crop_sample([1, 3], mode="nearest"),
    make_crop_sample([2, 1]),
    make_crop_sample([2, 2], [0, 2, 1]).refused("a batch index is 2"),
    make_crop_sample([2, 0]).refused("crop_size"),
    make_word_sample(WORDS[[0, 1, 3]], embedding_size=4, conv_window_size=2, char_embedding_size=3),
    make_word_sample(WORDS[[2]]).gives(np.zeros((1, 4), np.float32), because="onnxruntime leaves it uninitialized"),
    make_word_sample(WORDS + 1).refused("a character index is 6"),
    make_word_sample(WORDS, conv_window_size=3).refused("axis 2 of the filters"),
    *(make_bnb4_sample(make_unit_tensor(2, 3, 21), quant_type=quant_type) for quant_type in (0, 1)),
    make_bnb4_sample(make_unit_tensor(3, 5), transB=0).gives(
        _multiply_untransposed, because="its schema says A @ B, but onnxruntime's kernel always transposes B"
    ),
    make_bnb4_sample(tensor(3, 21), quant_type=2).refused("'quant_type' is 2"),
    make_bnb4_sample(tensor(3, 21), block_size=32),
    make_bnb4_sample(tensor(3, 21), block_size=8).refused("'absmax'"),
    make_bnb4_sample(tensor(3, 20)).refused("inner sizes"),
    make_fpq4_sample(64, 1),
    make_fpq4_sample(40, 0),
    make_fpq4_sample(64, 0, blk_quant_type=1).refused("axis 0 of its input 'b'"),
    *map(make_packed_sample, PACKED_BLOCKS),
    make_packed_sample(2, output_dtype=10),
    make_packed_sample(3).refused("packed_type is 3"),
    make_packed_sample(2, K=32).refused("axis 1 of the table"),
]
