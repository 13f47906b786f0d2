"""The Loop operator."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tenonrt.dims import Expr, UnbackedSymbol, get_unbacked_symbols, maximum
from tenonrt.plugin import (
    Array,
    Dim,
    Namespace,
    Subgraph,
    TensorType,
    Turn,
    Unknown,
    ValueType,
    assume_at_least,
    elements,
    graphs_in,
    operator,
    require_equal,
    type_of,
    unknown_dim,
)
from tenonrt_ops.control_flow.subgraph_types import (
    infer_loop_carried_types,
    infer_stacked_type,
    make_empty_scan_output,
    validate_output_count,
)


def _get_control_input_shape(body: Subgraph, input_index: int) -> list[int]:
    """Some exporters declare the iteration number and the condition with shape [1], and rely on that."""
    inputs = body.graph.inputs
    return [1] if input_index < len(inputs) and len(inputs[input_index].shape or ()) == 1 else []


def _create_iteration_symbol(max_trip_count: Any, body: Subgraph) -> UnbackedSymbol | None:
    """Returns a symbol for the iteration number, if it has an upper bound and a shape in `body` may depend on it.

    That bound proves, for example, that `x[i : i + 1]` always has one row.
    """
    if max_trip_count is None or not any(node.op_type == "Slice" for graph in graphs_in(body.graph) for node in graph):
        return None
    with suppress(Unknown):
        trip_count = _read_trip_count(max_trip_count)
        if not get_unbacked_symbols(trip_count) and assume_at_least(trip_count, 1):
            return UnbackedSymbol("iteration", upper_bound=trip_count - 1)
    return None


def infer_loop_shape(
    max_trip_count: TensorType | None = None,
    condition: TensorType | None = None,
    *state: ValueType,
    body: Subgraph,
    output_count: int,
) -> list[ValueType | None]:
    validate_output_count(body, 1 + max(output_count, len(state)))
    for operand in filter(None, (max_trip_count, condition)):
        require_equal(operand.size, 1, "the element count of a trip count or condition and 1")
    iteration_shape = _get_control_input_shape(body, 0)
    iteration_symbol = _create_iteration_symbol(max_trip_count, body)
    iteration_value = None if iteration_symbol is None else np.full(iteration_shape, iteration_symbol, object)
    iteration_num = TensorType(np.int64, iteration_shape, iteration_value)
    condition_in = TensorType.from_array(np.full(_get_control_input_shape(body, 1), True))
    condition_out: ValueType | None = None

    def infer_body(state: Sequence[ValueType | None]) -> list[ValueType | None]:
        nonlocal condition_out
        condition_out, *outputs = body.infer(iteration_num, condition_in, *state)
        return outputs

    state_types, scan_types = infer_loop_carried_types(infer_body, state)
    never_exits_early = (condition is None or _is_constant_true(condition)) and _is_constant_true(condition_out)
    if never_exits_early and max_trip_count is not None and max_trip_count.static_value is not None:
        trip_count = _read_trip_count(max_trip_count)
    else:
        trip_count = unknown_dim()
    return [*state_types, *(infer_stacked_type(scan_type, trip_count) for scan_type in scan_types)]


def _is_constant_true(flag: ValueType | None) -> bool:
    return isinstance(flag, TensorType) and flag.constant is not None and bool(flag.constant.all())


def _read_trip_count(max_trip_count: Any) -> Dim:
    counts = elements(max_trip_count)
    require_equal(len(counts), 1, "the element count of a trip count and 1")
    return maximum(counts[0], 0)


@operator("Loop", shape=infer_loop_shape, arithmetic=False, pure=False)
def loop(
    xp: Namespace, max_trip_count: Array = None, condition: Array = None, *initial_state: Any, body: Subgraph
) -> tuple[Any, ...]:
    static_limit = None
    dynamic_limit = None
    if max_trip_count is not None:
        try:
            static_limit = _read_trip_count(max_trip_count)
        except Unknown:
            dynamic_limit = max_trip_count

    def build_condition(iteration: Dim, condition: Array) -> Array:
        """Folds a data-dependent trip count into the loop condition."""
        if dynamic_limit is None:
            return condition
        is_below_limit = xp.constant(iteration, np.int64) < xp.reshape(dynamic_limit, [])
        return is_below_limit if condition is None else is_below_limit & xp.reshape(condition, [])

    def build_control_inputs(iteration: Dim) -> list[Array]:
        shape = _get_control_input_shape(body, 0)
        symbol = _create_iteration_symbol(max_trip_count, body) if isinstance(iteration, Expr) else None
        if symbol is None:  # Adding `arange` makes the iteration number runtime data instead of a symbolic dim.
            iteration_num = xp.reshape(xp.arange(1) + xp.constant(iteration, np.int64), shape)
        else:
            xp.bind_size(xp.constant(iteration, np.int64), static_limit, symbol)
            iteration_num = xp.constant(np.full(shape, symbol, object), np.int64)
        return [iteration_num, xp.constant(np.full(_get_control_input_shape(body, 1), True), bool)]

    def run_iteration(iteration: Dim, *state: Any) -> Turn:
        condition_out, *outputs = body(*build_control_inputs(iteration), *state)
        return build_condition(iteration + 1, condition_out), outputs[: len(state)], outputs[len(state) :]

    state, scan_outputs = xp.loop(static_limit, build_condition(0, condition), initial_state, run_iteration)
    if scan_outputs is None:
        output_types = body.infer(*map(type_of, [*build_control_inputs(0), *state]))
        scan_indices = range(1 + len(state), len(output_types))
        scan_outputs = [make_empty_scan_output(xp, body, index, output_types[index]) for index in scan_indices]
    return (*state, *scan_outputs)
