"""Sequences and optionals. Control flow needs whole graphs, so it is tested with the core."""

import numpy as np

from tenonrt_testing import Sample, extremes, sequence, tensor

MIXED_SHAPES = sequence(tensor(2, 3), tensor(0), tensor())
EQUAL_SHAPES = sequence(tensor(2, 3), extremes(2, 3), tensor(2, 3))
INSERTIONS = [  # The schema does not tie the tensor's dtype to the sequence's, so these name both.
    *(Sample("SequenceInsert", MIXED_SHAPES, tensor(5), *index) for index in ([], [0], [1], [-1], [-3])),
    Sample("SequenceInsert", MIXED_SHAPES, tensor(5), 3).trusting("onnxruntime", because="position n is the back"),
    Sample("SequenceInsert", MIXED_SHAPES, tensor(5), 4).refused("position 4 is outside a sequence of 3"),
]

SAMPLES = [
    Sample("SequenceEmpty"),
    Sample("SequenceEmpty", dtype=7),
    Sample("SequenceConstruct", tensor(2, 3), tensor(0), extremes()),
    Sample("SequenceLength", MIXED_SHAPES),
    Sample("Identity", MIXED_SHAPES).opsets(14),
    *(Sample("SequenceAt", MIXED_SHAPES, index) for index in (0, 1, -1, -3)),
    *(Sample("SequenceErase", MIXED_SHAPES, *index) for index in ([], [0], [-2])),
    *(sample.over(dtype, T=[dtype]) for sample in INSERTIONS for dtype in (np.float32, np.int64, np.float16)),
    INSERTIONS[0].over(object, T=[object]),
    INSERTIONS[0].over(np.float32, T=[np.int64]).refused("cannot be inserted"),
    *(
        Sample(op, MIXED_SHAPES, index).refused("is outside")
        for op in ("SequenceAt", "SequenceErase")
        for index in (3, -4)
    ),
    *(Sample("SplitToSequence", tensor(3, 5), axis=axis, keepdims=keep) for axis in (0, -1) for keep in (0, 1)),
    *(Sample("SplitToSequence", tensor(3, 5), split, axis=1) for split in (2, 7, [1, 0, 4])),
    Sample("SplitToSequence", tensor(3, 5), [1, 1, 1], keepdims=0),
    Sample("SplitToSequence", tensor(3, 0), [2, 1]),
    Sample("SplitToSequence", tensor(3, 5), 0).refused("at least 1"),
    Sample("SplitToSequence", tensor(3, 5), [1, 1]).refused("add up to 3"),
    *(Sample("ConcatFromSequence", EQUAL_SHAPES, axis=axis, new_axis=new) for axis in (0, 1, -1) for new in (0, 1)),
    Sample("ConcatFromSequence", sequence(tensor(2, 3), tensor(0, 3), tensor(1, 3)), axis=0),
    Sample("ConcatFromSequence", sequence(tensor(), tensor()), axis=0, new_axis=1),
    Sample("ConcatFromSequence", sequence(tensor(2, 3), tensor(3, 2)), axis=0).refused("cannot join"),
    *(Sample("OptionalHasElement", operand).opsets(18) for operand in (tensor(2), MIXED_SHAPES)),
    *(Sample("OptionalGetElement", operand).opsets(18) for operand in (tensor(2), MIXED_SHAPES)),
    Sample("OptionalHasElement").opsets(18).gives(np.False_, because="an input that is not provided has no element"),
]
