"""Emits loop IR expressions at one point of a loop nest, reusing the variables that are in scope there."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tenonrt.dims import Atom, Dim, Symbol, get_terms, substitute
from tenonrt.plugin import DType
from tenonrt_cuda.codegen.expressions import (
    format_cast,
    format_fma,
    format_function,
    format_literal,
    format_vector_type,
    get_c_type,
)
from tenonrt_cuda.codegen.thread_groups import reduce_group
from tenonrt_cuda.codegen.vectorization import is_aligned_vector
from tenonrt_cuda.codegen.writer import KernelWriter
from tenonrt_cuda.ir.scatter import split_scatter
from tenonrt_cuda.ir.values import BOOL, INT64
from tenonrt_loops.ir.indexing import get_extent, get_trip_count
from tenonrt_loops.ir.loop_ir import Apply, IndexExpr, Kernel, Literal, Load, Reduction, Value
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp

_SUM_BLOCK_SIZE = 256
"""A thread sums floats in blocks of this many elements, so that the rounding error grows with the block count."""
MAX_UNROLL_COUNT = 128
_MAX_GROUP_UNROLL_COUNT = 8
LANE = "lane"
"""The C variable of every loop over vector lanes. Those loops never nest."""


class CodegenScope:
    """Maps each enclosing loop, and each value that has been emitted, to its C variable.

    `lanes` are the loops over vector lanes. Each is the innermost loop of its kernel or its reduction.
    """

    def __init__(
        self, writer: KernelWriter, lanes: Sequence[Symbol] = (), variables: ChainMap[Any, str] | None = None
    ) -> None:
        self.writer = writer
        self._lanes = lanes
        self._variables: ChainMap[Any, str] = ChainMap(dict(writer.sizes)) if variables is None else variables

    def create_child(self, variables: Mapping[Any, str]) -> CodegenScope:
        return CodegenScope(self.writer, self._lanes, self._variables.new_child(dict(variables)))

    def emit_dim(self, dim: Dim) -> str:
        terms = []
        for monomial, coefficient in get_terms(dim).items():
            factors = [self._emit_atom(atom) for atom in monomial]
            if coefficient != 1 or not factors:
                factors.append(f"{coefficient}LL")
            terms.append(" * ".join(factors))
        return f"({' + '.join(sorted(terms))})"

    def hoist_divisions(self, kernel: Kernel) -> CodegenScope:
        """Emits the divisions of `kernel` that are invariant here. NVRTC does not hoist them, since they may trap."""
        for dim in kernel.get_index_expressions():
            atoms = [atom for monomial in get_terms(dim) for atom in monomial]
            for atom in atoms:
                if all(symbol in self._variables for symbol in atom.symbols):
                    self._emit_atom(atom)
        return self

    def emit_value(self, value: Value) -> str:
        if value not in self._variables:
            self._variables[value] = self.writer.declare_variable(value.dtype, self._emit_expression(value))
        return self._variables[value]

    def get_address(self, load: Load) -> str:
        return f"({self.writer.buffers[load.buffer]} + {self.emit_dim(load.offset)})"

    def emit_store(self, kernel: Kernel, lane: Symbol | None = None) -> None:
        """Stores one element, or a vector over `lane`. A scatter skips a negative index, and stops after a failure."""
        value, index_symbol, index = split_scatter(kernel)
        if index is None:
            self._store_value(kernel, value, lane)
            return
        with self.writer.emit_block(f"if ({self.emit_value(index)} >= 0 && status[0] == 0)"):
            self.create_child({index_symbol: self.emit_value(index)})._store_value(kernel, value, lane)

    def reduce_in_group(self, reduction: Reduction, rank: str, group_size: int | None) -> None:
        """Computes `reduction` with the whole thread group, which divides the outermost reduction loop."""
        accumulator = self._emit_reduction(reduction, reduction.loops, rank, group_size)
        self._variables[reduction] = accumulator
        if reduction.loops:
            reduce_group(self.writer, reduction.op.combiner, reduction.dtype, accumulator)

    @contextmanager
    def iterate_in_group(self, loop: Symbol, rank: str, group_size: int | None) -> Iterator[CodegenScope]:
        """Emits this thread's share of `loop`. A short loop is unrolled, so that its loads are in flight together."""
        writer = self.writer
        count = get_extent(loop)
        if group_size and _is_unrollable(count, group_size):
            with writer.emit_loop(0, self.emit_dim(count), group_size, unrolled=True) as first:
                index = writer.declare_variable(INT64, f"{first} + {rank}")
                with writer.emit_block(f"if ({index} < {count})" if count % group_size else ""):
                    yield self.create_child({loop: index})
        else:
            with writer.emit_loop(rank, self.emit_dim(count), group_size or "group_size") as index:
                yield self.create_child({loop: index})

    def _store_value(self, kernel: Kernel, value: Value, lane: Symbol | None) -> None:
        writer = self.writer
        buffer = writer.buffers[kernel.buffer]
        if lane is None:
            result = self.emit_value(value)
            writer.emit_line(f"{buffer}[{self.emit_dim(kernel.offset)}] = {result};")
            return
        results = self._declare_vector(value.dtype, lane)
        with self._iterate_lanes(lane, [value]) as scope:
            writer.emit_line(f"{results}.elements[{LANE}] = {scope.emit_value(value)};")
        if is_aligned_vector(kernel.offset, lane):
            base_offset = self.emit_dim(substitute(kernel.offset, {lane: 0}))
            writer.emit_line(f"store_vector({buffer} + {base_offset}, {results});")
            return
        with self._iterate_lanes(lane, []) as scope:
            writer.emit_line(f"{buffer}[{scope.emit_dim(kernel.offset)}] = {results}.elements[{LANE}];")

    def _declare_vector(self, dtype: DType, lane: Symbol) -> str:
        return self.writer.declare_c_variable(format_vector_type(get_c_type(dtype), get_extent(lane)), "{}")

    @contextmanager
    def _iterate_lanes(self, lane: Symbol, values: Iterable[Value]) -> Iterator[CodegenScope]:
        """Emits a loop over `lane`, after the vector loads, reductions and lane-invariant operands of `values`."""
        lane_variables: dict[Any, str] = {lane: LANE}
        pending = list(values)
        visited = set()
        while pending:
            value = pending.pop()
            if value in visited or value in self._variables:
                continue
            visited.add(value)
            if lane not in value.free_indices:
                self.emit_value(value)
            elif isinstance(value, Reduction):
                lane_variables[value] = self._emit_lane_reductions(value, lane)
            elif isinstance(value, Load) and _is_vector_load(value, lane):
                lane_variables[value] = self._emit_vector_load(value, lane)
            else:
                pending += value.operands
        with self.writer.emit_loop(0, self.emit_dim(get_extent(lane)), unrolled=True, index=LANE):
            yield self.create_child(lane_variables)

    def _emit_atom(self, atom: Atom) -> str:
        if atom.op == "symbol":
            return self._variables[atom.symbol]
        if atom not in self._variables:
            a, b = map(self.emit_dim, atom.args)
            if atom.op != "floordiv":
                op = ElementwiseOp.MINIMUM if atom.op == "min" else ElementwiseOp.MAXIMUM
                expression = format_function(op, INT64, a, b)
            elif atom.is_nonnegative:
                expression = f"{b} ? (u64){a} / (u64){b} : 0"
            else:
                expression = f"floordiv({a}, {b})"
            self._variables[atom] = self.writer.declare_variable(INT64, expression)
        return self._variables[atom]

    def _emit_expression(self, value: Value) -> str:
        match value:
            case Literal():
                return format_literal(value.value, value.dtype)
            case IndexExpr():
                return self.emit_dim(value.dim)
            case Load():
                return self._emit_load(value)
            case Reduction():
                return self._emit_reduction(value, value.loops)
        assert isinstance(value, Apply)
        operands = [self.emit_value(operand) for operand in value.operands]
        dtype = value.operands[-1].dtype
        if value.check:
            return self._emit_checked_function(value, *operands)
        if value.op is ElementwiseOp.BITCAST:
            return f"bitcast<{get_c_type(value.dtype)}>({operands[0]})"
        if value.op is ElementwiseOp.CAST:
            return format_cast(operands[0], dtype, value.dtype)
        return format_function(value.op, dtype, *operands)

    def _emit_address(self, load: Load, offset: Dim) -> tuple[str, str]:
        """Returns the address and the load's predicate. An index that failed its check is -1, and loads 0."""
        indices = dict(zip(load.indirect_indices, map(self.emit_value, load.operands)))
        scope = self.create_child(indices) if indices else self
        address = f"({self.writer.buffers[load.buffer]} + {scope.emit_dim(offset)})"
        return address, " && ".join(f"{index} >= 0" for index in indices.values())

    def _emit_load(self, load: Load) -> str:
        address, condition = self._emit_address(load, load.offset)
        return f"{condition} ? *{address} : 0" if condition else f"*{address}"

    def _emit_vector_load(self, load: Load, lane: Symbol) -> str:
        address, condition = self._emit_address(load, substitute(load.offset, {lane: 0}))
        vector = self.writer.emit_vector_load(get_c_type(load.dtype), get_extent(lane), address, condition or "true")
        return f"{vector}.elements[{LANE}]"

    def _emit_checked_function(self, value: Apply, a: str, b: str) -> str:
        assert value.check is not None
        dtype = value.dtype
        safe_value = 0
        if value.op is ElementwiseOp.NORMALIZE_INDEX:
            failure_condition = f"{a} < -{b} || {a} >= {b}"
            result = f"{a} < 0 ? {a} + {b} : {a}"
            safe_value = -1
        elif value.op is ElementwiseOp.CHECK_RANGE:
            failure_condition = f"{a} < 0 || {a} > {b}"
            result = a
        else:  # An integer division or remainder.
            failure_condition = f"{b} == 0"
            result = format_function(value.op, dtype, a, b)
            if value.op is ElementwiseOp.DIVIDE and dtype.kind == "i":
                failure_condition += f" || ({a} == {format_literal(np.iinfo(dtype).min, dtype)} && {b} == -1)"
        failed = self.writer.declare_variable(BOOL, failure_condition)
        self.writer.emit_line(f"if ({failed}) report_failure(status, {self.writer.checks[value.check]}, {a}, {b});")
        return f"{failed} ? {safe_value} : ({result})"

    def _emit_reduction(
        self, reduction: Reduction, loops: Sequence[Symbol], rank: str = "0", group_size: int | None = 1
    ) -> str:
        """Emits this thread's partial result: the outermost of `loops` starts at `rank` and steps by `group_size`."""
        accumulator = self.writer.declare_variable(reduction.dtype, _format_identity(reduction))
        if not loops:
            self._emit_accumulation(reduction, accumulator, ())
            return accumulator
        count = get_extent(loops[0])
        is_short = isinstance(count, int) and count <= _SUM_BLOCK_SIZE * (group_size or 1)
        is_float_sum = reduction.dtype.kind == "f" and reduction.op is ReductionOp.SUM
        if is_float_sum and not is_short:
            self._emit_blocked_sum(reduction, accumulator, loops, rank, group_size or "group_size")
        else:
            with self._iterate_reduction_loop(loops, rank, group_size) as scope:
                scope._emit_accumulation(reduction, accumulator, loops[1:])
        return accumulator

    def _emit_blocked_sum(
        self, reduction: Reduction, accumulator: str, loops: Sequence[Symbol], start: str, step: int | str
    ) -> None:
        writer = self.writer
        stop = self.emit_dim(get_extent(loops[0]))
        block_step = f"{_SUM_BLOCK_SIZE} * {step}"
        with writer.emit_loop(start, stop, block_step) as block_start:
            block_sum = writer.declare_variable(reduction.dtype, _format_identity(reduction))
            clamped_stop = format_function(ElementwiseOp.MINIMUM, INT64, stop, f"{block_start} + {block_step}")
            block_stop = writer.declare_variable(INT64, clamped_stop)
            with writer.emit_loop(block_start, block_stop, step) as index:
                self.create_child({loops[0]: index})._emit_accumulation(reduction, block_sum, loops[1:])
            writer.emit_line(f"{accumulator} += {block_sum};")

    @contextmanager
    def _iterate_reduction_loop(
        self, loops: Sequence[Symbol], rank: str, group_size: int | None
    ) -> Iterator[CodegenScope]:
        trip_count = get_trip_count(loops)
        if group_size == 1 and isinstance(trip_count, int) and 0 < trip_count <= MAX_UNROLL_COUNT:
            with self.writer.emit_loop(0, self.emit_dim(get_extent(loops[0])), unrolled=True) as index:
                yield self.create_child({loops[0]: index})
        else:
            with self.iterate_in_group(loops[0], rank, group_size) as scope:
                yield scope

    def _emit_lane_reductions(self, reduction: Reduction, lane: Symbol) -> str:
        """Emits a short reduction for each lane, such as that of a pooling window."""
        accumulators = self._declare_vector(reduction.dtype, lane)
        accumulator = f"{accumulators}.elements[{LANE}]"
        with self._iterate_lanes(lane, []):
            self.writer.emit_line(f"{accumulator} = {_format_identity(reduction)};")

        def emit_loops(scope: CodegenScope, loops: Sequence[Symbol]) -> None:
            if loops:
                with scope._iterate_reduction_loop(loops, "0", 1) as inner:
                    emit_loops(inner, loops[1:])
            else:
                with scope._iterate_lanes(lane, reduction.operands) as inner:
                    inner._emit_accumulation(reduction, accumulator, ())

        emit_loops(self, reduction.loops)
        return accumulator

    def _emit_accumulation(self, reduction: Reduction, accumulator: str, loops: Sequence[Symbol]) -> None:
        """Combines `accumulator` with the reduction over the remaining `loops`, or with one element if none remain."""
        if loops and loops[0] in self._lanes:
            with self._iterate_lanes(loops[0], reduction.operands) as scope:
                scope._emit_accumulation(reduction, accumulator, ())
            return
        if loops:
            operands = [self._emit_reduction(reduction, loops)]
        else:
            operands = [self._widen_operand(operand, reduction) for operand in reduction.operands]
        if len(operands) == 2:
            update = format_fma(reduction.dtype, operands[0], operands[1], accumulator)
        else:
            update = format_function(reduction.op.combiner, reduction.dtype, accumulator, *operands)
        self.writer.emit_line(f"{accumulator} = {update};")

    def _widen_operand(self, operand: Value, reduction: Reduction) -> str:
        """A GEMM's operands may be narrower than its accumulator."""
        return format_cast(self.emit_value(operand), operand.dtype, reduction.dtype)


def _format_identity(reduction: Reduction) -> str:
    return format_literal(reduction.op.get_identity(reduction.dtype), reduction.dtype)


def _is_unrollable(count: Dim, group_size: int) -> bool:
    return isinstance(count, int) and 0 < count <= _MAX_GROUP_UNROLL_COUNT * group_size


def _is_vector_load(load: Load, lane: Symbol) -> bool:
    return is_aligned_vector(load.offset, lane) and not any(lane in index.free_indices for index in load.operands)
