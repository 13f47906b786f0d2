"""Wraps a library's custom ops as an ordinary operator, which creates a kernel for each node."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from tenonrt import errors
from tenonrt.plugin import Array, DType, Namespace, Node, Operator, TensorType, from_ir, operator
from tenonrt_native.api_table import API
from tenonrt_native.custom_op import CustomOp
from tenonrt_native.ffi import call_for_status, call_native, create_handle, release_handle
from tenonrt_native.kernel_context import KernelContext
from tenonrt_native.kernel_info import KernelInfo, get_constant_tensor


class Kernel:
    """Several threads may call `compute` concurrently, as in onnxruntime."""

    def __init__(self, custom_op: CustomOp, info: KernelInfo, output_dtypes: Sequence[DType]) -> None:
        self._methods = custom_op.methods
        self._output_dtypes = output_dtypes
        info_handle = create_handle(info)  # Kernels may keep this handle, and query it while they compute.
        kernel = ctypes.c_size_t()
        try:
            if "KernelCompute" in self._methods:
                kernel.value = call_native(self._methods["CreateKernel"], custom_op.address, API, info_handle)
            else:
                create_v2 = self._methods["CreateKernelV2"]
                call_for_status(create_v2, custom_op.address, API, info_handle, ctypes.addressof(kernel))
        except BaseException:
            release_handle(info_handle)
            raise
        self._address = kernel.value
        finalizer = weakref.finalize(
            self, _destroy_kernel, self._methods.get("KernelDestroy"), kernel.value, info_handle
        )
        finalizer.atexit = False

    def compute(self, inputs: Sequence[Array | None], is_output_required: Sequence[bool]) -> tuple[Array, ...]:
        context = KernelContext(inputs, self._output_dtypes)
        handle = create_handle(context)
        try:
            if "KernelCompute" in self._methods:
                call_native(self._methods["KernelCompute"], self._address, handle)
            else:
                call_for_status(self._methods["KernelComputeV2"], self._address, handle)
        finally:
            release_handle(handle)
            context.close()
        outputs = context.outputs
        for index, is_required in enumerate(is_output_required):
            if is_required and index not in outputs:
                raise errors.Fail(f"its kernel did not produce output {index}")
        return tuple(
            outputs[index].numpy() if index in outputs else np.empty(0, dtype)
            for index, dtype in enumerate(self._output_dtypes)
        )


def _destroy_kernel(destructor: int | None, kernel_address: int, info_handle: int) -> None:
    if destructor:
        call_native(destructor, kernel_address)
    release_handle(info_handle)


def _get_declared_dtype(value: Value) -> DType | None:
    declared_type = from_ir(value.type)
    return declared_type if isinstance(declared_type, np.dtype) else None


def _create_kernel(overloads: Sequence[CustomOp], node: Node, inputs: Sequence[TensorType | None]) -> Kernel:
    """Uses the latest of `overloads` that accepts the node's version and `inputs`."""
    cpu_overloads = [custom_op for custom_op in overloads if custom_op.provider == "CPUExecutionProvider"]
    if not cpu_overloads:
        raise errors.NotImplemented(f"its kernels are for {overloads[0].provider}, but only those for the CPU can run")
    declared_dtypes = [_get_declared_dtype(value) for value in node.outputs]
    mismatches = []
    for custom_op in sorted(cpu_overloads, key=lambda custom_op: -custom_op.start_version):
        if not custom_op.start_version <= node.version <= custom_op.end_version:
            mismatches.append(
                f"its version is {node.version}, but must be {custom_op.start_version} to {custom_op.end_version}"
            )
            continue
        try:
            output_dtypes = custom_op.infer_output_dtypes(inputs, declared_dtypes)
        except errors.InvalidArgument as error:
            mismatches.append(str(error))
        else:
            return Kernel(custom_op, KernelInfo(node, inputs, output_dtypes, custom_op.start_version), output_dtypes)
    raise errors.InvalidArgument("; or ".join(dict.fromkeys(mismatches)))


def create_operator(domain: str, overloads: Sequence[CustomOp]) -> Operator:
    """A native kernel is opaque, so its node is never constant-folded and is followed by a graph break."""

    def get_kernel(node: Node, inputs: Sequence[Any]) -> Kernel:
        constants = [value for value in node.inputs if get_constant_tensor(value) is not None]
        key = (*(getattr(x, "dtype", x) for x in inputs), *constants)
        return node.prepared.get(key) or node.prepared.setdefault(key, _create_kernel(overloads, node, inputs))

    def infer_shape(*inputs: Any | None, node: Node) -> list[None]:
        get_kernel(node, inputs)  # Reports an invalid node when the session is created.
        return [None] * len(node.outputs)

    def compute(xp: Namespace, *inputs: Any | None, node: Node, **attributes: Any) -> tuple[Array, ...]:
        return get_kernel(node, inputs).compute(inputs, [bool(value.name) for value in node.outputs])

    since = min(custom_op.start_version for custom_op in overloads)
    register = operator(
        overloads[0].op_type,
        domain=domain,
        since=since,
        shape=infer_shape,
        prepare=lambda _: {},
        arithmetic=False,
        pure=False,
    )
    return register(compute)
