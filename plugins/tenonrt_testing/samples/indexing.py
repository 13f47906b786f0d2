"""Operators that pick, join or replace parts of tensors."""

import numpy as np

from tenonrt_testing import Sample, extremes, tensor

INT64_MIN = -(2**63)
INT64_MAX = 2**63 - 1
NO_INDICES = np.zeros(0, np.int64)
REDUCTIONS = {"add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}
NUMBERS = ["float32", "float64", "float16", "bfloat16", "int8", "int32", "int64", "uint8", "uint64"]
EXACT_MEAN = "the mean of integers is their exact mean, rounded toward negative infinity"

SAMPLES = [
    Sample("Gather", tensor(3, 4, 2), [[0, -1], [3, -4]], axis=-2).trusting(
        "reference", because="whole slices are taken, of strings too"
    ),
    Sample("Gather", extremes(12), 5),
    Sample("Gather", tensor(3, 0), [1, 2]),
    Sample("Gather", tensor(3, 2), NO_INDICES),
    Sample("Gather", tensor(2, 3), [3], axis=1).refused("index 3 is outside axis 1 of size 3"),
    Sample("Gather", tensor(2), [INT64_MIN]).refused(f"index {INT64_MIN} "),
    Sample("Slice", tensor(5, 7), [1, -5], [4, 100]),
    Sample("Slice", tensor(5, 7), [-1, 1], [-100, 6], [-1, 0], [-2, 3]),
    Sample("Slice", tensor(5), [INT64_MAX], [INT64_MIN], [0], [-1]),
    Sample("Slice", tensor(5), [1], [INT64_MAX], [0], [INT64_MAX]),
    Sample("Slice", tensor(5), [3], [1]),
    Sample("Slice", tensor(0, 2), [-1], [-9], [0], [-1]),
    Sample("Slice", tensor(5, 7), starts=[-3], ends=[9], axes=[1]),
    Sample("Slice", tensor(5), [0], [5], [0], [0]).refused("no step 0"),
    Sample("Concat", tensor(2, 3), tensor(2, 0), tensor(2, 1), axis=1),
    Sample("Concat", extremes(12), axis=-1).opsets(11),
    Sample("Concat", tensor(2, 3), tensor(2, 4), axis=0).refused("axis 1"),
    Sample("Concat", tensor(2, 3), tensor(0, 1), axis=1).refused("axis 0"),
    Sample("Concat", tensor(), tensor(), axis=0).refused("rank 0"),
    Sample("Split", tensor(2, 6), axis=1).outputs(3).opsets(7, 17),
    Sample("Split", tensor(2, 6), [1, 0, 5], axis=-1).outputs(3),
    Sample("Split", tensor(5), split=[2, 3]).outputs(2),
    Sample("Split", tensor(7, 2), num_outputs=3).outputs(3),
    Sample("Split", tensor(5), [2, 2]).outputs(2).refused("sum of the parts"),
    Sample("GatherElements", tensor(3, 4), tensor(3, 7, low=-4, high=3), axis=-1),
    Sample("GatherElements", tensor(3, 4, 5), tensor(2, 6, 3), axis=1)
    .over(*NUMBERS)
    .trusting("onnxruntime", because="out[i][j][k] = input[i][index[i][j][k]][k], for indices of any shape"),
    Sample("GatherElements", tensor(3, 2), tensor(0, 2)),
    Sample("GatherElements", tensor(2, 3), [[0], [3]], axis=1).refused("index 3 is outside axis 1 of size 3"),
    Sample("GatherElements", tensor(2, 3), [[-4]], axis=1).refused("index -4 is outside axis 1 of size 3"),
    Sample("GatherElements", tensor(2, 1), [[0, 0]]).refused("axis 1"),
    Sample("GatherND", tensor(4, 5, 2), tensor(3, 2, 2)),
    Sample("GatherND", tensor(4, 5), [-1, 2]),
    Sample("GatherND", tensor(2, 3, 4, 2), tensor(2, 3, 5, 1), batch_dims=2),
    Sample("GatherND", tensor(4, 5), tensor(0, 1)),
    Sample("GatherND", tensor(4, 2), [[0, 2]]).refused("index 2 is outside axis 1 of size 2"),
    Sample("GatherND", tensor(4), [[0, 0]]).refused("2 coordinates"),
    Sample("GatherND", tensor(2, 4), [[0]], batch_dims=1).refused("the data's batch size"),
    Sample("Scatter", tensor(3, 4), [[0, 3], [2, 1]], tensor(2, 2), axis=1).over(*NUMBERS),
    Sample("ScatterElements", tensor(3, 4), [[0, 3], [2, 1]], tensor(2, 2), axis=1),
    Sample("ScatterElements", extremes(12), [-1, -12], tensor(2), axis=-1),
    Sample("ScatterElements", tensor(3, 2), tensor(0, 2), tensor(0, 2)),
    Sample("ScatterElements", tensor(2, 3), [[3]], tensor(1, 1), axis=1).refused("index 3 is outside axis 1 of size 3"),
    Sample("ScatterElements", tensor(3), [0, 1], tensor(1)).refused("updates"),
    Sample("ScatterElements", ["a"], [0], ["b"], reduction="max").refused("reduction of tensor.string."),
    Sample("ScatterElements", [INT64_MAX, 0], [0, 0, 1], [INT64_MAX, INT64_MAX - 1, -1], reduction="mean")
    .over("int64")
    .gives([INT64_MAX - 1, -1], because=EXACT_MEAN),
    Sample("ScatterND", tensor(3, 4, 2), [[[0, -1]], [[2, 1]]], tensor(2, 1, 2)),
    Sample("ScatterND", tensor(3, 4), [1, 2], tensor()),
    Sample("ScatterND", tensor(3, 4), tensor(1, 0), tensor(1, 3, 4)).opsets(29),
    Sample("ScatterND", tensor(3, 2), [[0, 2]], tensor(1)).refused("index 2 is outside axis 1 of size 2"),
    Sample("ScatterND", tensor(3, 2), [[0]], tensor(1, 3)).refused("updates"),
    *(
        Sample(op, tensor(4, 2), indices, tensor(3, 2), reduction=reduction).opsets(since).over(*NUMBERS)
        for op, indices in [("ScatterElements", [[0, 1], [0, -1], [2, 3]]), ("ScatterND", [[1], [3], [-3]])]
        for reduction, since in REDUCTIONS.items()
    ),
    Sample("TensorScatter", tensor(2, 3, 5, 2), tensor(2, 3, 2, 2)),
    Sample("TensorScatter", tensor(2, 5), tensor(2, 2), [3, 1], axis=1),
    Sample("TensorScatter", tensor(2, 2, 4), tensor(2, 2, 3), [3, 9], axis=-1, mode="circular"),
    Sample("TensorScatter", tensor(1, 4, 1), tensor(1, 2, 1), [3]).refused("index 4 is outside axis 1"),
    Sample("TensorScatter", tensor(1, 4, 1), tensor(1, 2, 1), [-1]).refused("index -1 is outside"),
    Sample("TensorScatter", tensor(2, 4), tensor(2, 4)).refused("batch comes first"),
    Sample("Col2Im", tensor(2, 12, 6), [3, 5], [2, 3]).over(*NUMBERS),
    Sample("Col2Im", tensor(1, 4, 12), [5, 4], [2, 2], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 2]).over(
        *NUMBERS
    ),
    Sample("Col2Im", tensor(2, 12, 6 * 18), [5, 19], [2, 3], dilations=[2, 3], pads=[3, 1, 0, 4]).over("float32"),
    Sample("Col2Im", tensor(1, 12, 2 * 4 * 3), [3, 2, 4], [2, 3, 2], pads=[0, 2, 0, 0, 2, 0]).over("float32"),
    Sample("Col2Im", tensor(1, 4, 3), [4], [2]).over("float32"),
    Sample("Col2Im", tensor(1, 4, 5), [3, 3], [2, 2]).over("float32").refused("number of blocks"),
    Sample("Col2Im", tensor(1, 5, 4), [3, 3], [2, 2]).over("float32").refused("multiple of a block"),
]
