"""Loop distribution for short rows with a chain of reductions, as in a softmax or a normalization.

One such row is bound by latency: each reduction waits for the horizontal reduction before it. So each per-row value is
computed for a tile of rows before the next one is, and consecutive iterations are independent.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tenonrt.dims import Symbol
from tenonrt_cpu.codegen.loop_scope import Bounds, LoopScope
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT32, INT32, Val
from tenonrt_loops.ir.indexing import get_extent, get_size_hint, get_trip_count
from tenonrt_loops.ir.loop_ir import Apply, Kernel, Literal, Reduction, Value
from tenonrt_loops.ir.ops import ElementwiseOp

ROWS_PER_TILE = 16
_MAX_ROW_LENGTH = 256
"""A tile of float32 rows then stays in L1, together with its results."""
_MIN_ROW_COUNT = 4 * ROWS_PER_TILE
_VECTORIZED_OPS = {ElementwiseOp.DIVIDE, ElementwiseOp.SQRT, ElementwiseOp.LOG, ElementwiseOp.LOG1P}
"""Those that are worth a phase with the rows in the lanes."""


def find_row_phases(kernel: Kernel, row: Symbol, inner_loops: Sequence[Symbol]) -> list[Value]:
    """The values that depend on `row` and get a loop of their own, in dependency order. Empty if none should."""
    reductions = kernel.find_reductions()
    if len(reductions) < 2 or not inner_loops or get_size_hint(get_extent(row)) < _MIN_ROW_COUNT:
        return []
    row_lengths = map(get_trip_count, [inner_loops, *(reduction.loops for reduction in reductions)])
    if not all(isinstance(length, int) and length <= _MAX_ROW_LENGTH for length in row_lengths):
        return []
    row_loops = set(kernel.loops).difference(inner_loops)
    row_values = [
        value for value in kernel.value.walk() if row in value.free_indices and value.free_indices <= row_loops
    ]
    phases: list[Value] = []
    for value in sorted(row_values, key=lambda value: len(list(value.walk()))):
        is_expensive = isinstance(value, Apply) and value.op in _VECTORIZED_OPS and value.dtype == FLOAT32
        if isinstance(value, Reduction) or (is_expensive and _is_function_of(value, phases)):
            phases.append(value)
    return phases


def _is_function_of(value: Value, phases: Sequence[Value]) -> bool:
    """Whether unchecked elementwise operations compute `value` from `phases` and from constants."""
    pending = [value]
    visited = set(phases)
    while pending:
        current = pending.pop()
        if current in visited or isinstance(current, Literal):
            continue
        if not isinstance(current, Apply) or current.check:
            return False
        visited.add(current)
        pending += current.operands
    return True


def emit_row_tiles(scope: LoopScope, row: Symbol, bounds: Bounds, phases: Sequence[Value]) -> Iterator[LoopScope]:
    """A loop over `row`, in whose scopes the values of `phases` are already computed."""
    builder = scope.builder
    start, stop = bounds
    results: dict[Value, Pointer] = {}

    def bind_row(first_row: Val, offset: Val) -> LoopScope:
        values = {value: result[offset] for value, result in results.items()}
        return scope.bind({row: first_row + offset}).bind(values)

    with builder.loop(start, stop, ROWS_PER_TILE) as first_row:
        row_count = (stop - first_row).min(ROWS_PER_TILE)
        is_active = builder.iota(ROWS_PER_TILE, INT32) < row_count.to(INT32)
        for phase in phases:
            phase_result = builder.allocate_scratch(phase.dtype, ROWS_PER_TILE)
            if isinstance(phase, Reduction):
                with builder.loop(0, row_count) as offset:
                    phase_result[offset] = bind_row(first_row, offset).emit_value(phase)
            else:
                vectors = {value: is_active.select(result.load(ROWS_PER_TILE), 1) for value, result in results.items()}
                phase_result.store(scope.bind(vectors).emit_value(phase))
            results[phase] = phase_result
        with builder.loop(0, row_count) as offset:
            yield bind_row(first_row, offset)
