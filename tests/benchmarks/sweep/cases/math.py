"""Elementwise operators, reductions, linear algebra, signals and random numbers."""

import numpy as np
from onnx import TensorProto

from tests.benchmarks.sweep.case import Case, make_contrib_case
from tests.benchmarks.sweep.operands import (
    as_initializer,
    draw_bytes,
    draw_floats,
    draw_integers,
    draw_mask,
    draw_sparse_matrix,
    draw_weights,
    feed,
    transform_operand,
)

_UNARY_OPERATORS = """Abs Acos Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid Hardmax IsInf
    IsNaN LeakyRelu LogSoftmax Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Tan Tanh
    com.microsoft.Gelu com.microsoft.QuickGelu com.microsoft.ScaledSiLU HardSwish"""
_BINARY_OPERATORS = "Add Sub Mul Max Min Mean Sum Equal Greater GreaterOrEqual Less LessOrEqual"
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


def list_cases(size):
    return [
        *_list_elementwise_cases(size),
        *_list_reduction_cases(size),
        *_list_linear_algebra_cases(size),
        *_list_signal_cases(size),
        *(case.replace(is_random=True).at_opset(21) for case in _list_random_cases(size)),
    ]


def _list_elementwise_cases(size):
    rows = size.rows
    positive = draw_floats(*size.rows_shape, low=1, high=4)
    mask = draw_mask(*size.rows_shape)
    integers = draw_integers(*size.rows_shape, low=1, high=1000, dtype=np.int32)
    bias = draw_weights(size.channels)
    return [
        *(Case(name, rows) for name in _UNARY_OPERATORS.split()),
        *(Case(name, positive) for name in ("Acosh", "Log", "Reciprocal", "Sqrt")),
        *(Case(name, rows, rows) for name in _BINARY_OPERATORS.split()),
        *(Case(name, mask, mask) for name in ("And", "Or", "Xor")),
        *(Case(name, integers, integers) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod")),
        *(Case(name, rows, alpha=0.5, beta=2.0).at_opset(9) for name in ("Affine", "ParametricSoftplus", "ScaledTanh")),
        *(make_contrib_case(name, rows, bias) for name in ("BiasGelu", "FastGelu")),
        Case("Div", rows, positive),
        Case("Pow", positive, rows),
        Case("Pow", rows, 2.0).replace(variant="square"),
        Case("Mod", rows, positive, fmod=1).replace(variant="float"),
        Case("Not", mask),
        Case("BitwiseNot", integers),
        Case("BitShift", draw_bytes(*size.rows_shape), np.uint8(4), direction="RIGHT"),
        Case("Clip", rows, 0.0, 0.5),
        Case("PRelu", size.image, draw_weights(size.channels, 1, 1)),
        Case("ThresholdedRelu", rows, alpha=0.5),
        Case("Scale", rows, scale=2.0).at_opset(9),
        Case("Where", mask, rows, rows),
        Case("Cast", positive, to=TensorProto.INT64),
        Case("Cast", rows, to=TensorProto.FLOAT16).replace(variant="float16"),
        Case("BitCast", rows, to=TensorProto.INT32).at_opset(26),
    ]


def _list_reduction_cases(size):
    near_one = draw_floats(*size.rows_shape, low=0.9, high=1.1)
    return [
        *(Case(f"Reduce{name}", near_one, [-1]) for name in _REDUCTIONS.split()),
        Case("ReduceMean", near_one, [1]).replace(variant="middle-axis"),
        *(Case(name, size.rows, axis=-1) for name in ("ArgMax", "ArgMin")),
        Case("TopK", size.rows, [3]).replace(output_count=2),
        Case("CumSum", size.rows, 1),
        Case("CumProd", near_one, 2).at_opset(26),
    ]


def _list_linear_algebra_cases(size):
    channels = size.channels
    matrix = draw_floats(size.pixels, channels)
    dense_layer = [matrix, draw_weights(channels, channels), draw_weights(channels)]
    heads = draw_floats(size.batch, size.hidden // 64, size.tokens, 64)
    well_conditioned = transform_operand(lambda x: x + 4 * np.eye(4, dtype=x.dtype), draw_floats(size.samples, 4, 4))
    int16_matrix = draw_integers(size.pixels, channels, dtype=np.int16)
    return [
        Case("MatMul", size.rows, draw_floats(size.batch, channels, channels)),
        Case("MatMul", size.rows, draw_weights(channels, channels)).replace(variant="weights"),
        Case("Gemm", *dense_layer, transB=1),
        Case("Einsum", heads, heads, equation="bhid,bhjd->bhij"),
        Case("Det", well_conditioned),
        make_contrib_case("Inverse", well_conditioned),
        make_contrib_case("FusedGemm", *dense_layer, activation="Relu"),
        *(make_contrib_case(name, heads, heads, transB=1, alpha=0.125) for name in ("FusedMatMul", "TransposeMatMul")),
        make_contrib_case("MatMulInteger16", int16_matrix, as_initializer(draw_integers(channels, 32, dtype=np.int16))),
        make_contrib_case("SparseToDenseMatMul", draw_sparse_matrix(size.pixels, channels), dense_layer[1]),
        make_contrib_case("CDist", draw_floats(size.samples, 32), draw_weights(channels, 32), metric="euclidean"),
        make_contrib_case("DynamicTimeWarping", draw_floats(size.tokens, size.hidden)),
    ]


def _list_signal_cases(size):
    length = size.hidden
    frames = draw_floats(size.tokens, length, 1)
    audio = draw_floats(size.batch, 160 * size.tokens + 400, 1)
    mel_parameters = [feed(value, np.int64) for value in (length // 8, length, 16000)]
    return [
        Case("DFT", frames, None, 1, onesided=1),
        Case("DFT", draw_floats(size.tokens, length, 2), None, 1, inverse=1).replace(variant="inverse"),
        Case("STFT", audio, 160, np.hanning(400), 400),
        Case("STFT", audio, 128, np.hanning(512), 512).replace(variant="power-of-two"),
        *(Case(f"{name}Window", feed(length, np.int64)) for name in ("Blackman", "Hamming", "Hann")),
        Case("MelWeightMatrix", *mel_parameters, 0.0, 8000.0),
    ]


def _list_random_cases(size):
    return [
        *(Case(name, shape=size.rows_shape) for name in ("RandomNormal", "RandomUniform")),
        *(Case(name, size.rows) for name in ("RandomNormalLike", "RandomUniformLike")),
        Case("Multinomial", draw_floats(size.batch, 8 * size.pixels)),
    ]
