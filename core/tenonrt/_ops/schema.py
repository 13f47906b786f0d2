"""onnx's operator schemas: a node's attributes with their defaults, its arity and its type constraints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tenonrt._ops.operator import Operator, accepts_any_keyword, get_parameter_names
from tenonrt._ops.type_constraints import FormalParameter, NodeSignature
from tenonrt._shapes.containers import ValueType, spell
from tenonrt.errors import InvalidArgument

OLDEST_OPSET = 7
_MAX_CACHED_VARIADIC_INPUTS = 4


def get_attribute_value(attribute: ir.Attr) -> Any:
    return attribute.value.numpy() if attribute.type == ir.AttributeType.TENSOR else attribute.value


class Schema(NodeSignature):
    """A Python copy of an `OpSchema`, since every access to the original calls into C++."""

    def __init__(self, source: onnx.defs.OpSchema) -> None:
        self.source = source
        self.since = source.since_version
        self.body_versions: list[int] = source.all_function_opset_versions  # type: ignore[attr-defined]
        """The opset versions for which the schema has a function body."""

        attributes = source.attributes
        self._attribute_types = {name: int(attribute.type) for name, attribute in attributes.items()}  # type: ignore[call-overload]
        self._required_attributes = [name for name, attribute in attributes.items() if attribute.required]
        self.default_attributes = {
            name: ir.serde.deserialize_attribute(attribute.default_value)
            for name, attribute in attributes.items()
            if attribute.default_value.name
        }
        self.defaults: dict[str, Any] = dict.fromkeys(attributes)
        """The default value of every attribute, or None if it has no default."""
        self.defaults.update((name, get_attribute_value(default)) for name, default in self.default_attributes.items())

        self.input_counts = range(source.min_input, source.max_input + 1)
        self.output_counts = range(source.min_output, source.max_output + 1)
        self.inputs = [_convert_parameter(parameter) for parameter in source.inputs]
        self.variadic_count = 1 if source.max_input > len(self.inputs) else 0
        self._type_check_cache: dict[tuple[str, ...], dict[str, str]] = {}

    def has_attribute(self, name: str) -> bool:
        return name in self._attribute_types

    def check_node(
        self, inputs: Sequence[object], output_count: int, attributes: Mapping[str, tuple[ir.Attr, Any]]
    ) -> None:
        self.check_arity(inputs, output_count)
        self._check_attributes(attributes)

    def find_unknown_attributes(self, operator: Operator, attributes: Mapping[str, Any]) -> list[str]:
        """Returns the non-default `attributes` that are newer than `operator`, and that it would ignore."""
        return [
            name
            for name in _find_ignored_attributes(self, operator)
            if attributes[name] is not self.defaults[name] and not np.array_equal(attributes[name], self.defaults[name])
        ]

    def check_types(self, types: Sequence[ValueType | None]) -> dict[str, str]:
        """A schema's constraints do not involve shapes, so the result is cached by the type names."""
        key = tuple(map(spell, types))
        type_bindings = self._type_check_cache.get(key)
        if type_bindings is None:
            type_bindings = super().check_types(types)
            if len(types) <= len(self.inputs) + _MAX_CACHED_VARIADIC_INPUTS:
                self._type_check_cache[key] = type_bindings
        return type_bindings

    def _check_attributes(self, attributes: Mapping[str, tuple[ir.Attr, Any]]) -> None:
        for name, (attribute, _) in attributes.items():
            if not self.has_attribute(name):
                raise InvalidArgument(f"it has no attribute {name!r}; it takes {sorted(self._attribute_types)}")
            if attribute.type != self._attribute_types[name]:
                expected = ir.AttributeType(self._attribute_types[name]).name
                raise InvalidArgument(f"its attribute {name!r} is {attribute.type.name}, but must be {expected}")
        for name in self._required_attributes:
            if name not in attributes:
                raise InvalidArgument(f"its attribute {name!r} is required")


def _convert_parameter(parameter: onnx.defs.OpSchema.FormalParameter) -> FormalParameter:
    is_optional = parameter.option == onnx.defs.OpSchema.FormalParameterOption.Optional
    type_variable = parameter.type_str if parameter.is_homogeneous else None
    return FormalParameter(parameter.name, is_optional, type_variable, parameter.types)


@cache
def _find_ignored_attributes(schema: Schema, operator: Operator) -> list[str]:
    """Returns the attributes of `schema` that `operator` does not take, and that its own opset's schema lacks."""
    functions = [function for function in (operator.function, operator.shape) if function]
    if operator.prepare or any(map(accepts_any_keyword, functions)):
        return []
    parameter_names = set[str]().union(*map(get_parameter_names, functions))
    unused = [name for name in schema.defaults if name not in parameter_names]
    if not unused:
        return []
    original_schema = find_schema(operator.domain, operator.op_type, operator.since)
    return [name for name in unused if name not in original_schema.defaults] if original_schema else []


@cache
def find_schema(domain: str, op_type: str, version: int) -> Schema | None:
    """Returns the schema at opset `version`, or else the earliest: real files use operators newer than their opset."""
    if not onnx.defs.has(op_type, domain):
        return None
    version = max(1, min(version, onnx.defs.get_schema(op_type, domain).since_version))
    while not onnx.defs.has(op_type, version, domain):
        version += 1
    return Schema(onnx.defs.get_schema(op_type, version, domain))
