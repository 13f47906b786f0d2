"""Evaluates one node on NumPy arrays and containers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from tenonrt._graph.resolved_node import ResolvedNode
from tenonrt._graph.subgraph import ValueTypes
from tenonrt._ops.numpy_namespace import NUMPY
from tenonrt._ops.output_validation import (
    to_host_tensor,
    validate_graph_output_dtype,
    validate_output_shape,
    validate_rule_consistency,
)
from tenonrt._shapes.containers import MapType, SequenceType, ValueType, type_of
from tenonrt._shapes.limits import check_shape_limits
from tenonrt._shapes.types import MAX_STATIC_ELEMENTS, DType, TensorType

_MAX_CACHED_CALLS = 64


class _TrackedTensorType(TensorType):
    """Gets the attribute `was_value_read` when a shape rule reads its elements."""

    @property
    def static_value(self) -> Any:
        vars(self)["was_value_read"] = True
        return vars(self)["static_value"]


class _TensorPattern(NamedTuple):
    dtype: DType
    ndim: int
    constant_dims: list[tuple[int, int]]
    """The axis and size of each dim that does not depend on data."""


class _CachedCall(NamedTuple):
    """A call that passed every check, to be repeated for inputs with the same cache key."""

    result_types: ValueTypes
    function: Callable[..., Any]
    """The operator's function, with its attributes bound."""
    tensor_patterns: list[_TensorPattern] | None
    """None unless every result is a tensor."""
    is_unchecked: bool
    """Whether the node is standard, and its only result is a container or has no static rank."""


class NodeInterpreter:
    """Caches one node's result types and bound function, which take longer to compute than a small operator does."""

    def __init__(self) -> None:
        self._cache: dict[Hashable, _CachedCall] = {}
        self._value_inputs: frozenset[int] = frozenset()
        """The indices of the inputs whose elements the shape rule has read."""
        self._containers_are_typed = False
        """Whether the plan has the type of each map and sequence among the inputs."""

    @np.errstate(all="ignore")
    def run(self, node: ResolvedNode, inputs: Sequence[Any], in_place: bool) -> list[Any]:
        try:
            if node.bodies:  # Its shape rule would infer the subgraphs again, whose own plans do the same checks.
                return node.apply(NUMPY, inputs, [None] * len(node.outputs))
            cached_call = None if in_place else self._cache.get(self._make_cache_key(inputs))
            if cached_call is None:
                return self._run_uncached(node, inputs, in_place)
            result_types, function, tensor_patterns, is_unchecked = cached_call
            returned = function(NUMPY, *inputs)
            if is_unchecked and type(returned) is not tuple:
                return [returned]
            if tensor_patterns:
                outputs = returned if type(returned) is list else [returned]
                if _match_patterns(outputs, tensor_patterns):
                    return (
                        [to_host_tensor(x) if x.dtype.hasobject else x for x in outputs]
                        if node.declaration
                        else outputs
                    )
            outputs = node.conform_outputs(NUMPY, returned, inputs, result_types)
            _validate_outputs(node, outputs, result_types)
            return outputs
        except Exception:
            with node.blamed():
                raise

    def _run_uncached(self, node: ResolvedNode, inputs: Sequence[Any], in_place: bool) -> list[Any]:
        input_types = list(map(_get_actual_type, inputs, node.inputs, node.operand_types))
        for input_type in input_types:  # A fast path passes feeds that the session has not checked.
            check_shape_limits(getattr(input_type, "shape", ()))
        self._containers_are_typed = all(
            value is None or isinstance(planned, TensorType) or _is_typed_container(planned)
            for value, planned in zip(node.inputs, node.operand_types)
        )
        result_types = _infer_actual_types(node, input_types)
        value_inputs = {index for index, tracked in enumerate(input_types) if hasattr(tracked, "was_value_read")}
        self._value_inputs |= value_inputs
        outputs = node.apply(NUMPY, inputs, result_types, in_place=in_place)
        _validate_outputs(node, outputs, result_types)
        if node.operator and node.operator.shape:
            self._cache_call(node, inputs, result_types, value_inputs)
        return outputs

    def _cache_call(
        self, node: ResolvedNode, inputs: Sequence[Any], result_types: ValueTypes, value_inputs: Iterable[int]
    ) -> None:
        key = self._make_cache_key(inputs, value_inputs)
        if key is None:
            return
        patterns = [_create_pattern(result) for result in result_types if isinstance(result, TensorType)]
        tensor_patterns = patterns if len(patterns) == len(result_types) else None
        is_unchecked = len(result_types) == 1 and not patterns and not node.declaration
        if len(self._cache) >= _MAX_CACHED_CALLS:
            self._cache = {}
        function = node.bind_function(inputs, result_types)
        self._cache[key] = _CachedCall(result_types, function, tensor_patterns, is_unchecked)

    def _make_cache_key(self, inputs: Sequence[Any], value_inputs: Iterable[int] = ()) -> Hashable:
        """Returns all that the shape rule reads of `inputs`, or None if that is too large or cannot be hashed."""
        key: list[Any] = []
        for x in inputs:
            if type(x) is np.ndarray:
                key += x.dtype, x.shape
            elif type(x) in (dict, list) and self._containers_are_typed:
                key.append(type(x))
            elif x is not None:
                return None
        for index in self._value_inputs.union(value_inputs) if value_inputs else self._value_inputs:
            x = inputs[index]
            if x is None or x.size > MAX_STATIC_ELEMENTS or x.dtype.hasobject:
                return None
            key += index, x.tobytes()
        return tuple(key)


