"""Dtype attributes, and conversions that several operator families share."""

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from tenonrt.plugin import Array, DType, InvalidArgument, Namespace, TensorType, require_choice


def get_dtype(code: int) -> DType:
    """Returns the dtype for the `TensorProto.DataType` value `code`."""
    try:
        return ir.DataType(code).numpy()
    except (ValueError, TypeError):
        raise InvalidArgument(f"{code} is not the number of an ONNX type") from None


def get_float_dtype(attribute_name: str, code: int) -> DType:
    """Like `get_dtype`, but requires a floating-point type of at least 16 bits."""
    require_choice(attribute_name, get_dtype(code).name, ["float16", "bfloat16", "float32", "float64"])
    return get_dtype(code)


def to_float(xp: Namespace, x: Array, dtype: DTypeLike = np.float64) -> Array:
    """Casts an integer `x` to `dtype`. A floating-point `x` is returned unchanged."""
    return x if x.dtype.kind == "f" else xp.cast(x, dtype)


def make_zero(xp: Namespace, dtype: DType) -> Array:
    return xp.constant("" if dtype.kind == "O" else 0, dtype)


def infer_shape_with_dtype(x: TensorType, *, dtype: int | None) -> TensorType:
    """Returns the type of `x`, with the dtype replaced if the `dtype` attribute is set."""
    return TensorType(x.dtype if dtype is None else get_dtype(dtype), x.shape)
