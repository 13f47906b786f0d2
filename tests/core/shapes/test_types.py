"""The notation of element types."""

import numpy as np
import onnx_ir as ir
import pytest

from tenonrt.plugin import type_name


@pytest.mark.parametrize("data_type", [data_type for data_type in ir.DataType if data_type], ids=str)
def test_every_onnx_type_has_its_onnx_name(data_type):
    assert type_name(data_type.numpy()) == f"tensor({data_type.name.lower()})"


@pytest.mark.parametrize(("dtype", "expected"), [("U3", "tensor(string)"), (">f4", ">f4"), ("M8[s]", "datetime64[s]")])
def test_a_dtype_that_onnx_does_not_store(dtype, expected):
    assert type_name(np.dtype(dtype)) == expected
