"""The schema of every version of every operator, in onnxruntime's form."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
import onnx
import onnx_ir as ir

from tenonrt._ops.declarations import resolve_alias
from tenonrt._ops.operator import Operator
from tenonrt._ops.subgraph import Subgraph
from tenonrt._ops.type_constraints import ANY_COUNT, FormalParameter
from tenonrt._plugins import registry

_OnnxSchema = onnx.defs.OpSchema
_INFINITE = ANY_COUNT - 1
_ATTRIBUTE_TYPE_NAMES = {
    bool: "INT",
    int: "INT",
    float: "FLOAT",
    str: "STRING",
    bytes: "STRING",
    np.ndarray: "TENSOR",
    Subgraph: "GRAPH",
}


@dataclass(frozen=True)
class OpSchema:
    AttrType = ir.AttributeType
    FormalParameterOption = _OnnxSchema.FormalParameterOption
    SupportType = _OnnxSchema.SupportType

    @dataclass(frozen=True)
    class Attribute:
        name: str
        description: str
        type: ir.AttributeType
        required: bool
        _default_value: bytes
        """An `AttributeProto`, which is empty if there is no default."""

        @property
        def default_value(self) -> onnx.AttributeProto:
            return onnx.AttributeProto.FromString(self._default_value)

    @dataclass(frozen=True)
    class FormalParameter:
        name: str
        description: str
        typeStr: str
        types: set[str]
        option: _OnnxSchema.FormalParameterOption
        isHomogeneous: bool

    @dataclass(frozen=True)
    class TypeConstraintParam:
        type_param_str: str
        allowed_type_strs: list[str]
        description: str

    name: str
    domain: str
    since_version: int
    doc: str
    file: str
    line: int
    min_input: int
    max_input: int
    min_output: int
    max_output: int
    attributes: Mapping[str, Attribute]
    inputs: Sequence[FormalParameter]
    outputs: Sequence[FormalParameter]
    type_constraints: Sequence[TypeConstraintParam]
    deprecated: bool = False
    has_type_and_shape_inference_function: bool = True
    support_level: _OnnxSchema.SupportType = _OnnxSchema.SupportType.COMMON

    @staticmethod
    def is_infinite(count: int) -> bool:
        return count == _INFINITE


def list_schemas() -> list[OpSchema]:
    operators = registry.get_registry().operators
    custom_operators = [operator for operator in operators if not onnx.defs.has(operator.op_type, operator.domain)]
    return [
        *map(_convert_onnx_schema, onnx.defs.get_all_schemas_with_history()),
        *map(_derive_schema, custom_operators),
    ]


def _convert_onnx_schema(schema: Any) -> OpSchema:
    fields = {name: getattr(schema, name) for name in OpSchema.__dataclass_fields__}
    fields["attributes"] = {name: _convert_onnx_attribute(attribute) for name, attribute in schema.attributes.items()}
    fields["inputs"] = list(map(_convert_onnx_parameter, schema.inputs))
    fields["outputs"] = list(map(_convert_onnx_parameter, schema.outputs))
    fields["type_constraints"] = [
        OpSchema.TypeConstraintParam(constraint.type_param_str, constraint.allowed_type_strs, constraint.description)
        for constraint in schema.type_constraints
    ]
    return OpSchema(**fields)


def _convert_onnx_attribute(attribute: Any) -> OpSchema.Attribute:
    attribute_type = ir.AttributeType(int(attribute.type))
    default = attribute.default_value.SerializeToString()
    return OpSchema.Attribute(attribute.name, attribute.description, attribute_type, attribute.required, default)


def _convert_onnx_parameter(formal: Any) -> OpSchema.FormalParameter:
    return OpSchema.FormalParameter(
        formal.name, formal.description, formal.type_str, formal.types, formal.option, formal.is_homogeneous
    )


def _derive_schema(operator: Operator) -> OpSchema:
    """Derives a schema from the signature of the operator's function."""
    declaration = operator.declaration
    fixed_input_count = len(declaration.inputs) - declaration.variadic_count
    fixed_inputs = declaration.inputs[:fixed_input_count]
    required_positions = [position for position, formal in enumerate(fixed_inputs, 1) if not formal.optional]
    max_output_count = min(declaration.output_counts[-1], _INFINITE)
    has_variadic_output = max_output_count == _INFINITE
    default_output_count = 1 if has_variadic_output else max_output_count
    outputs = declaration.outputs or [FormalParameter(f"output {index}", True) for index in range(default_output_count)]
    outputs = [outputs[0]._replace(optional=False), *outputs[1:]]
    constraints = {
        formal.type_variable: formal.allowed_types
        for formal in [*outputs, *declaration.inputs]
        if formal.type_variable and formal.allowed_types
    }
    code = getattr(inspect.unwrap(operator.function), "__code__", None)
    return OpSchema(
        name=operator.op_type,
        domain=operator.domain,
        since_version=operator.since,
        doc=inspect.getdoc(operator.function) or "",
        file=code.co_filename if code else "",
        line=code.co_firstlineno if code else 0,
        min_input=max(required_positions, default=0),
        max_input=declaration.input_counts[-1],
        min_output=declaration.output_counts.start,
        max_output=max_output_count,
        attributes={name: _derive_attribute(name, *declared) for name, declared in declaration.attributes.items()},
        inputs=[
            _derive_parameter(formal, is_variadic=index >= fixed_input_count)
            for index, formal in enumerate(declaration.inputs)
        ],
        outputs=[_derive_parameter(formal, is_variadic=has_variadic_output) for formal in outputs],
        type_constraints=[OpSchema.TypeConstraintParam(name, list(types), "") for name, types in constraints.items()],
    )


def _derive_parameter(formal: FormalParameter, *, is_variadic: bool) -> OpSchema.FormalParameter:
    options = _OnnxSchema.FormalParameterOption
    option = options.Optional if formal.optional else options.Single
    if is_variadic:
        option = options.Variadic
    type_string = formal.type_variable or " ".join(formal.allowed_types)
    is_homogeneous = bool(formal.type_variable)
    return OpSchema.FormalParameter(formal.name, "", type_string, set(formal.allowed_types), option, is_homogeneous)


def _derive_attribute(name: str, annotation: Any, default: Any) -> OpSchema.Attribute:
    is_required = default is inspect.Parameter.empty
    attribute_type = ir.AttributeType[_get_attribute_type_name(annotation)]
    if attribute_type == ir.AttributeType.FLOAT and type(default) is int:
        default = float(default)
    proto = onnx.AttributeProto()
    if isinstance(default, int | float | str | bytes) or (isinstance(default, list | tuple) and attribute_type):
        proto = onnx.helper.make_attribute(name, default, attr_type=attribute_type or None)
    return OpSchema.Attribute(name, "", attribute_type, is_required, proto.SerializeToString())


def _get_attribute_type_name(annotation: Any) -> str:
    annotation = resolve_alias(annotation)
    origin = get_origin(annotation) or annotation
    arguments = get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return _get_attribute_type_name(next(argument for argument in arguments if argument is not NoneType))
    if origin is Literal:
        return _get_attribute_type_name(type(arguments[0]))
    if origin in (Sequence, list, tuple) and arguments:
        element_name = _get_attribute_type_name(arguments[0])
        if element_name in _ATTRIBUTE_TYPE_NAMES.values():
            return f"{element_name}S"
    return _ATTRIBUTE_TYPE_NAMES.get(origin, "UNDEFINED")
