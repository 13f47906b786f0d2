"""Resizing, grid sampling and pooling over regions."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, extremes, tensor

FLOATS = ["float32", "float64", "float16", "bfloat16"]
TRANSFORMS = {
    "half_pixel": 11,
    "pytorch_half_pixel": 11,
    "align_corners": 11,
    "asymmetric": 11,
    "half_pixel_symmetric": 19,
}
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
IMAGE = tensor(2, 2, 5, 7)
EMPTY = np.zeros(0, np.float32)
REGIONS: list[list[float]] = [[0.3, 0.6, 5.2, 3.9], [-2, -3, 3.5, 9], [2, 2, 2.25, 2.25], [5, 4, 1, 1]]
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 2.0}


def make_resize_sample(*operands: Any, **attributes: Any) -> Sample:
    return Sample("Resize", *operands, **attributes).opsets(13).over("float32")


SAMPLES = [
    Sample("Resize", IMAGE, EMPTY, [1, 1, 2, 3]).over(*FLOATS, "uint8", "int32"),
    Sample("Resize", extremes(3, 4), EMPTY, EMPTY, [3, 7]).gives(
        lambda x, *_: x[:, [0, 0, 1, 1, 2, 3, 3]], because="nearest copies the element at (x + 0.5) / scale - 0.5"
    ),
    Sample("Resize", IMAGE, None, [1, 1, 1.5, 0.5], mode="linear").opsets(13).over(*FLOATS),
    Sample("Resize", [[0, 3]], None, None, [1, 4], mode="linear")
    .opsets(13)
    .over("uint8", "int32")
    .trusting("reference", because="an element is a weighted average, and 1 is nearer to 0.75 than 0 is"),
    *(
        make_resize_sample(IMAGE, None, *target, mode=mode, coordinate_transformation_mode=transform).opsets(
            max(since, 13)
        )
        for transform, since in TRANSFORMS.items()
        for mode in ("nearest", "linear", "cubic")
        for target in [([1, 1, 1.75, 0.625],), (None, [2, 2, 1, 16])]
    ),
    *(
        make_resize_sample(
            tensor(2, 4), None, [1, scale], nearest_mode=rounding, coordinate_transformation_mode=transform
        )
        for rounding in ROUNDINGS
        for transform, scale in [("asymmetric", 2), ("half_pixel", 0.5), ("half_pixel", 3)]
    ),
    Sample("Resize", tensor(1, 4), EMPTY, [1, 1.5], coordinate_transformation_mode="tf_half_pixel_for_nn")
    .over("float32")
    .opsets(11, 12),
    make_resize_sample(IMAGE, None, [1, 1, 2, 0.5], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1),
    *(
        make_resize_sample(tensor(1, 2, 9, 17), None, None, [1, 2, 12, 3], mode=mode, antialias=1, exclude_outside=1)
        for mode in ("linear", "cubic")
    ),
    make_resize_sample(IMAGE, None, [0.5, 0.75], mode="linear", antialias=1, axes=[3, 2]).trusting(
        "reference", because="without exclude_outside, places outside the tensor keep their weight"
    ),
    *(
        make_resize_sample(IMAGE, None, None, [9, 4], mode="linear", axes=[2, 3], keep_aspect_ratio_policy=policy)
        for policy in ("not_larger", "not_smaller")
    ),
    *(
        make_resize_sample(IMAGE, [0, 0, 0.25, -0.25, 1, 1, 1.5, 0.875], None, [2, 2, 4, 6], mode=mode, **CROP)
        for mode in ("nearest", "linear")
    ),
    make_resize_sample(IMAGE, [0.25, 0.5], None, [1], mode="linear", axes=[-1], **CROP),
    make_resize_sample(tensor(0, 1, 2, 2), None, [1, 1, 2, 2], mode="linear"),
    make_resize_sample(tensor(1, 10), None, [1, 0.7]).trusting("onnxruntime", because="the size is floor(10 * 0.7)"),
    make_resize_sample(IMAGE).refused("either scales or sizes"),
    make_resize_sample(IMAGE, None, [2, 2]).refused("scales or sizes and of axes"),
    make_resize_sample(tensor(2), None, [0]).refused("positive"),
    make_resize_sample(tensor(0), None, None, [2]).refused("axis 0"),
    make_resize_sample(tensor(2), None, [2], mode="area").refused("'area'"),
    make_resize_sample(tensor(2), [0], [2], **CROP).refused("roi"),
    *(
        Sample(op, IMAGE, scales, mode=mode)
        .opsets(9, 10)
        .over("float32")
        .trusting("onnxruntime", because="Upsample's example repeats from the start")
        for op, scales in [("Upsample", [1, 1, 2, 1.5]), ("Resize", [1, 1, 2, 0.625])]
        for mode in ("nearest", "linear")
    ),
    Sample("Upsample", IMAGE, scales=[1.0, 1.0, 3.0, 2.0]).gives(
        lambda x: x.repeat(3, 2).repeat(2, 3), because="nearest repeats each element"
    ),
    Sample("GridSample", IMAGE, tensor(2, 3, 4, 2, low=-1, high=1)).over("float32", "float16", "bfloat16"),
    Sample("GridSample", IMAGE, tensor(2, 3, 4, 2))
    .opsets(20)
    .over("float64", T2=["float64"])
    .trusting("onnxruntime", because="nothing narrows a grid of doubles to float32"),
    *(
        Sample("GridSample", IMAGE, tensor(2, 3, 9, 2), mode=mode, padding_mode=padding, align_corners=corners)
        .opsets(20)
        .over("float32", T2=["float32"])
        for mode in ("nearest", "linear", "cubic")
        for padding in ("zeros", "border", "reflection")
        for corners in (0, 1)
        if (mode, padding) != ("cubic", "border")
    ),
    Sample("GridSample", IMAGE, tensor(2, 3, 9, 2), mode="cubic", padding_mode="border")
    .opsets(20)
    .over("float32", T2=["float32"])
    .trusting("onnxruntime", because="it refers to PyTorch, which takes each neighbour from the border"),
    Sample("GridSample", IMAGE, tensor(2, 1, 5, 2), mode="bicubic").opsets(16, 19).over("float32"),
    Sample("GridSample", tensor(1, 2, 3, 1, 4), tensor(1, 2, 3, 2, 3, low=-1, high=1)).opsets(20).over("float32"),
    Sample("GridSample", tensor(1, 2, 5), tensor(1, 7, 1, low=-1, high=1)).opsets(20).over("float32"),
    Sample("GridSample", [[[[1, 1]]]], [[[[np.inf, 0], [0, -np.inf], [-0.5, 0]]]]).gives(
        [[[[0, 0, 1]]]], because="padding mode zeros uses 0 for places out of bounds"
    ),
    Sample("GridSample", [[["a", "b"]]], [[[0.5], [3]]], mode="nearest")
    .opsets(20)
    .gives([[["b", ""]]], because="nearest copies"),
    Sample("GridSample", IMAGE, tensor(2, 1, 1, 3)).over("float32").refused("grid"),
    *(
        Sample("AffineGrid", tensor(2, len(sizes), len(sizes) + 1), [2, 1, *sizes], align_corners=corners)
        for sizes in [(3, 5), (2, 3, 4)]
        for corners in (0, 1)
    ),
    Sample("AffineGrid", tensor(1, 2, 3), [1, 1, 1, 3], align_corners=1).trusting(
        "reference", because="its function starts each axis at -1"
    ),
    Sample("AffineGrid", tensor(1, 2, 3), [1, 1, 2, 2, 2]).refused("theta"),
    *(
        Sample(
            "RoiAlign", IMAGE, REGIONS, [0, 1, 1, 0], mode=mode, output_height=2, output_width=3, sampling_ratio=ratio
        ).opsets(16)
        for mode in ("avg", "max")
        for ratio in (0, 2)
    ),
    Sample(
        "RoiAlign", IMAGE, REGIONS, [1, 1, 0, 0], spatial_scale=0.5, coordinate_transformation_mode="output_half_pixel"
    ),
    Sample("RoiAlign", IMAGE, REGIONS, [1, 0, 0, 1], output_width=2)
    .opsets(10, 15)
    .trusting("onnxruntime", because="opset 16 calls output_half_pixel the backward-compatible mode"),
    Sample("RoiAlign", IMAGE, tensor(0, 4), tensor(0)),
    Sample("RoiAlign", IMAGE, REGIONS[:1], [2]).refused("batch index 2 is outside the range 0 to 1"),
    Sample("RoiAlign", IMAGE, REGIONS[:1], [-1]).refused("batch index -1 is outside"),
    Sample("RoiAlign", IMAGE, [[0, 0, np.nan, 1]], [0]).refused("region 1, counting from 1"),
    *(
        Sample(
            "MaxRoiPool",
            IMAGE,
            [[index % 2, *box] for index, box in enumerate(REGIONS)],
            pooled_shape=[3, 2],
            spatial_scale=scale,
        )
        .opsets(7, 21)
        .over("float32")
        for scale in (1.0, 0.5, 3.0)
    ),
    Sample("MaxRoiPool", [[[[1, 2, 3], [-4, -5, -6]]]], [[0, 0, 0, 1, 1]], pooled_shape=[2, 1]).gives(
        [[[[2], [-4]]]], because="each bin of the region gives its maximum"
    ),
    Sample("MaxRoiPool", IMAGE, [[-1, 0, 0, 1, 1]], pooled_shape=[1, 1]).refused(
        "index -1 is outside the range 0 to 1"
    ),
    Sample("MaxRoiPool", IMAGE, [[0, 0, 0, 1, 1]], pooled_shape=[0, 1]).refused("pooled shape"),
]
