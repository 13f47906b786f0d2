"""Converts onnx-ir's types. It is apart from `containers` so that running a plan imports neither onnx nor onnx-ir."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tenonrt._shapes.containers import ContainerType, MapType, OptionalType, SequenceType
from tenonrt._shapes.types import DType

MAP_DOMAIN = "tenonrt.map"
"""onnx-ir has no map type, so a graph holds one as an opaque type of this domain, named by its protobuf in hex."""


def from_ir(ir_type: Any) -> DType | ContainerType | None:
    """Converts an onnx-ir type. Returns None if it is absent or undefined."""
    if isinstance(ir_type, ir.SequenceType):
        return SequenceType(from_ir(ir_type.elem_type))
    if isinstance(ir_type, ir.OptionalType):
        return OptionalType(from_ir(ir_type.elem_type))
    if isinstance(ir_type, ir.OpaqueType) and ir_type.domain == MAP_DOMAIN:
        map_proto = onnx.TypeProto.Map.FromString(bytes.fromhex(ir_type.name or ""))
        value_type = ir.serde.deserialize_type_proto_for_type(map_proto.value_type)
        key_type = ir.TensorType(ir.DataType(map_proto.key_type))
        return MapType(from_ir(key_type), from_ir(value_type))  # type: ignore[arg-type]
    if isinstance(ir_type, ir.TensorType | ir.SparseTensorType) and ir_type.dtype != ir.DataType.UNDEFINED:
        return np.dtype(ir_type.dtype.numpy())
    return None
