"""Operators that reshape, reorder, repeat or pad."""

import numpy as np

from tenonrt_testing import Sample, extremes, tensor

EMPTY = np.zeros(0, np.int64)
COPYING_MODES = ["reflect", "edge", "wrap"]

SAMPLES = [
    *(Sample("Reshape", tensor(2, 3, 4), shape) for shape in [[4, 6], [-1], [0, -1, 2], [1, 0, 1, -1]]),
    Sample("Reshape", tensor(), [1, 1]),
    Sample("Reshape", tensor(1, 1), EMPTY),
    Sample("Reshape", tensor(0, 3), [3, 0], allowzero=1),
    Sample("Reshape", tensor(0, 3), [-1, 3]),
    Sample("Reshape", tensor(2, 3), [4, -1]).refused("element counts"),
    Sample("Reshape", tensor(2, 3), [-1, -1]).refused("only one size"),
    Sample("Reshape", tensor(6), [-2, 3]).refused("size -2"),
    *(Sample("Flatten", tensor(2, 3, 5), axis=axis) for axis in (0, 1, 3)),
    Sample("Flatten", tensor(2, 3, 5), axis=-1).opsets(11),
    Sample("Flatten", tensor(2, 0, 5), axis=1),
    Sample("Flatten", tensor(), axis=0),
    Sample("Flatten", tensor(2), axis=2).refused("axis 2"),
    Sample("Squeeze", tensor(1, 3, 1, 0)),
    Sample("Squeeze", tensor(1, 3, 1), [-1, 0]),
    Sample("Squeeze", tensor(1, 3, 1), axes=[0, 2]),
    Sample("Squeeze", tensor(1, 3), [1]).refused("axis 1"),
    Sample("Unsqueeze", tensor(3, 0), [-1, 0, 2]),
    Sample("Unsqueeze", tensor(), axes=[0, 1]),
    Sample("Unsqueeze", tensor(3), [0, -3]).refused("twice"),
    *(Sample("Identity", operand) for operand in (tensor(), tensor(0, 2), extremes(12))),
    *(Sample("Transpose", tensor(*shape)) for shape in [(), (5,), (2, 0, 3), (17, 19)]),
    Sample("Transpose", extremes(2, 3, 5), perm=[1, 2, 0]),
    Sample("Transpose", tensor(2, 3), perm=[0, 0]).refused("each axis"),
    *(Sample("Expand", tensor(3, 1), shape) for shape in [[2, 1, 5], [1], EMPTY]),
    Sample("Expand", tensor(), [2, 0]),
    Sample("Expand", tensor(3), [2, 2]).refused("do not broadcast"),
    Sample("Expand", tensor(1), [-1]).refused("at least 0"),
    *(Sample("Tile", tensor(2, 1, 3), repeats) for repeats in [[2, 3, 2], [1, 1, 1], [1, 0, 2]]),
    Sample("Tile", tensor(), EMPTY),
    Sample("Tile", tensor(2, 3), [2]).refused("repeats"),
    Sample("Tile", tensor(2), [-1]).refused("at least 0"),
    Sample("DepthToSpace", tensor(2, 18, 2, 5), blocksize=3),
    Sample("DepthToSpace", tensor(2, 8, 3, 1), blocksize=2, mode="CRD"),
    Sample("DepthToSpace", tensor(0, 4, 1, 1), blocksize=2),
    Sample("DepthToSpace", tensor(1, 6, 1, 1), blocksize=2).refused("channel count"),
    Sample("SpaceToDepth", tensor(2, 2, 6, 3), blocksize=3),
    Sample("SpaceToDepth", tensor(2, 3, 2, 6), blocksize=2, mode="CRD"),
    Sample("SpaceToDepth", tensor(1, 1, 2, 3), blocksize=2).refused("width"),
    Sample("SpaceToDepth", tensor(1, 1, 2, 2), blocksize=0).refused("blocksize"),
    Sample("ReverseSequence", tensor(5, 3, 2), [5, 1, 3]),
    Sample("ReverseSequence", tensor(2, 3), [2, 3], batch_axis=0, time_axis=1),
    Sample("ReverseSequence", [[1], [0]], [0]).gives([[1], [0]], because="elements beyond the length are copied"),
    Sample("ReverseSequence", tensor(3, 2), [4, 1]).refused("at least 4, but is 3|index 3 .* size 3"),
    Sample("ReverseSequence", tensor(3, 2), [-1, 1]).refused("but is -1|index -4 .* size 3"),
    Sample("Pad", tensor(2, 3), [1, 0, 2, 3]).over("float32", "int8", "bool", "complex64", "int4", "float8_e5m2"),
    Sample("Pad", tensor(2, 3), [1, -1, -1, 2], tensor()),
    Sample("Pad", tensor(0, 3), [1, 0, 1, 0], tensor()),
    Sample("Pad", extremes(2, 3, 2), [2, 0, 1, 1], tensor(), [-1, 0]),
    Sample("Pad", tensor(2, 3), pads=[0, 2, 1, 0], value=1.5),
    Sample("Pad", [1, 1, 1], [-5, 3], 0).gives([0], because="the pads add up to a size of 1, which is all padding"),
    Sample("Pad", ["a"], [1, 0]).gives(["", "a"], because="the value defaults to the empty string"),
    *(
        Sample("Pad", tensor(3, 5), pads, mode=mode).opsets(19 if mode == "wrap" else 1)
        for mode in COPYING_MODES
        for pads in [[2, 1, 1, 3], [0, -1, 0, 2], [0, 0, -1, 0]]
    ),
    *(
        Sample("Pad", tensor(size), [7, 5], mode=mode).gives(
            lambda x, pads, mode=mode: np.pad(x, pads, mode), because="the modes are those of numpy.pad"
        )
        for mode in COPYING_MODES
        for size in (1, 3)
    ),
    Sample("Pad", tensor(0), [1, 0], mode="edge").refused("axis 0 must be at least 1"),
    Sample("Pad", tensor(2), [-2, -1]).refused("padded size"),
    Sample("Pad", tensor(2, 2), [1, 1]).refused("two numbers"),
    Sample("Pad", tensor(2), [1, 1], mode="mirror").refused("'mirror'"),
    *(Sample("CenterCropPad", extremes(5, 4), shape) for shape in [[2, 7], [8, 1], [5, 4]]),
    Sample("CenterCropPad", tensor(2, 6, 3), [3], axes=[-2]).over("float32", "int64"),
    Sample("CenterCropPad", tensor(2, 3), [3, 3, 3]).refused("sizes and of axes"),
]
