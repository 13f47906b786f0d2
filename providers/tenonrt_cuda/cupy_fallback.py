"""Runs operators that cannot be traced, such as scatters and FFTs, by calling their functions on CuPy."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from tenonrt import errors
from tenonrt.dims import evaluator
from tenonrt.plugin import Array, Call, Node, NumpyNamespace, TensorType, reduction_identity, type_name
from tenonrt_cuda.runtime.device import CudaDevice
from tenonrt_loops.ir.dtypes import SUPPORTED_DTYPES

_SUPPORTED_DOMAINS = ("", "ai.onnx.preview", "ai.onnx.preview.training", "com.microsoft")
"""Other operators may keep lookup tables in host memory, or call NumPy directly."""
_MAX_STATIC_VALUE_SIZE = 256
"""A shape rule may need the elements of an input of up to this size."""


class CupyNamespace(NumpyNamespace):
    """NumPy dispatches most functions of CuPy arrays to CuPy. These overrides cover those whose CuPy form differs."""

    def __init__(self, library: Any) -> None:
        self._library = library

    @property
    def library(self) -> Any:
        return self._library

    def constant(self, value: Any, dtype: Any) -> Array:
        on_device = isinstance(value, self._library.ndarray)
        return value.astype(dtype, copy=False) if on_device else self._library.asarray(np.asarray(value).astype(dtype))

    def map(self, function: str, *operands: Array) -> Array:
        if function == "erf":
            return import_module("cupyx.scipy.special").erf(*operands)
        return super().map(function, *operands)

    def as_strided(self, x: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
        return self._library.lib.stride_tricks.as_strided(x, tuple(shape), tuple(strides))

    def reduce(self, op: str, x: Array, axes: Sequence[int]) -> Array:
        if x.size == 0:
            reduced_axes = {axis % x.ndim for axis in axes}
            shape = [1 if axis in reduced_axes else size for axis, size in enumerate(x.shape)]
            return self._library.full(shape, reduction_identity(op, x.dtype), x.dtype)
        return getattr(x, op)(axis=tuple(axes), keepdims=True).astype(x.dtype, copy=False) if axes else x

    def accumulate(self, op: str, x: Array) -> Array:
        identity = self._library.full((1, *x.shape[1:]), reduction_identity(op, x.dtype), x.dtype)
        return getattr(self._library, f"cum{op}")(self._library.concatenate([identity, x]), 0, x.dtype)


def get_cupy_unsupported_reason(node: Node) -> str | None:
    if node.operator is None or node.operator.shape is None or node.domain not in _SUPPORTED_DOMAINS:
        return "its function is not known to work on CuPy"
    if node.op_type == "ImageDecoder":
        return "images are decoded on the host"
    if node.bodies:
        return "control flow runs on the host"
    has_data_dependent_shape = isinstance(node.inference_error, errors.Unknown) and _has_schema_determined_dtypes(node)
    if not node.typed or not (
        has_data_dependent_shape or all(isinstance(result, TensorType) for result in node.result_types)
    ):
        return node.untyped_reason
    for tensor in (*node.operand_types, *node.result_types):
        if isinstance(tensor, TensorType) and tensor.dtype not in SUPPORTED_DTYPES:
            return f"CuPy has no {type_name(tensor.dtype)}"
    return None


def _has_schema_determined_dtypes(node: Node) -> bool:
    """Whether the schema determines the output dtypes, for a node whose shape inference needs run-time data."""
    if node.schema is None:
        return False
    input_type_names = {parameter.type_str for parameter in node.schema.source.inputs}
    return all(
        parameter.type_str in input_type_names or parameter.types == {"tensor(int64)"}
        for parameter in node.schema.source.outputs
    )


class CupyNode:
    """Runs one node on CuPy. If CuPy fails and `allows_cpu_fallback`, the node runs on the host from then on."""

    def __init__(
        self,
        node: Node,
        device: CudaDevice,
        log: logging.Logger,
        output_index: int | None,
        *,
        allows_cpu_fallback: bool,
    ) -> None:
        """`output_index` is the index of the node's first output among the partition's outputs, if it is one."""
        self._output_index = output_index
        self._node = node
        self._device = device
        self._log = log
        self._allows_cpu_fallback = allows_cpu_fallback
        self._xp = CupyNamespace(device.driver.library)
        self._runs_on_host = False
        self._output_types = [tensor for tensor in node.output_types if tensor is not None]
        self._shape_evaluators = [evaluator(tensor.shape) for tensor in self._output_types]

    def __call__(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        node = self._node
        device = self._device
        if not self._runs_on_host:
            results = self._infer_output_types(inputs, call)
            try:
                with device.computing(), np.errstate(all="ignore"):
                    return node.apply(self._xp, inputs, results, in_place=self._output_index in call.in_place)
            except MemoryError:
                raise
            except Exception as error:
                device.synchronize()  # Raises an earlier kernel's failed check, which would be the root cause.
                if isinstance(error, errors.Error) or not self._allows_cpu_fallback:
                    with node.blamed():
                        raise
                outputs = self._run_on_host(inputs)
                self._runs_on_host = True
                self._log.warning("%s runs on the CPU, since CuPy could not compute it: %s", str(node), repr(error))
                return outputs
        return self._run_on_host(inputs)

    def _run_on_host(self, inputs: Sequence[Any]) -> list[Any]:
        device = self._device
        results = self._node.evaluate([None if x is None else device.download(x) for x in inputs])
        return [device.upload(np.asarray(result)) for result in results]

    def _infer_output_types(self, inputs: Sequence[Any], call: Call) -> Sequence[Any]:
        """Returns the planned types. Only data-dependent shapes are inferred here, which downloads small inputs."""
        if len(self._output_types) == len(self._node.outputs):
            return [
                TensorType(output_type.dtype, evaluate_shape(call.sizes))
                for output_type, evaluate_shape in zip(self._output_types, self._shape_evaluators)
            ]
        types = [None if x is None else self._get_input_type(x) for x in inputs]
        with self._node.blamed():
            return self._node.infer_types(types)

    def _get_input_type(self, x: Any) -> TensorType:
        static_value = self._device.download(x) if x.size <= _MAX_STATIC_VALUE_SIZE else None
        return TensorType(x.dtype, x.shape, static_value)
