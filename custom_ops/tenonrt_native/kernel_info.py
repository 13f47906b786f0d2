"""The API functions for `OrtKernelInfo`, through which a library queries a node when it creates its kernel."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from ctypes import c_float, c_int, c_int64, c_size_t
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from tenonrt import errors
from tenonrt.plugin import DType, Node, TensorType
from tenonrt_native.ffi import CInt, HandleOwner, api_function, create_handle, dereference, write_sized
from tenonrt_native.tensors import Tensor, TensorInfo, TypeInfo, encode_string, to_element_type

_LOGGER = logging.getLogger("tenonrt")
_LOGGER_HANDLE = create_handle(_LOGGER)
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


def get_constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None or value.is_graph_input() else value.const_value


class _ValueInfo(NamedTuple):
    name: str
    tensor_info: TensorInfo


class KernelInfo(HandleOwner):
    """References no graph value, since its handle would then keep the whole session alive."""

    def __init__(
        self, node: Node, input_types: Sequence[TensorType | None], output_dtypes: Sequence[DType], since_version: int
    ) -> None:
        super().__init__()
        self.name = node.source.name or ""
        self.domain = node.domain
        self.op_type = node.op_type
        self.since_version = since_version
        self.attributes = {
            name.encode(): (attribute.type, node.attributes[name])
            for name, (attribute, _) in node.raw_attributes.items()
            if name not in node.bodies
        }
        self.constants = [get_constant_tensor(value) for value in node.inputs]
        self.inputs = [
            _describe_value(value, tensor.dtype, tensor.ndim) if tensor else _describe_value(value, None, None)
            for value, tensor in zip(node.inputs, input_types)
        ]
        self.outputs = [_describe_value(value, dtype, None) for value, dtype in zip(node.outputs, output_dtypes)]

    def get_attribute(self, name: bytes, expected_type: ir.AttributeType) -> Any:
        if name not in self.attributes:
            raise errors.Fail(f"the node has no attribute {name.decode(errors='replace')!r}")
        actual_type, value = self.attributes[name]
        if actual_type != expected_type:
            raise errors.Fail(
                f"the attribute {name.decode()!r} is {actual_type.name}, but must be {expected_type.name}"
            )
        return value


def _describe_value(value: ir.Value | None, dtype: DType | None, rank: int | None) -> _ValueInfo:
    """One kernel serves all input shapes, so only the dims that the model declares are reported."""
    if value is None or value.shape is None:
        shape = [-1] * (rank or 0)
    else:
        shape = [dim if isinstance(dim, int) else -1 for dim in value.shape]
    element_type = 0 if dtype is None else to_element_type(dtype)
    return _ValueInfo((value and value.name) or "", TensorInfo(element_type, shape))


def _get_item(items: Sequence[Any], index: int) -> Any:
    if index >= len(items):
        raise errors.InvalidArgument(f"index {index} is outside the node's {len(items)} values")
    return items[index]


def _write_string(out_address: int, size_address: int, text: str | bytes) -> None:
    write_sized(out_address, size_address, encode_string(text) + b"\0")


@api_function("KernelInfoGetAttribute_float", out_type=c_float)
def _get_float_attribute(info: KernelInfo, name: bytes) -> float:
    return info.get_attribute(name, ir.AttributeType.FLOAT)


@api_function("KernelInfoGetAttribute_int64", out_type=c_int64)
def _get_int_attribute(info: KernelInfo, name: bytes) -> int:
    return info.get_attribute(name, ir.AttributeType.INT)


@api_function("KernelInfoGetAttribute_string")
def _get_string_attribute(info: KernelInfo, name: bytes, out_address: int, size_address: int) -> None:
    _write_string(out_address, size_address, info.get_attribute(name, ir.AttributeType.STRING))


@api_function("KernelInfoGetAttributeArray_float")
def _get_floats_attribute(info: KernelInfo, name: bytes, out_address: int, size_address: int) -> None:
    write_sized(
        out_address, size_address, np.array(info.get_attribute(name, ir.AttributeType.FLOATS), np.float32).tobytes(), 4
    )


@api_function("KernelInfoGetAttributeArray_int64")
def _get_ints_attribute(info: KernelInfo, name: bytes, out_address: int, size_address: int) -> None:
    write_sized(
        out_address, size_address, np.array(info.get_attribute(name, ir.AttributeType.INTS), np.int64).tobytes(), 8
    )


@api_function("KernelInfoGetAttribute_tensor", out_type=c_size_t)
def _get_tensor_attribute(info: KernelInfo, name: bytes, allocator: int) -> int:
    return create_handle(Tensor(info.get_attribute(name, ir.AttributeType.TENSOR).copy()))


@api_function("KernelInfoGetConstantInput_tensor", out_type=c_size_t)
def _get_constant_input(info: KernelInfo, index: int, is_constant_address: int) -> int:
    constant = _get_item(info.constants, index)
    dereference(c_int, is_constant_address).value = constant is not None
    return 0 if constant is None else info.get_child_handle(index, lambda: Tensor(constant.numpy()))


@api_function("CopyKernelInfo", out_type=c_size_t)
def _copy_kernel_info(info: KernelInfo) -> int:
    return create_handle(info)


@api_function("KernelInfo_GetInputCount", out_type=c_size_t)
def _get_input_count(info: KernelInfo) -> int:
    return len(info.inputs)


@api_function("KernelInfo_GetOutputCount", out_type=c_size_t)
def _get_output_count(info: KernelInfo) -> int:
    return len(info.outputs)


@api_function("KernelInfo_GetInputName")
def _get_input_name(info: KernelInfo, index: int, out_address: int, size_address: int) -> None:
    _write_string(out_address, size_address, _get_item(info.inputs, index).name)


@api_function("KernelInfo_GetOutputName")
def _get_output_name(info: KernelInfo, index: int, out_address: int, size_address: int) -> None:
    _write_string(out_address, size_address, _get_item(info.outputs, index).name)


@api_function("KernelInfo_GetInputTypeInfo", out_type=c_size_t)
def _get_input_type(info: KernelInfo, index: int) -> int:
    return create_handle(TypeInfo(_get_item(info.inputs, index).tensor_info))


@api_function("KernelInfo_GetOutputTypeInfo", out_type=c_size_t)
def _get_output_type(info: KernelInfo, index: int) -> int:
    return create_handle(TypeInfo(_get_item(info.outputs, index).tensor_info))


@api_function("KernelInfo_GetNodeName")
def _get_node_name(info: KernelInfo, out_address: int, size_address: int) -> None:
    _write_string(out_address, size_address, info.name)


@api_function("KernelInfo_GetOperatorDomain")
def _get_domain(info: KernelInfo, out_address: int, size_address: int) -> None:
    _write_string(out_address, size_address, info.domain)


@api_function("KernelInfo_GetOperatorType")
def _get_op_type(info: KernelInfo, out_address: int, size_address: int) -> None:
    _write_string(out_address, size_address, info.op_type)


@api_function("KernelInfo_GetOperatorSinceVersion", out_type=c_int)
def _get_since_version(info: KernelInfo) -> int:
    return info.since_version


@api_function("KernelInfo_GetLogger", "KernelContext_GetLogger", out_type=c_size_t)
def _get_logger(owner: int) -> int:
    return _LOGGER_HANDLE


@api_function("Logger_LogMessage")
def _log_message(logger: logging.Logger, severity: CInt, message: bytes) -> None:
    logger.log(_get_item(_LEVELS, severity), "%s", (message or b"").decode(errors="replace"))


@api_function("Logger_GetLoggingSeverityLevel", out_type=c_int)
def _get_severity_level(logger: logging.Logger) -> int:
    """The lowest severity that `logger` emits. Fatal messages are always emitted."""
    disabled_levels = [level for level in _LEVELS[:-1] if not logger.isEnabledFor(level)]
    return len(disabled_levels)
