"""DLPack for host arrays, with the element types that NumPy's own exchange refuses, such as bfloat16."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

HOST_DEVICE_TYPES = (1, 3)
"""DLPack's device types for ordinary and for page-locked memory."""
_UNSIGNED = 1
_LOW_PRECISION_FLOATS = {
    4: "bfloat16",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
"""By DLPack's type code, the name in `ml_dtypes`, which is slow to import."""
_CODES = {name: code for code, name in _LOW_PRECISION_FLOATS.items()}
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class CapsuleExporter:
    """Wraps a bare capsule in the `__dlpack__` protocol."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **request: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        header = _get_header(self._capsule)
        return header.device_type, header.device_id


class _UnsignedExporter:
    """Exports a low-precision float as an unsigned integer, which NumPy accepts."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.dtype: np.dtype[Any] | None = None
        self.versioned = False

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self._source.__dlpack__(**request)
        header = _get_header(capsule)
        self.versioned = _get_capsule_name(capsule).endswith(b"versioned")
        if header.code in _LOW_PRECISION_FLOATS:
            import ml_dtypes

            self.dtype = np.dtype(getattr(ml_dtypes, _LOW_PRECISION_FLOATS[header.code]))
            header.code = _UNSIGNED
        return capsule


def to_array(source: Any) -> NDArray[Any]:
    """A view of anything in host memory that has `__dlpack__`."""
    exporter = _UnsignedExporter(source)
    array = np.from_dlpack(exporter)
    if not exporter.versioned:  # It has no read-only flag, so NumPy assumes read-only.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return array if exporter.dtype is None else array.view(exporter.dtype)


def to_capsule(array: NDArray[Any], **request: Any) -> Any:
    code = _CODES.get(array.dtype.type.__name__)
    if code is None:
        return array.__dlpack__(**request)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**request)
    _get_header(capsule).code = code
    return capsule


def _get_header(capsule: Any) -> _Header:
    name = _get_capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        raise BufferError("the capsule holds no DLPack tensor, or has been used already")
    return _Header.from_address(_get_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])
