"""Views, indexing and tensor creation."""

import numpy as np
from onnx import numpy_helper

from tests.benchmarks.sweep.case import Case, make_contrib_case
from tests.benchmarks.sweep.operands import (
    Operand,
    draw_floats,
    draw_integers,
    draw_mask,
    draw_weights,
    feed,
    transform_operand,
)


def list_cases(size):
    return [*_list_layout_cases(size), *_list_indexing_cases(size), *_list_creation_cases(size)]


def _list_layout_cases(size):
    rows = size.rows
    image = size.image
    side = size.side
    pads = [0, 0, 1, 1] * 2
    copies = "Identity Dropout Flatten Shape Size MemcpyFromHost MemcpyToHost com.microsoft.SampleOp"
    square = draw_floats(size.batch, 8 * side, 8 * side)
    return [
        *(Case(name, rows) for name in copies.split()),
        Case("Reshape", rows, [0, -1, 8]),
        Case("Squeeze", draw_floats(1, *size.rows_shape), [0]),
        Case("Unsqueeze", rows, [1]),
        make_contrib_case("ExpandDims", rows, np.int32(1)),
        Case("Expand", draw_floats(size.batch, 1, size.channels), size.rows_shape),
        Case("Transpose", rows, perm=[0, 2, 1]),
        Case("Concat", image, image, axis=1),
        Case("Split", rows, axis=2, num_outputs=2).replace(output_count=2),
        Case("Slice", image, [0, 0], [side, side], [2, 3], [2, 2]),
        Case("DynamicSlice", image, feed([1, 1], np.int64), feed([side, side], np.int64), [2, 3]).at_opset(9),
        Case("Crop", image, border=[1, 1, 1, 1]).at_opset(9),
        Case("Pad", image, pads),
        Case("Pad", image, pads, mode="reflect").replace(variant="reflect"),
        make_contrib_case("Pad", image, pads),
        Case("Tile", image, [1, 2, 1, 2]),
        *(Case(name, image, blocksize=2) for name in ("DepthToSpace", "SpaceToDepth")),
        *(Case(name, square) for name in ("Trilu", "com.microsoft.Trilu")),
        Case("ReverseSequence", rows, draw_integers(size.batch, low=1, high=size.pixels), batch_axis=0, time_axis=1),
        make_contrib_case("UnfoldTensor", rows, dim=1, size=4, step=2),
    ]


def _list_indexing_cases(size):
    rows = size.rows
    pixels = size.pixels
    channels = size.channels
    matrix = draw_floats(pixels, channels)
    row_indices = draw_integers(pixels, 1, high=pixels)
    distinct_rows = Operand(lambda rng: rng.permutation(pixels)[: pixels // 2, None])
    distinct_columns = transform_operand(np.argsort, rows)
    cache = draw_floats(size.batch, size.hidden // 64, 4 * size.tokens, 64)
    cache_update = draw_floats(size.batch, size.hidden // 64, 1, 64)
    labels = draw_integers(4 * pixels, high=pixels)
    return [
        Case("Gather", rows, draw_integers(pixels, high=pixels), axis=1),
        Case("Gather", draw_weights(pixels, size.hidden), draw_integers(size.batch, size.tokens, high=pixels)).replace(
            variant="embedding"
        ),
        Case("GatherElements", rows, draw_integers(*size.rows_shape, high=channels), axis=2),
        *(Case(name, matrix, row_indices) for name in ("GatherND", "com.microsoft.GatherND")),
        Case("ScatterND", matrix, distinct_rows, draw_floats(pixels // 2, channels)),
        Case("ScatterElements", rows, distinct_columns, rows, axis=2),
        Case("Scatter", rows, distinct_columns, rows, axis=2).at_opset(10),
        Case("TensorScatter", cache, cache_update, draw_integers(size.batch, high=size.tokens)),
        Case("OneHot", draw_integers(size.batch, pixels, high=channels), channels, [0.0, 1.0]),
        Case("NonZero", draw_mask(*size.rows_shape, density=0.1)),
        Case("Compress", matrix, draw_mask(pixels), axis=0),
        Case("Unique", labels).replace(output_count=4),
        make_contrib_case("Unique", transform_operand(np.float32, labels)).replace(output_count=3),
    ]


def _list_creation_cases(size):
    limit = feed(8 * size.pixels, np.int64)
    return [
        Case("ConstantOfShape", feed(size.rows_shape, np.int64), value=numpy_helper.from_array(np.float32([1]))),
        Case("EyeLike", draw_floats(8 * size.side, 8 * size.side)),
        *(Case(name, 0, limit, 1) for name in ("Range", "com.microsoft.Range")),
    ]
