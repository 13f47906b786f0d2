"""Each GGUF format against onnx.reference, on enough random blocks to reach nearly every point of the codebooks."""

import pytest
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

from tenonrt_testing import Sample, check_trials, tensor, trials_of


def check_format(name, block_count):
    block_size, byte_count = GGUF_BLOCK_SIZES[GGUF_FORMATS[name]]
    sample = Sample(
        "DequantizePacked", tensor(block_count * byte_count, high=255), format=name, shape=[block_count, block_size]
    )
    check_trials(trials_of([sample.within(0)])[:1], "ReferenceExecutionProvider")


@pytest.mark.parametrize("block_count", [0, 20, pytest.param(1100, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_format_decodes_exactly(name, block_count):
    check_format(name, block_count)


def test_input_larger_than_one_chunk():
    check_format("gguf:q8_0", 9000)
