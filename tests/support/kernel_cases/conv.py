"""Convolutions, pooling and the normalizations of channels."""

from tests.support.compiler import build_model
from tests.support.kernel_cases.feeds import build_single_input_case, generate_feeds


def build_conv_case(channel_count, filter_count, kernel, attributes="", group=1):
    axes = ",".join("hwd"[: len(kernel)])
    text = f"""(float[n,{channel_count},{axes}] x) => (float[] y) {{
        c = Conv <group={group}{attributes}> (x, w, b)  r = Relu(c)  y = Conv(r, v) }}"""
    shapes = [(2, 11, 9, 7), (1, 7, 7, 8), (0, 8, 8, 8)]
    runs = generate_feeds("x", *([(n, channel_count, *dims[: len(kernel)])] for n, *dims in shapes))
    return build_model(
        text,
        w=(filter_count, channel_count // group, *kernel),
        b=(filter_count,),
        v=(5, filter_count, *[1] * len(kernel)),
    ), runs


def build_channels_last_case(node, spatial_dims="h,w", **weights):
    """`node` reads `c`, which is stored channels-last."""
    source = build_model(
        f"(float[n,2,{spatial_dims}] x) => (float[] y) {{ c = Conv(x, p)  y = {node} }}", 21, p=(21, 2, 1, 1), **weights
    )
    shapes = (
        [(2, 9, 35), (1, 2, 3), (0, 8, 8)]
        if spatial_dims == "h,w"
        else [(n, *map(int, spatial_dims.split(","))) for n in (2, 0)]
    )
    return source, generate_feeds("x", *([(n, 2, *dims)] for n, *dims in shapes))


def build_expansion_case(node, channel_count, spatial_dims, *shapes, expansion_kernel=(1, 1), **weights):
    """`node` pads `c`, the output of a convolution to `channel_count` channels, and is its only consumer."""
    text = (
        f"(float[n,3,{spatial_dims}] x) => (float[] y) {{ p = Conv(x, e, b)  c = Relu(p)  z = {node}  y = Conv(z, v) }}"
    )
    source = build_model(
        text, e=(channel_count, 3, *expansion_kernel), b=(channel_count,), v=(3, channel_count, 1, 1), **weights
    )
    return source, generate_feeds("x", *([(n, 3, *dims)] for n, *dims in shapes))


def build_expanded_depthwise_case(channel_count, window, attributes, spatial_dims, *shapes):
    return build_expansion_case(
        f"Conv <group={channel_count}, {attributes}> (c, f)",
        channel_count,
        spatial_dims,
        *shapes,
        f=(channel_count, 1, *window),
    )


CASES = {
    "fused-stencil": lambda: build_expanded_depthwise_case(
        80, (3, 3), "pads=[1,1,1,1]", "7,9", (1, 7, 9), (3, 7, 9), (0, 7, 9)
    ),
    "fused-stencil-of-any-height": lambda: build_expanded_depthwise_case(
        32, (5, 3), "pads=[4,0,6,3]", "h,201", (2, 31, 201), (1, 1, 201)
    ),
    "fused-stencil-strided": lambda: build_expanded_depthwise_case(
        48, (3, 3), "pads=[0,0,1,1], strides=[2,2]", "77,90", (2, 77, 90)
    ),
    "fused-stencil-dilated": lambda: build_expanded_depthwise_case(
        16, (2, 3), "pads=[1,2,0,2], strides=[3,1], dilations=[2,2]", "9,8", (2, 9, 8)
    ),
    "fused-stencil-pooled": lambda: build_expansion_case(
        "MaxPool <kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]> (c)",
        32,
        "21,19",
        (2, 21, 19),
        expansion_kernel=(3, 2),
    ),
    "per-plane": lambda: build_single_input_case(
        "{ y = AveragePool <kernel_shape=[3,3], strides=[2,2], pads=[1,2,0,1]> (x) }",
        (2, 17, 13, 35),
        (0, 17, 13, 35),
        declared="n,17,13,35",
    ),
    "per-plane-with-weights": lambda: (
        build_model(
            "(float[n,19,9,21] x) => (float[] y) { y = Conv <group=19, pads=[1,1,1,1]> (x, f) }", f=(19, 1, 3, 3)
        ),
        generate_feeds("x", [(3, 19, 9, 21)]),
    ),
    "conv-padded": lambda: build_conv_case(3, 19, (3, 3), ", pads=[1,2,0,1]"),
    "conv-channels-first": lambda: (
        build_model("(float[n,7,h,w] x) => (float[] y) { c = Conv(x, f, b) y = Relu(c) }", f=(19, 7, 1, 1), b=(19,)),
        generate_feeds("x", [(2, 7, 17, 19)], [(1, 7, 1, 3)], [(0, 7, 2, 3)]),
    ),
    "conv-strided": lambda: build_conv_case(70, 8, (3, 2), ", strides=[2,3], dilations=[2,1]"),
    "conv-winograd-4": lambda: build_conv_case(40, 33, (3, 3), ", pads=[1,1,1,1]"),
    "conv-winograd-2": lambda: (
        build_model("(float[n,99,7,5] x) => (float[] y) { y = Conv <pads=[1,1,1,1]> (x, w) }", w=(70, 99, 3, 3)),
        generate_feeds("x", [(1, 99, 7, 5)], [(3, 99, 7, 5)]),
    ),
    "conv-grouped": lambda: build_conv_case(6, 10, (3, 3), ', auto_pad="SAME_LOWER", strides=[2,2]', group=2),
    "conv-depthwise": lambda: build_conv_case(21, 21, (3, 3), ", pads=[1,1,1,1]", group=21),
    "conv-1d": lambda: build_conv_case(5, 7, (5,)),
    "conv-3d": lambda: build_conv_case(2, 17, (2, 3, 1), ", pads=[1,0,1,0,1,0]"),
    "max-pool": lambda: build_single_input_case(
        "{ y = MaxPool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]> (x) }",
        (2, 3, 9, 35),
        (1, 1, 1, 1),
        declared="n,c,h,w",
    ),
    "max-pool-fixed": lambda: build_single_input_case(
        "{ y = MaxPool <kernel_shape=[2,2], strides=[2,2]> (x) }", (2, 3, 4, 74), declared="n,3,4,74"
    ),
    "conv-transposed-polyphase": lambda: (
        build_model(
            "(float[n,6,h,w] x) => (float[] y) { y = ConvTranspose <strides=[2,3], pads=[1,0,2,4], group=2> (x, f) }",
            f=(6, 19, 4, 9),
        ),
        generate_feeds("x", [(2, 6, 3, 7)], [(1, 6, 1, 1)]),
    ),
    "conv-transposed": lambda: (
        build_model("(float[n,5,h,w] x) => (float[] y) { y = ConvTranspose <strides=[2,2]> (x, f) }", f=(5, 19, 3, 2)),
        generate_feeds("x", [(2, 5, 3, 7)], [(1, 5, 1, 1)]),
    ),
    "depthwise-in-blocks": lambda: build_channels_last_case("Conv <group=21, pads=[2,3,2,3]> (c, f)", f=(21, 1, 5, 7)),
    "depthwise-strided": lambda: build_channels_last_case(
        "Conv <group=21, strides=[2,2]> (c, f)", "11,31", f=(21, 1, 3, 3)
    ),
    "depthwise-dilated": lambda: build_channels_last_case("Conv <group=21, dilations=[1,2]> (c, f)", f=(21, 1, 1, 2)),
    "pool-along-depth": lambda: build_single_input_case(
        "{ y = MaxPool <kernel_shape=[3,1,1], strides=[2,1,1]> (x) }",
        (2, 3, 21, 3, 7),
        (1, 1, 5, 1, 3),
        declared="n,c,d,h,w",
    ),
    "pool-in-blocks": lambda: build_channels_last_case("MaxPool <kernel_shape=[2,3], pads=[1,1,0,1]> (c)"),
    "group-norm": lambda: build_channels_last_case("GroupNormalization <num_groups=7> (c, s, s)", "64,61", s=(21,)),
    "group-norm-any-size": lambda: build_channels_last_case("GroupNormalization <num_groups=3> (c, s, s)", s=(21,)),
    "instance-norm": lambda: build_channels_last_case("InstanceNormalization(c, s, s)", "64,61", s=(21,)),
}
