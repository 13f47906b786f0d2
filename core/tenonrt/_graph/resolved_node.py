"""A graph node resolved to its schema and its operator, and the calls of that operator's functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from tenonrt import errors
from tenonrt._graph.scope import Scope
from tenonrt._graph.subgraph import Body, BoundSubgraph, ValueTypes
from tenonrt._ops import diagnostics
from tenonrt._ops.declarations import Declaration
from tenonrt._ops.namespace import Array, Namespace
from tenonrt._ops.operator import Operator, accepts_any_keyword, count_required_arguments, get_parameter_names
from tenonrt._ops.output_validation import (
    conform_declared_outputs,
    conform_standard_outputs,
    find_low_precision_dtype,
    make_read_only,
    to_output_list,
    validate_rule_results,
)
from tenonrt._ops.schema import Schema, find_schema, get_attribute_value
from tenonrt._ops.type_namespace import Outline, TypeNamespace
from tenonrt._shapes.containers import ValueType
from tenonrt._shapes.limits import check_shape_limits
from tenonrt._shapes.types import TensorType, is_low_precision_float
from tenonrt.errors import quote_op_type

_LATEST_VERSION = 1 << 30
_INTERNAL_ATTRIBUTE_PREFIX = "__"


class ResolvedNode:
    """The base of `Node`, with all that the interpreter needs. The constructor validates the node's signature."""

    def __init__(self, source: ir.Node, scope: Scope) -> None:
        self.source = source
        self.scope = scope
        self.op_type = source.op_type
        self.domain = source.domain
        self.version = scope.opsets.get(self.domain, _LATEST_VERSION)
        self.inputs: tuple[ir.Value | None, ...] = scope.resolve_values(source.inputs)
        """The explicit inputs, followed by the values that the node's subgraphs capture."""
        self.outputs = scope.resolve_values(source.outputs)
        self._explicit_input_count = len(self.inputs)
        self.raw_attributes = scope.resolve_attributes(source)
        self.attributes: dict[str, Any] = {}
        self.ignored_attributes: tuple[str, ...] = ()
        """The undeclared attributes that were dropped. They are in neither `raw_attributes` nor `attributes`."""
        self.bodies: dict[str, Body] = {}
        self.schema = self._find_schema()
        self.function = None if self.schema else scope.functions.get(source.op_identifier())
        if self.schema:
            self._apply_schema(self.schema)
        self._read_attributes()
        self._resolve_definition()

        self.operand_types: ValueTypes = (None,) * len(self.inputs)
        """The type of each input. It is None if the input is omitted, or if its rank is known only at run time."""
        self.result_types: ValueTypes = (None,) * len(self.outputs)
        self.input_types: tuple[TensorType | None, ...] = (None,) * len(self.inputs)
        """Like `operand_types`, but None for a container too."""
        self.output_types: tuple[TensorType | None, ...] = (None,) * len(self.outputs)
        """Like `result_types`, but None for a container too, and for a data-dependent shape at a graph break."""
        self._trace_failure: str | None = None

    def _find_schema(self) -> Schema | None:
        """Returns None also if a plugin defines the operator for an opset that predates onnx's first schema of it."""
        schema = find_schema(self.domain, self.op_type, self.version)
        if schema and self.version < schema.since:
            operators = self.scope.operators
            earlier = operators.find_operator(self.domain, self.op_type, self.version)
            if earlier is not None and earlier is not operators.find_operator(self.domain, self.op_type, schema.since):
                return None
        return schema

    def _apply_schema(self, schema: Schema) -> None:
        self.version = schema.since
        self.attributes.update(schema.defaults)
        self._drop_ignored_attributes(schema)
        try:
            schema.check_node(self.inputs, len(self.outputs), self.raw_attributes)
        except errors.InvalidArgument as error:
            raise errors.InvalidArgument(f"{self}: {error}") from None

    def _drop_ignored_attributes(self, signature: Schema | Declaration) -> None:
        """Drops the undeclared attributes that onnxruntime ignores. `signature.check_node` refuses any other."""
        for name in [name for name in self.raw_attributes if not signature.has_attribute(name)]:
            definition = self.scope.operators.find_operator(self.domain, self.op_type, self.version)
            if name.startswith(_INTERNAL_ATTRIBUTE_PREFIX) or (definition and definition.ignores_unknown_attributes):
                self.ignored_attributes += (name,)
                del self.raw_attributes[name]
                self.attributes.pop(name, None)

    def _read_attributes(self) -> None:
        for name, (attribute, attribute_scope) in self.raw_attributes.items():
            self.attributes[name] = get_attribute_value(attribute)
            if attribute.type is ir.AttributeType.GRAPH:
                self.bodies[name] = Body(attribute.value, attribute_scope)
        if self.bodies:
            self.inputs += tuple(dict.fromkeys(value for body in self.bodies.values() for value in body.captured))

    def _resolve_definition(self) -> None:
        definition = None
        if not self.source.overload:
            definition = self.scope.operators.find_operator(self.domain, self.op_type, self.version)
        self.unknown_attributes: list[str] = []
        """The attributes that are newer than the installed definition. If there are any, it is not used."""
        if definition and self.schema:
            self.unknown_attributes = self.schema.find_unknown_attributes(definition, self.attributes)
            if self.unknown_attributes:
                definition = None
        self.operator: Operator | None = definition if definition and not definition.is_expansion else None
        self.expander: Operator | None = definition if definition and definition.is_expansion else None
        self._is_standard = bool(self.schema and self.operator and self.operator.shape)
        """Whether the specification fixes the result dtypes, so that outputs are cast to them and not validated."""
        self.declaration: Declaration | None = None
        if definition and not self.schema:
            with self.blamed():
                self.declaration = definition.declaration
                self._drop_ignored_attributes(self.declaration)
                explicit_inputs = self.inputs[: self._explicit_input_count]
                self.attributes = self.declaration.check_node(explicit_inputs, len(self.outputs), self.attributes)
                if self.operator:
                    diagnostics.check_namespace_attributes(self.operator.function)

    def __str__(self) -> str:
        if not self.scope.caller:
            return describe_node(self.source)
        description = describe_node(self.source) if self.source.name else quote_op_type(self.op_type)
        return f"{self.scope.caller}, in its {description}"

    @property
    def model_node(self) -> ir.Node:
        """The node of the model that this one is, or in whose expansion it is."""
        caller = self.scope.outermost_caller
        return self.source if caller is None else caller

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds the node's name to any error, and its plugin's name unless the node violates the specification."""
        try:
            yield
        except errors.Error as error:
            violates_specification = self.schema and not isinstance(error, errors.Fail)
            description = str(self) if violates_specification or self.bodies else self._describe_with_plugin()
            error_class = errors.InvalidOperand if type(error) is errors.InvalidArgument else type(error)
            raise error_class(f"{description}: {error}") from None
        except MemoryError as error:
            raise errors.make_out_of_memory_error(MemoryError(f"{self}: {error}")) from None
        except Exception as error:
            raise errors.RuntimeException(f"{self._describe_with_plugin()}: {type(error).__name__}: {error}") from error

    def _describe_with_plugin(self) -> str:
        definition = self.operator or self.expander
        if definition is None:
            return str(self)
        return f"{self}, from the plugin {self.scope.operators.get_plugin_name(definition)}"

    def describe_trace_error(self, error: Exception) -> str:
        """Explains an `error` from tracing the operator's function. For a custom operator it adds the file and line."""
        cause = diagnostics.describe_trace_error(error)
        if self.operator is None or self._is_standard:
            return cause
        return f"{cause} (at {diagnostics.find_source_location(self.operator.function, error)})"

    def set_operand_types(self, types: ValueTypes) -> None:
        self.operand_types = tuple(types)
        self.input_types = _select_tensor_types(types)

    def set_result_types(self, types: ValueTypes) -> None:
        self.result_types = tuple(types)
        self.output_types = _select_tensor_types(types)

    @property
    def has_operand_types(self) -> bool:
        """Whether every input that is present has a type."""
        return self.operand_types.count(None) == self.inputs.count(None)

    @property
    def typed(self) -> bool:
        """Whether every input that is present has a `TensorType`."""
        return self.input_types.count(None) == self.inputs.count(None)

    def check_types(self, types: ValueTypes) -> None:
        if signature := self.schema or self.declaration:
            signature.check_types(types[: self._explicit_input_count])

    def infer_types(self, types: ValueTypes) -> tuple[Any, ...]:
        """Checks the input `types`, and returns the output types."""
        assert self.operator is not None
        self.check_types(types)
        if self.operator.shape is None:
            return self._infer_types_by_tracing(self.operator, types)
        subgraphs = self._bind_subgraphs(types, None)
        explicit_types = types[: self._explicit_input_count]
        output_count = len(self.outputs)
        results = self.call_with_attributes(self.operator.shape, explicit_types, output_count=output_count, **subgraphs)
        results = (results,) if results is None or isinstance(results, ValueType) else tuple(results)
        if len(results) < output_count:
            raise errors.InvalidArgument(f"it has {output_count} outputs, but gives {len(results)}")
        if self.declaration:
            validate_rule_results(results)
        for result_type in results:
            if isinstance(result_type, TensorType):
                check_shape_limits(result_type.shape)
        return results[:output_count]

    def _infer_types_by_tracing(self, operator: Operator, types: Sequence[Any]) -> tuple[TensorType | None, ...]:
        unknown_types = (None,) * len(self.outputs)
        if self.bodies or not all(isinstance(input_type, TensorType | None) for input_type in types):
            return unknown_types
        xp = TypeNamespace()
        inputs = [None if x is None else Outline(xp, x.dtype, x.shape, x.static_value) for x in types]
        try:
            return tuple(TensorType(x.dtype, x.shape) for x in self.apply(xp, inputs, unknown_types))
        except errors.InvalidArgument:
            raise
        except Exception as error:  # The function needs real arrays. If it fails on those too, the run reports that.
            diagnostics.check_attribute_error(operator.function, error)
            self._trace_failure = self.describe_trace_error(error)
            return unknown_types

    @property
    def supports_in_place(self) -> bool:
        """Whether the function takes `in_place`, which lets it write its first output over its first input."""
        return bool(self._is_standard and self.operator and "in_place" in get_parameter_names(self.operator.function))

    @cached_property
    def prepared(self) -> Any:
        """The result of the operator's `prepare`. It is cached on `source`, since each pass replaces this object."""
        definition = self.operator or self.expander
        assert definition is not None and definition.prepare is not None
        key = (definition, self.version, *(attribute for attribute, _ in self.raw_attributes.values()))
        cached_key, prepared = self.source.meta.get("prepared", (None, None))
        if cached_key != key:
            prepared = definition.prepare(self.attributes)
            self.source.meta["prepared"] = key, prepared
        return prepared

    def apply(
        self, xp: Namespace, inputs: Sequence[Array | None], result_types: ValueTypes, *, in_place: bool = False
    ) -> list[Array]:
        """Calls the operator's function on arrays of `xp`. Each tensor output has its dtype in `result_types`."""
        assert self.operator is not None
        if not (self._is_standard or self.operator.pure) and isinstance(xp.constant(0, np.int64), Outline):
            raise errors.Unknown("its function is not pure, so it must be called in each run")
        function = self.bind_function(inputs, result_types, in_place, **self._bind_subgraphs(inputs, xp))
        returned = function(xp, *inputs[: self._explicit_input_count])
        return self.conform_outputs(xp, returned, inputs, result_types)

    def bind_function(
        self, inputs: Sequence[Any], result_types: ValueTypes, in_place: bool = False, /, **extras: Any
    ) -> Callable[..., Any]:
        """Returns the operator's function with its keywords bound, for explicit inputs with the dtypes of `inputs`."""
        assert self.operator is not None
        function = self.operator.function
        is_standard = self._is_standard
        extras["results"] = result_types
        if is_standard:
            extras["in_place"] = in_place
        bound_function = partial(function, **self.select_keywords(function, extras))
        needs_widening = self.operator.arithmetic and any(map(_is_low_precision, inputs))
        if is_standard and not needs_widening:
            return bound_function
        omitted_inputs = self._make_omitted_arguments(function, 1 + self._explicit_input_count)

        def call_with_converted_inputs(xp: Namespace, *explicit_inputs: Any) -> Any:
            arguments: Iterable[Any] = explicit_inputs
            if needs_widening:
                arguments = [xp.cast(x, np.float32) if _is_low_precision(x) else x for x in arguments]
            if not is_standard:
                arguments = map(make_read_only, arguments)
            return bound_function(xp, *arguments, *omitted_inputs)

        return call_with_converted_inputs

    def conform_outputs(
        self, xp: Namespace, returned: Any, inputs: Sequence[Any], result_types: ValueTypes
    ) -> list[Array]:
        """Converts what the operator's function `returned` to one value for each output."""
        if self._is_standard:
            return conform_standard_outputs(xp, returned, result_types)
        low_precision_dtype = find_low_precision_dtype(inputs) if self.operator and self.operator.arithmetic else None
        outputs = to_output_list(returned, result_types)
        return conform_declared_outputs(xp, outputs, result_types, self.declaration, inputs, low_precision_dtype)

    def call_with_attributes(self, function: Callable[..., Any], arguments: Sequence[Any], **extras: Any) -> Any:
        """Calls one of the definition's functions with `arguments`, and the attributes and `extras` that it names."""
        omitted_arguments = self._make_omitted_arguments(function, len(arguments))
        return function(*arguments, *omitted_arguments, **self.select_keywords(function, extras))

    def select_keywords(self, function: Callable[..., Any], extras: Mapping[str, Any]) -> dict[str, Any]:
        parameter_names = get_parameter_names(function)
        available = {"node": self, **self.attributes, **extras}
        if "prepared" in parameter_names:
            available["prepared"] = self.prepared
        accepted_names = parameter_names | self.attributes.keys() if accepts_any_keyword(function) else parameter_names
        return {name: value for name, value in available.items() if name in accepted_names}

    def _make_omitted_arguments(self, function: Callable[..., Any], argument_count: int) -> list[None]:
        """Returns a None for each trailing input that the node omits, but that `function` has no default for."""
        if not self.declaration:
            return []
        omitted_count = count_required_arguments(function) - argument_count
        if self.declaration.variadic_count:
            omitted_count = max(omitted_count, self.declaration.count_omitted_inputs(self._explicit_input_count))
        return [None] * omitted_count

    def _bind_subgraphs(self, inputs: Sequence[Any], xp: Namespace | None) -> dict[str, BoundSubgraph]:
        if not self.bodies:
            return {}
        outer_values: dict[Any, Any] = dict(zip(self.inputs, inputs))
        return {name: BoundSubgraph(body, outer_values, xp) for name, body in self.bodies.items()}


def describe_node(node: ir.Node) -> str:
    """Returns the name of `node` for errors and logs."""
    if node.name or not node.outputs:
        return f"{quote_op_type(node.op_type)} {node.name or ''!r}"
    return f"{quote_op_type(node.op_type)} that makes {node.outputs[0].name!r}"


def _is_low_precision(x: Any) -> bool:
    return hasattr(x, "dtype") and is_low_precision_float(x.dtype)


def _select_tensor_types(types: ValueTypes) -> tuple[TensorType | None, ...]:
    return tuple([value_type if isinstance(value_type, TensorType) else None for value_type in types])
