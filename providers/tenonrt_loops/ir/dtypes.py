"""The element types of both IRs."""

from __future__ import annotations

import ml_dtypes
import numpy as np

BOOL = np.dtype(bool)
INT8 = np.dtype(np.int8)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)

FLOAT16_DTYPES = frozenset(map(np.dtype, (np.float16, ml_dtypes.bfloat16)))
"""Elements of these types are only moved, selected and cast. Arithmetic on them is done in float32."""
SUPPORTED_DTYPES = FLOAT16_DTYPES | frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))
