"""Resampling and regions."""

import numpy as np

from tests.benchmarks.sweep.case import Case, make_contrib_case
from tests.benchmarks.sweep.operands import (
    draw_boxes,
    draw_floats,
    draw_integers,
    feed,
    transform_operand,
)


def list_cases(size):
    image = size.image
    side = size.side
    doubling = [1.0, 1.0, 2.0, 2.0]
    grid = draw_floats(size.batch, side, side, 2, low=-1.1, high=1.1)
    region_count = size.tokens
    regions = draw_boxes(region_count, extent=side - 1)
    batch_indices = draw_integers(region_count, high=size.batch)
    indexed_regions = transform_operand(lambda boxes: np.pad(boxes, [(0, 0), (1, 0)]), regions)
    crop_operands = [draw_boxes(region_count, extent=1), transform_operand(np.int32, batch_indices), np.int32([7, 7])]
    scores = draw_floats(size.batch, 4, size.pixels, low=0)
    return [
        *(
            Case("Resize", image, None, doubling, mode=mode).replace(variant=mode)
            for mode in ("nearest", "linear", "cubic")
        ),
        Case("Resize", image, None, [1.0, 1.0, 0.5, 0.5], mode="linear", antialias=1).replace(variant="antialias"),
        Case(
            "Resize",
            image,
            None,
            None,
            feed([size.batch, size.channels, 2 * side - 1, 2 * side - 1], np.int64),
            mode="linear",
        ).replace(variant="fed-sizes"),
        Case("Upsample", image, doubling).at_opset(9),
        *(Case("GridSample", image, grid, mode=mode).replace(variant=mode) for mode in ("nearest", "linear", "cubic")),
        make_contrib_case("GridSample", image, grid),
        Case("AffineGrid", draw_floats(size.batch, 2, 3), size.image_shape),
        Case("RoiAlign", image, regions, batch_indices, output_height=7, output_width=7, sampling_ratio=2).at_opset(21),
        Case("MaxRoiPool", image, indexed_regions, pooled_shape=[7, 7]).at_opset(21),
        make_contrib_case("CropAndResize", image, *crop_operands),
        Case("NonMaxSuppression", draw_boxes(size.batch, size.pixels, extent=640), scores, [100], [0.5], [0.5]),
    ]
