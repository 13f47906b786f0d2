"""Sampling and pooling, of regions that are inside the image, across its edge, outside it, empty and inverted."""

from functools import partial

import numpy as np

from tests.support.compiler import build_model, generate_floats


def generate_region_feeds(image_shape, region_count):
    rng = np.random.default_rng(region_count)
    corners = rng.uniform(-6, 2 * max(image_shape[2:]) + 6, (region_count, 4)).astype(np.float32)
    corners[::2].sort(axis=1)
    corners[3:4, 2:] = corners[3:4, :2]
    return {"x": generate_floats(*image_shape), "rois": corners, "i": rng.integers(image_shape[0], size=region_count)}


def generate_region_runs(channel_count):
    runs = [
        ((2, channel_count or 37, 9, 13), 41),
        ((1, channel_count or 1, 1, 1), 5),
        ((1, channel_count or 3, 2, 2), 0),
    ]
    return [generate_region_feeds(*run) for run in runs]


def build_roi_align_case(channel_count, attributes):
    """A `channel_count` of None is a dynamic dim."""
    source = build_model(f"""(float[b,{channel_count or "c"},h,w] x, float[n,4] rois, int64[n] i) => (float[] y) {{
        y = RoiAlign <output_height=3, output_width=2, spatial_scale=0.5, {attributes}> (x, rois, i) }}""")
    return source, generate_region_runs(channel_count)


def build_max_roi_pool_case(channel_count):
    source = build_model(f"""(float[b,{channel_count or "c"},h,w] x, float[n,5] rois) => (float[] y) {{
        y = MaxRoiPool <pooled_shape=[3, 7], spatial_scale=0.5> (x, rois) }}""")
    runs = [
        {"x": feeds["x"], "rois": np.column_stack([feeds["i"], feeds["rois"]]).astype(np.float32)}
        for feeds in generate_region_runs(channel_count)
    ]
    return source, runs


def build_grid_sample_case(channel_count, attributes):
    source = build_model(f"""(float[b,{channel_count or "c"},h,w] x, float[b,p,q,2] grid) => (float[] y) {{
        y = GridSample <{attributes}> (x, grid) }}""")
    shapes = [((2, channel_count or 37, 9, 13), (5, 7)), ((1, channel_count or 1, 1, 1), (1, 3))]
    shapes.append(((1, channel_count or 3, 2, 2), (0, 2)))
    return source, [
        {"x": generate_floats(*image_shape), "grid": 1.5 * generate_floats(image_shape[0], *grid_shape, 2)}
        for image_shape, grid_shape in shapes
    ]


def build_sparse_grid_sample_case():
    """So few points are sampled that the image is not copied."""
    source = build_model("(float[2,5,20,20] x, float[2,1,3,2] grid) => (float[] y) { y = GridSample (x, grid) }")
    return source, [{"x": generate_floats(2, 5, 20, 20), "grid": 1.5 * generate_floats(2, 1, 3, 2)}]


CASES = {
    "grid-sample-sparse": build_sparse_grid_sample_case,
    "grid-sample": partial(build_grid_sample_case, None, 'mode="linear"'),
    "grid-sample-one-channel": partial(build_grid_sample_case, 1, 'mode="cubic", padding_mode="border"'),
    "max-roi-pool": partial(build_max_roi_pool_case, None),
    "roi-align": partial(build_roi_align_case, 32, "sampling_ratio=2"),
    "roi-align-adaptive": partial(build_roi_align_case, None, 'coordinate_transformation_mode="output_half_pixel"'),
    "roi-align-max": partial(build_roi_align_case, 1, 'mode="max"'),
}
