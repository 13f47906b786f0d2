"""The typed graph node that passes and providers work with."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import onnx_ir as ir

from tenonrt import errors
from tenonrt._graph.interpreter import NodeInterpreter
from tenonrt._graph.resolved_node import ResolvedNode
from tenonrt._graph.scope import Scope
from tenonrt._graph.subgraph import ValueTypes
from tenonrt._ops.diagnostics import find_source_location
from tenonrt._ops.namespace import Array, Namespace
from tenonrt._ops.operator import Operator, get_parameter_names
from tenonrt._shapes.containers import ContainerType, ValueType, spell
from tenonrt._shapes.guards import SizeCheck, handle_size_checks, require_equal
from tenonrt._shapes.symbolic import get_unbacked_symbols
from tenonrt._shapes.types import TensorType

_SCALAR_ATTRIBUTE_TYPES = frozenset([ir.AttributeType.INT, ir.AttributeType.FLOAT, ir.AttributeType.STRING])
_LIST_ATTRIBUTE_TYPES = frozenset([ir.AttributeType.INTS, ir.AttributeType.FLOATS, ir.AttributeType.STRINGS])
_CACHEABLE_ATTRIBUTE_TYPES = _SCALAR_ATTRIBUTE_TYPES | _LIST_ATTRIBUTE_TYPES


class Node(ResolvedNode):
    """A node with its definition, its attributes, its types and its expansion. It can be evaluated on NumPy."""

    def __init__(self, source: ir.Node, scope: Scope) -> None:
        super().__init__(source, scope)
        self.expansion: list[Node] | None = None
        """The typed nodes that replace this one, if it has no `operator`."""
        self.inference_error: Exception | None = None
        """The error from its shape rule or its expansion, which left it without result types."""
        self.size_checks: list[SizeCheck] = []
        """What its shape rule requires of unbacked symbols. Its result types hold only if these pass."""

    @property
    def pure(self) -> bool:
        """Whether `evaluate` needs no session, and is deterministic."""
        if self.operator:
            return self.operator.pure and not self.bodies
        return self.expansion is not None and all(node.pure for node in self.expansion)

    @property
    def untyped_reason(self) -> str | None:
        """Why an input or an output has no `TensorType`, worded for a `Claim`. It is None if they all have one."""
        if self.typed and None not in self.output_types:
            return None
        for role, types in (("input", self.operand_types), ("output", self.result_types)):
            for value_type in types:
                if isinstance(value_type, ContainerType):
                    return f"it has an {role} of type {spell(value_type)}, which is not a tensor"
        if not self.typed:
            return "the rank of one of its inputs is known only at run time"
        if self._trace_failure:
            return self._trace_failure
        if self.inference_error is None:
            cause = "its output shape depends on data"
        elif isinstance(self.inference_error, errors.Unknown):
            cause = f"its output shape depends on data: {self.inference_error}"
        else:
            cause = f"its types cannot be inferred: {self.inference_error}"
        return f"{cause} (at {find_source_location(self.operator.function)})" if self.operator else cause

    @property
    def has_unbacked_symbols(self) -> bool:
        return any(tensor and tensor.unbacked_symbols for tensor in (*self.input_types, *self.output_types))

    @cached_property
    def cache_key(self) -> Hashable:
        """Equal for nodes with the same definition, attributes and input types, if those determine its types and trace.

        It is None for any other node.
        """
        return self.make_cache_key(self.input_types)

    def make_cache_key(self, input_types: Sequence[TensorType | None]) -> Hashable:
        """Returns the `cache_key` that this node would have with `input_types`."""
        definition = self.operator or self.expander
        if not (definition and self.typed) or self.function:
            return None
        if not (self._is_standard and not definition.prepare) and not _depends_only_on_arguments(definition):
            return None
        # The lists that an operator prepares, such as a tree ensemble's, are too long to compare.
        cacheable_types = _SCALAR_ATTRIBUTE_TYPES if definition.prepare else _CACHEABLE_ATTRIBUTE_TYPES
        attributes = [attribute for attribute, _ in self.raw_attributes.values()]
        if not cacheable_types.issuperset([attribute.type for attribute in attributes]):
            return None
        attribute_key = tuple(self.raw_attributes), repr([attribute.value for attribute in attributes])
        input_keys = [None if tensor is None else tensor.cache_key for tensor in input_types]
        present_outputs = tuple([bool(value.name) for value in self.outputs])
        return definition, self.version, attribute_key, present_outputs, *input_keys

    @cached_property
    def _interpreter(self) -> NodeInterpreter:
        return NodeInterpreter()

    def copy_to_scope(self, source: ir.Node, scope: Scope) -> Node:
        """Returns this node of an expansion, with its types, as it is in the expansion of an equal caller.

        It must have no subgraphs and no size checks. The copy has no `expansion` yet.
        """
        node = object.__new__(Node)
        vars(node).update(vars(self))
        vars(node).pop("_interpreter", None)
        node.source = source
        node.scope = scope
        node.inputs = scope.resolve_values(source.inputs)
        node.outputs = scope.resolve_values(source.outputs)
        node.expansion = None
        node.size_checks = []
        return node

    def add_size_check(self, check: SizeCheck) -> bool:
        self.size_checks.append(check)
        return True

    def apply(
        self, xp: Namespace, inputs: Sequence[Array | None], result_types: ValueTypes, *, in_place: bool = False
    ) -> list[Array]:
        """A namespace that `checks_sizes` gets `size_checks`, and then the equalities that the function requires."""
        if not xp.checks_sizes:
            return super().apply(xp, inputs, result_types, in_place=in_place)
        for check in self.size_checks:
            xp.check_sizes(check)

        def check_function_requirement(check: SizeCheck) -> bool:
            if check.is_lower_bound:  # NumPy accepts some that a tracer requires, such as a negative count.
                return any(check.violation == rule_check.violation for rule_check in self.size_checks)
            xp.check_sizes(check)
            return True

        with handle_size_checks(check_function_requirement):
            outputs = super().apply(xp, inputs, result_types, in_place=in_place)
            if not self.size_checks or self.bodies:
                return outputs
            return [_conform_checked_dims(xp, output, result) for output, result in zip(outputs, result_types)]

    def evaluate(self, inputs: Sequence[Any], *, in_place: bool = False) -> list[Any]:
        """Computes the outputs from NumPy arrays and containers. They may share memory with `inputs`."""
        if self.operator is None:
            return self._evaluate_expansion(inputs)
        return self._interpreter.run(self, inputs, in_place)

    def specialize(self) -> Callable[..., Any] | None:
        """Returns the function that the operator's `specialize` creates for this node's input types, if any."""
        operator = self.operator
        if not (operator and operator.specialize) or self.bodies or len(self.outputs) != 1:
            return None
        if not (operator.pure or self._is_standard):  # If the specialized function raises, the node runs again.
            return None
        if self.inference_error or not self.has_operand_types:  # The shape rule has not accepted the input types.
            return None
        with self.blamed():
            function: Callable[..., Any] | None = self.call_with_attributes(operator.specialize, self.operand_types)
        return function

    def _evaluate_expansion(self, inputs: Sequence[Any]) -> list[Any]:
        if self.inference_error:
            with self.blamed():
                raise copy.copy(self.inference_error)
        if self.expansion is None:
            raise errors.NotImplemented(f"{self}: its operator has no definition")
        values = dict(zip(self.inputs, inputs))
        for node in self.expansion:
            outputs = node.evaluate([values.get(value) for value in node.inputs])
            values.update(zip(node.outputs, outputs))
        return [values.get(value) for value in self.outputs]


def _depends_only_on_arguments(definition: Operator) -> bool:
    """A function that takes the `node` may read its name, its neighbours or the contents of its weights."""
    functions = filter(None, (definition.function, definition.shape))
    return definition.pure and all("node" not in get_parameter_names(function) for function in functions)


def _conform_checked_dims(xp: Namespace, output: Array, result_type: ValueType | None) -> Array:
    """Of two dims that a size check equates, the function may have kept one and the shape rule the other."""
    if not isinstance(result_type, TensorType) or output.ndim != result_type.ndim:
        return output
    for axis, (dim, expected) in enumerate(zip(output.shape, result_type.shape)):
        if get_unbacked_symbols(dim - expected):
            require_equal(dim, expected, f"the sizes that its function and its shape rule give axis {axis}")
            output = xp.slice(output, axis, 0, expected)
    return output
