"""Checks a run's inputs against a plan's input types and guards.

`emit_guard_checks` is the only implementation of those checks. The executor's matcher and the fast path both start
with its code.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np

from tenonrt._memory.tensor import TENSOR_TYPES, to_host
from tenonrt._runtime.execution_plan import ExecutionPlan
from tenonrt._runtime.source_builder import SourceBuilder
from tenonrt._shapes.containers import MapType, SequenceType, ValueType
from tenonrt._shapes.symbolic import Symbol, get_symbols
from tenonrt._shapes.types import TensorType

type InputMatcher = Callable[[Sequence[Any]], Mapping[Symbol, int] | None]
"""Maps inputs to the values of `ExecutionPlan.symbols`, in that order, or to None if a guard fails."""


def generate_input_matcher(plan: ExecutionPlan) -> InputMatcher:
    source = SourceBuilder(plan.symbols)
    input_names = [f"v{index}" for index in range(len(plan.input_types))]
    source.prologue.emit(f"[{', '.join(input_names)}] = inputs")
    emit_guard_checks(source, plan, input_names, only_numpy=False)
    source.body.emit(f"return {source.format_sizes()}")
    return source.build_function("match_inputs", "inputs")


def emit_guard_checks(
    source: SourceBuilder, plan: ExecutionPlan, input_names: Sequence[str], *, only_numpy: bool
) -> None:
    """Emits code that assigns the symbols, and returns None unless `plan` is valid for the variables `input_names`.

    The checks of types and shapes go into the prologue, and those of values into the body.
    With `only_numpy` a tensor must be exactly a NumPy array. Otherwise it may be on any device.
    """
    assigned_symbols: set[Symbol] = set()
    for name, input_type in zip(input_names, plan.input_types):
        if not isinstance(input_type, TensorType):
            container_class = source.add_constant(get_container_class(input_type))
            source.prologue.emit_return_none_if(f"not isinstance({name}, {container_class})")
            continue
        if only_numpy:
            source.prologue.emit_return_none_if(f"type({name}) is not {source.add_constant(np.ndarray)}")
        else:
            source.prologue.emit_return_none_if(f"not isinstance({name}, {source.add_constant(TENSOR_TYPES)})")
        if only_numpy and assigned_symbols >= get_symbols(*input_type.shape):
            shape = source.hoist(source.format_shape(input_type.shape))
            source.prologue.emit_return_none_if(
                f"{name}.shape != {shape}", format_dtype_mismatch(source, name, input_type)
            )
        else:
            _emit_tensor_type_check(source, name, input_type, assigned_symbols)
    for symbol, definition in plan.guards.derived_symbols:
        source.prologue.emit(f"{source.format_dim(symbol)} = {source.format_dim(definition)}")
    for index, expected_bytes in plan.guards.values.items():
        array = input_names[index] if only_numpy else f"{source.add_constant(to_host)}({input_names[index]})"
        source.body.emit_return_none_if(f"{array}.tobytes() != {source.add_constant(expected_bytes)}")
    for (difference, is_equality), expected in plan.guards.conditions.items():
        comparison = f"{source.format_dim(difference)} {'==' if is_equality else '>='} 0"
        source.prologue.emit_return_none_if(f"not {comparison}" if expected else comparison)


def get_container_class(value_type: ValueType | None) -> type:
    """Returns the class of a run-time value of `value_type`, which is not a tensor type.

    An optional matches only None: one that is present is planned with the type of its element.
    """
    if isinstance(value_type, SequenceType):
        return list
    return dict if isinstance(value_type, MapType) else NoneType


def format_dtype_mismatch(source: SourceBuilder, name: str, tensor_type: TensorType) -> str:
    """Returns the condition that the tensor `name` has another dtype. The identity test usually avoids the slow one."""
    dtype = source.add_constant(tensor_type.dtype)
    return f"({name}.dtype is not {dtype} and {name}.dtype != {dtype})"


def _emit_tensor_type_check(
    source: SourceBuilder, name: str, tensor_type: TensorType, assigned_symbols: set[Symbol]
) -> None:
    """The first occurrence of a symbol assigns it. Every other dimension is compared."""
    dim_names = []
    mismatches = [format_dtype_mismatch(source, name, tensor_type)]
    for axis, dim in enumerate(tensor_type.shape):
        if isinstance(dim, Symbol) and dim not in assigned_symbols:
            assigned_symbols.add(dim)
            dim_names.append(source.format_dim(dim))
        else:
            dim_names.append(f"{name}_dim{axis}")
            mismatches.append(f"{name}_dim{axis} != {source.format_dim(dim)}")
    source.prologue.emit(f"try: [{', '.join(dim_names)}] = {name}.shape")
    source.prologue.emit("except ValueError: return None")  # The rank differs.
    source.prologue.emit_return_none_if(*mismatches)