def _create_pattern(tensor_type: TensorType) -> _TensorPattern:
    constant_dims = [(axis, dim) for axis, dim in enumerate(tensor_type.shape) if isinstance(dim, int)]
    return _TensorPattern(tensor_type.dtype, tensor_type.ndim, constant_dims)


def _match_patterns(outputs: Sequence[Any], patterns: Sequence[_TensorPattern]) -> bool:
    """Returns whether `outputs` are valid without conversion."""
    for output, (dtype, ndim, constant_dims) in zip(outputs, patterns):
        if type(output) is not np.ndarray or output.dtype != dtype or output.ndim != ndim:
            return False
        shape = output.shape
        for axis, size in constant_dims:
            if shape[axis] != size:
                return False
    return len(outputs) == len(patterns)


def _is_typed_container(planned: ValueType | None) -> bool:
    return isinstance(planned, MapType) or (isinstance(planned, SequenceType) and planned.element is not None)


def _validate_outputs(node: ResolvedNode, outputs: Sequence[Any], result_types: ValueTypes) -> None:
    for output, result_type, value in zip(outputs, result_types, node.outputs):
        validate_output_shape(output, result_type)
        if result_type is None and node.declaration:
            validate_graph_output_dtype(output, value)


def _infer_actual_types(node: ResolvedNode, input_types: ValueTypes) -> ValueTypes:
    if (node.operator and node.operator.shape) or any(node.result_types):
        result_types = node.infer_types(input_types)
    else:
        node.check_types(input_types)
        result_types = tuple(node.result_types)
    if node.declaration:
        validate_rule_consistency(zip(node.operand_types, input_types), zip(node.result_types, result_types))
    # A rule may return an input's type, whose elements must not stay in the cache.
    return [
        TensorType(result.dtype, result.shape) if isinstance(result, _TrackedTensorType) else result
        for result in result_types
    ]


def _get_actual_type(operand: Any, value: ir.Value | None, planned: ValueType | None) -> ValueType | None:
    if value is None:
        return None
    if type(operand) is np.ndarray:
        return _TrackedTensorType.from_array(operand)
    if _is_typed_container(planned):
        return planned
    return type_of(operand)
