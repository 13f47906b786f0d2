"""Chooses the input types of a plan.

They are as general as the graph allows, so that few plans cover all runs. The exception is value specialization: a
small input that determines other shapes, such as axes or a target shape, becomes a constant of the plan.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt._graph.expansion import flatten_expansions
from tenonrt._graph.shape_inference import TypedGraph, make_axis_symbol
from tenonrt._memory.tensor import TENSOR_TYPES
from tenonrt._runtime.input_matcher import get_container_class
from tenonrt._shapes.containers import OptionalType, ValueType, type_of
from tenonrt._shapes.guards import ShapeEnv
from tenonrt._shapes.symbolic import Dim, Symbol, get_coefficient, get_symbols, substitute
from tenonrt._shapes.types import TensorType

MAX_SPECIALIZED_ELEMENTS = 64

type InputTypes = dict[ir.Value, ValueType | None]
type InputValues = Mapping[ir.Value, NDArray[Any]]


def generalize_input_types(
    expected: InputTypes, inputs: Sequence[Any] | None, *, share_symbols: bool = True
) -> tuple[InputTypes, dict[Symbol, int]]:
    """Returns types that match `inputs` and whose dimensions are integers or symbols, and the symbols' values.

    Whatever `inputs` confirms of `expected` is kept: a static dimension and, with `share_symbols`, the equality of two.
    """
    input_types: InputTypes = {}
    hints: dict[Symbol, int] = {}
    symbols: dict[tuple[Dim, int | None], Symbol] = {}
    for index, (value, input_type) in enumerate(expected.items()):
        actual = None if inputs is None else inputs[index]
        if inputs is not None:
            input_type = _reconcile_type(value, input_type, actual)
        if not isinstance(input_type, TensorType):
            input_types[value] = input_type
            continue
        shape = list(input_type.shape)
        for axis, dim in enumerate(input_type.shape):
            size = None if actual is None else actual.shape[axis]
            if isinstance(dim, int) and size in (None, dim):
                continue
            symbol = make_axis_symbol(value, axis)
            if share_symbols:
                symbol = symbols.setdefault((dim, size), symbol)
            shape[axis] = symbol
            if size is not None:
                hints[symbol] = size
        input_types[value] = TensorType(input_type.dtype, shape, input_type.constant)
    return input_types, hints


def _reconcile_type(value: ir.Value, expected: ValueType | None, actual: Any) -> ValueType:
    """Returns `expected` if the run-time value `actual` has its class, dtype and rank, and otherwise a new type."""
    if isinstance(actual, TENSOR_TYPES):
        if isinstance(expected, TensorType) and (expected.ndim, expected.dtype) == (actual.ndim, actual.dtype):
            return expected
        return TensorType(actual.dtype, [make_axis_symbol(value, axis) for axis in range(actual.ndim)])
    if isinstance(expected, OptionalType) and actual is not None and not isinstance(expected.element, np.dtype):
        expected = expected.element
    if expected is None or isinstance(expected, TensorType) or not isinstance(actual, get_container_class(expected)):
        return type_of(actual)
    return expected


def get_input_symbols(input_types: InputTypes) -> frozenset[Symbol]:
    tensor_types = [input_type for input_type in input_types.values() if isinstance(input_type, TensorType)]
    return get_symbols(*(dim for tensor_type in tensor_types for dim in tensor_type.shape))


def solve_equalities(shape_env: ShapeEnv, input_types: InputTypes) -> dict[Symbol, Dim]:
    """Returns a replacement for each input symbol that a guard equates to an integer or to another input symbol."""
    input_symbols = get_input_symbols(input_types)
    solutions: dict[Symbol, Dim] = {}
    for (difference, is_equality), holds in shape_env.guards.items():
        if not (is_equality and holds):
            continue
        difference_so_far = substitute(difference, solutions)
        symbols = get_symbols(difference_so_far)
        if not symbols or not symbols <= input_symbols:
            continue
        symbol = max(symbols, key=str)
        coefficient = get_coefficient(difference_so_far, symbol)
        solution = symbol - difference_so_far * coefficient if coefficient in (1, -1) else None
        if isinstance(solution, Symbol) or (isinstance(solution, int) and solution >= 0):
            solutions = {solved: substitute(dim, {symbol: solution}) for solved, dim in solutions.items()}
            solutions[symbol] = solution
    return solutions


def substitute_symbols(input_types: InputTypes, replacements: Mapping[Symbol, Dim]) -> InputTypes:
    substituted = dict(input_types)
    for value, input_type in input_types.items():
        if isinstance(input_type, TensorType):
            shape = [substitute(dim, replacements) for dim in input_type.shape]
            substituted[value] = TensorType(input_type.dtype, shape, input_type.static_value)
    return substituted


def find_specialization_candidates(graph: TypedGraph, input_types: InputTypes) -> list[ir.Value]:
    """Returns the inputs that may be small, if a node with a data-dependent shape uses a function of those alone."""
    if not graph.data_dependent:
        return []
    candidates = [value for value, input_type in input_types.items() if _is_specializable(input_type)]
    derived: set[ir.Value | None] = set(candidates)
    for node in flatten_expansions(graph.nodes):
        if graph.is_deferred(node) or derived.isdisjoint(node.inputs):
            continue
        if not graph.data_dependent.isdisjoint(node.outputs):
            return candidates
        other_types = [tensor for value, tensor in zip(node.inputs, node.input_types) if value and value not in derived]
        if all(other and other.static_value is not None for other in other_types):
            derived.update(node.outputs)
    return []


def list_flag_values(graph: TypedGraph, input_types: InputTypes, max_count: int) -> list[InputValues]:
    """Returns each combination of values for the boolean inputs that decide a shape, or none if over `max_count`."""
    flags = {
        value: input_type.shape
        for value, input_type in input_types.items()
        if isinstance(input_type, TensorType)
        and input_type.dtype == np.bool_
        and input_type.size == 1
        and find_specialization_candidates(graph, {value: input_type})
    }
    if not flags or 2 ** len(flags) > max_count:
        return []
    choices = [[np.full([1] * len(shape), truth) for truth in (False, True)] for shape in flags.values()]
    return [dict(zip(flags, arrays)) for arrays in itertools.product(*choices)]


def get_value_guards(input_types: InputTypes, values: InputValues) -> dict[int, bytes]:
    return {index: values[value].tobytes() for index, value in enumerate(input_types) if value in values}


def select_specialized_values(candidates: InputValues, infer_with: Callable[[InputValues], TypedGraph]) -> InputValues:
    """Returns a minimal subset of `candidates` that makes as many shapes static as all of them do."""
    selected = candidates
    target_count = _count_static_nodes(infer_with(candidates))
    for candidate in candidates:
        subset = {value: array for value, array in selected.items() if value is not candidate}
        if _count_static_nodes(infer_with(subset)) >= target_count:
            selected = subset
    return selected


def specialize_on_values(input_types: InputTypes, values: InputValues) -> InputTypes:
    return input_types | {value: TensorType.from_array(array.copy()) for value, array in values.items()}


def _is_specializable(input_type: ValueType | None) -> bool:
    if not isinstance(input_type, TensorType) or input_type.static_value is not None:
        return False
    size = input_type.size
    is_large = isinstance(size, int) and size > MAX_SPECIALIZED_ELEMENTS
    return input_type.ndim <= 1 and input_type.dtype != object and not is_large


def _count_static_nodes(graph: TypedGraph) -> int:
    return len([node for node in flatten_expansions(graph.nodes) if graph.data_dependent.isdisjoint(node.outputs)])
