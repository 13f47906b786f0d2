"""Bindings to cuBLASLt. Its matrices are column-major, so it computes `y.T = right.T @ left.T`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublas
from nvmath.bindings import cublasLt as lt

from tenonrt_cuda.libraries.problem import (
    MAX_CANDIDATES,
    MAX_SCRATCH_BYTES,
    Algorithm,
    AlgorithmCandidates,
    Precision,
    TensorLayout,
)

_TYPE_SUFFIXES = {
    "float16": "16F",
    "bfloat16": "16BF",
    "float32": "32F",
    "float64": "64F",
    "int8": "8I",
    "int32": "32I",
}
_ACCUMULATOR_TYPES = {"float64": "float64", "int8": "int32"}
_UNSUPPORTED_STATUSES = (7, 15)
"""INVALID_VALUE and NOT_SUPPORTED: cuBLASLt does not support the problem, so the fallback kernels run."""
_VECTOR_BYTES = 16


class CublasLt:
    def __init__(self) -> None:
        self._handle = lt.create()
        self._version = f"cuBLASLt {lt.get_version()}"

    def list_gemms(
        self, layouts: Mapping[str, TensorLayout], precision: Precision, *, scale: float, activation: str | None
    ) -> AlgorithmCandidates:
        """`activation` is "RELU", "GELU" or None."""
        if "bias" in layouts and layouts["bias"].alignment < _VECTOR_BYTES:  # No preference attribute covers the bias.
            return AlgorithmCandidates(self._version, [])
        gemm = _GemmDescriptor(self._handle, layouts, precision, scale, activation)
        builders: list[Callable[[], Algorithm | None]] = [
            partial(gemm.build_algorithm, index) for index in range(gemm.query_heuristics())
        ]
        return AlgorithmCandidates(self._version, builders)


class _GemmDescriptor:
    def __init__(
        self,
        handle: int,
        layouts: Mapping[str, TensorLayout],
        precision: Precision,
        scale: float,
        activation: str | None,
    ) -> None:
        self._handle = handle
        self._layouts = layouts
        self._roles = ["right", "left", "residual" if "residual" in layouts else "y", "y"]
        dtype = layouts["left"].dtype
        compute_dtype = np.dtype(_ACCUMULATOR_TYPES.get(dtype.name, "float32"))
        self._alpha = np.array(scale, compute_dtype)
        self._beta = np.array("residual" in layouts, compute_dtype)
        compute_type = f"COMPUTE_{_TYPE_SUFFIXES[compute_dtype.name]}"
        if precision.tf32 and dtype == np.float32:
            compute_type += "_FAST_TF32"
        self._operation = self._register_finalizer(
            lt.matmul_desc_create(cublas.ComputeType[compute_type], _to_cuda_data_type(compute_dtype)),
            lt.matmul_desc_destroy,
        )
        epilogue = "_".join(filter(None, [activation, "BIAS" if "bias" in layouts else None]))
        self._set_operation_attribute("EPILOGUE", lt.Epilogue[epilogue or "DEFAULT"])
        for name, role in (("TRANSA", "right"), ("TRANSB", "left")):
            self._set_operation_attribute(name, cublas.Operation["N" if _is_row_major(layouts[role]) else "T"])
        self._matrices = [self._create_matrix_layout(layouts[role]) for role in self._roles]
        self._heuristics = np.zeros(MAX_CANDIDATES, lt.matmul_heuristic_result_dtype)

    def query_heuristics(self) -> int:
        """Returns the number of algorithms."""
        preference = self._register_finalizer(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        # Split-K partial sums must use the compute type, never the dtype of a 16-bit output.
        preferences = {
            "MAX_WORKSPACE_BYTES": MAX_SCRATCH_BYTES,
            "REDUCTION_SCHEME_MASK": lt.ReductionScheme.COMPUTE_TYPE,
        }
        for letter, role in zip("ABCD", self._roles):
            preferences[f"MIN_ALIGNMENT_{letter}_BYTES"] = _get_batch_alignment(self._layouts[role])
        for name, value in preferences.items():
            _set_attribute("matmul_preference", preference, lt.MatmulPreferenceAttribute[name], value)
        algorithm_count = np.zeros(1, np.int32)
        try:
            lt.matmul_algo_get_heuristic(
                self._handle,
                self._operation,
                *self._matrices,
                preference,
                MAX_CANDIDATES,
                self._heuristics.ctypes.data,
                algorithm_count.ctypes.data,
            )
        except lt.cuBLASLtError as error:
            if error.status not in _UNSUPPORTED_STATUSES:
                raise
        return int(algorithm_count[0])

    def build_algorithm(self, index: int) -> Algorithm | None:
        heuristic = self._heuristics[index : index + 1]
        if heuristic["state"][0]:
            return None
        scratch_bytes = int(heuristic["workspace_size"][0])
        return Algorithm(scratch_bytes, partial(self._execute, heuristic.ctypes.data, scratch_bytes))

    def _execute(
        self, algorithm: int, scratch_bytes: int, addresses: Mapping[str, int], scratch: int, stream: int
    ) -> None:
        """`algorithm` is the address of a heuristic result, whose first member is the algorithm."""
        if "bias" in addresses:
            self._set_operation_attribute("BIAS_POINTER", addresses["bias"])
        a, b, c, d = zip((addresses[role] for role in self._roles), self._matrices)
        operands = self._alpha.ctypes.data, *a, *b, self._beta.ctypes.data, *c, *d
        lt.matmul(self._handle, self._operation, *operands, algorithm, scratch, scratch_bytes, stream)

    def _create_matrix_layout(self, layout: TensorLayout) -> int:
        batch_size, row_count, column_count = layout.shape
        batch_stride, row_stride, column_stride = layout.strides
        if _is_row_major(layout):
            column_major_dims = column_count, row_count, row_stride
        else:
            column_major_dims = row_count, column_count, column_stride
        matrix = lt.matrix_layout_create(_to_cuda_data_type(layout.dtype), *column_major_dims)
        self._register_finalizer(matrix, lt.matrix_layout_destroy)
        if batch_size > 1:
            _set_attribute("matrix_layout", matrix, lt.MatrixLayoutAttribute.BATCH_COUNT, batch_size)
            _set_attribute("matrix_layout", matrix, lt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET, batch_stride)
        return matrix

    def _set_operation_attribute(self, name: str, value: int) -> None:
        _set_attribute("matmul_desc", self._operation, lt.MatmulDescAttribute[name], value)

    def _register_finalizer(self, descriptor: int, destroy: Any) -> int:
        weakref.finalize(self, destroy, descriptor)
        return descriptor


def _set_attribute(descriptor_type: str, descriptor: int, attribute: int, value: int) -> None:
    storage = np.array(int(value), getattr(lt, f"get_{descriptor_type}_attribute_dtype")(attribute))
    getattr(lt, f"{descriptor_type}_set_attribute")(descriptor, attribute, storage.ctypes.data, storage.nbytes)


def _to_cuda_data_type(dtype: Any) -> int:
    return CudaDataType[f"CUDA_R_{_TYPE_SUFFIXES[dtype.name]}"]


def _is_row_major(layout: TensorLayout) -> bool:
    return layout.strides[2] == 1 and layout.strides[1] >= layout.shape[2]


def _get_batch_alignment(layout: TensorLayout) -> int:
    """Returns the alignment in bytes of the least aligned matrix in the batch."""
    batch_stride_bytes = layout.strides[0] * layout.dtype.itemsize if layout.shape[0] > 1 else 0
    address_bits = layout.alignment | batch_stride_bytes
    return address_bits & -address_bits
