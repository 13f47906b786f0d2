"""The text that the IR builder writes, and the errors that LLVM's parser and verifier would miss."""

import ctypes

import numpy as np
import pytest

from tenonrt_cpu.llvm import ir
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.machine import get_host_machine, link_object
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT32, FLOAT64, INT32, INT64


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("lanes", [1, 4])
def test_float_constants_keep_their_bits(dtype, lanes):
    numbers = [0.0, -0.0, 0.1, 1e-45, 5e-324, -3.4e38, np.inf, -np.inf, np.nan]
    module = ir.Module()
    builder = FunctionBuilder(module, "store_constants", 1)
    output = Pointer.from_address(builder.arguments[0], dtype)
    for index, number in enumerate(numbers):
        output[index * lanes] = builder.constant(number, dtype, lanes)
    builder.emit_return(0)
    library = link_object(get_host_machine().compile(module), "store_constants")
    actual = np.ones(len(numbers) * lanes, dtype)
    ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library["store_constants"])(actual.ctypes.data)
    assert actual.tobytes() == np.repeat(np.array(numbers, dtype), lanes).tobytes()


def test_a_literal_operand_of_another_type_is_rejected():
    builder = FunctionBuilder(ir.Module(), "kernel", 1)
    with pytest.raises(TypeError, match="different types: i64 and i32"):
        builder.ir_builder.binary("add", builder.arguments[0].raw, builder.constant(1, INT32).raw)


def test_a_call_must_match_the_declaration():
    builder = FunctionBuilder(ir.Module(), "kernel", 0)
    builder.call("free", builder.constant(0, INT64))
    with pytest.raises(TypeError, match=r"@free takes \(i64\), but the arguments are \(i32\)"):
        builder.call("free", builder.constant(0, INT32))


def test_function_names_are_unique():
    module = ir.Module()
    FunctionBuilder(module, "kernel", 0)
    with pytest.raises(ValueError, match="already has a function named 'kernel'"):
        FunctionBuilder(module, "kernel", 0)
