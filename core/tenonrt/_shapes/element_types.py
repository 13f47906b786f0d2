"""ONNX's element type codes. onnx-ir has the same table, and is imported only for types that NumPy lacks."""

from __future__ import annotations

import numpy as np

from tenonrt._shapes.types import DType

_NUMPY_TYPES = {
    1: np.float32,
    2: np.uint8,
    3: np.int8,
    4: np.uint16,
    5: np.int16,
    6: np.int32,
    7: np.int64,
    9: np.bool_,
    10: np.float16,
    11: np.float64,
    12: np.uint32,
    13: np.uint64,
}
_DTYPES: dict[int, DType] = {code: np.dtype(numpy_type) for code, numpy_type in _NUMPY_TYPES.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def get_dtype(code: int) -> DType:
    """Raises `ValueError` or `TypeError` if `code` is not that of a type."""
    if code in _DTYPES:
        return _DTYPES[code]
    import onnx_ir as ir

    return ir.DataType(code).numpy()


def get_type_code(dtype: DType) -> int:
    """Raises `TypeError` if ONNX has no such type."""
    if dtype in _CODES:
        return _CODES[dtype]
    import onnx_ir as ir

    return int(ir.DataType.from_numpy(dtype))


def get_bit_width(dtype: DType) -> int:
    """Returns the bits of one element in a model file. Raises `TypeError` if ONNX has no such type."""
    if dtype in _CODES:
        return 8 * dtype.itemsize
    import onnx_ir as ir

    return ir.DataType.from_numpy(dtype).bitwidth
