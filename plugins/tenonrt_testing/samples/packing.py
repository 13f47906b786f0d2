"""Small codes packed into words."""

from onnx import TensorProto as Type

from tenonrt_testing import Sample, tensor

SAMPLES = [
    *(
        Sample("Pack", tensor(*shape, high=2), axis=axis, output_type=storage, **coding)
        for shape, axis in [((3, 13), -1), ((11, 2), 0), ((0, 3), 1), ((2, 0), 1)]
        for storage in (Type.UINT8, Type.UINT32)
        for coding in [{"bits": 3}, {"radix": 3, "group_size": 5}, {"radix": 3, "group_size": 39}]
    ),
    Sample("Pack", [255, 0], bits=8),
    Sample("Pack", [8], bits=3).refused("the code 8 is too large"),
    Sample("Pack", [1], bits=3, output_type=Type.INT8).refused("must be uint8 or uint32"),
    *(Sample("Pack", [1], **bad).refused("either bits") for bad in [{}, {"bits": 9}, {"radix": 3, "group_size": 40}]),
    Sample("Unpack", tensor(2, 5, high=255), 13, bits=3).over("uint8"),
    Sample("Unpack", tensor(2, 3, high=2**32), 9, bits=5, axis=0).over("uint32"),
    Sample("Unpack", tensor(3, high=242), 12, radix=3, group_size=5).over("uint8"),
    *(Sample("Unpack", tensor(*shape), count, bits=2) for shape, count in [((2, 0), 0), ((0, 1), 3)]),
    Sample("Unpack", tensor(2), 1, bits=3).refused("words for that many codes"),
    Sample("Unpack", tensor(0), -1, bits=3).refused("must be at least 0"),
]
