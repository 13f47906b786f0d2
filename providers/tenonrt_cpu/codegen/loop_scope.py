"""Emits loop IR expressions at one point of a loop nest, as scalars or vectorized over one loop."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tenonrt.dims import Atom, Dim, Expr, Symbol, get_coefficient, get_terms, is_nonnegative, substitute
from tenonrt_cpu.codegen.elementwise import ELEMENTWISE_EMITTERS
from tenonrt_cpu.codegen.float16 import emit_cast
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.quantization import Quantization, Quantizer, match_quantization
from tenonrt_cpu.codegen.reductions import emit_combine, reduce_lanes
from tenonrt_cpu.codegen.store_forwarding import StoreAndForward
from tenonrt_cpu.codegen.transcendentals import emit_one_plus_exp
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT32, INT32, Val
from tenonrt_cpu.target import select_vector_width
from tenonrt_loops.ir.indexing import find_loop_indices, get_extent, get_size_hint, get_trip_count
from tenonrt_loops.ir.loop_ir import Apply, Buffer, Dot, IndexExpr, Kernel, Literal, Load, Reduction, Value
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp

_MAX_UNROLLED_OPERATIONS = 80
_SUM_BLOCK_SIZE = 256
"""A float sum is blocked at this many terms per lane, so that its rounding error grows with the count of blocks."""

type Bounds = tuple[Val, Val]
"""The start and the stop of a range of iterations."""


@dataclass(frozen=True)
class VectorLanes:
    """The lanes hold `count` consecutive iterations of `loop`, from `first`. `mask` selects the active lanes."""

    loop: Symbol
    first: Val
    count: int
    mask: Val | None = None


class MemoryAccess(NamedTuple):
    """The operands of a load or store: the address of its elements, their count and the active lanes."""

    pointer: Pointer
    lanes: int
    mask: Val | None


class LoopScope:
    """The values of the enclosing loops' indices, and of the expressions that have been emitted so far.

    Each expression is emitted once, in the outermost scope that requests it. A reduction outside any vectorized loop
    is vectorized over its own innermost loop, with `reduction_lanes` lanes per register.
    """

    def __init__(self, builder: KernelBuilder, reduction_lanes: int = 1) -> None:
        self.builder = builder
        self.lanes: VectorLanes | None = None
        self._reduction_lanes = reduction_lanes
        self._values: ChainMap[Any, Val] = ChainMap(dict(builder.sizes))
        self._quantizers: Mapping[Value, Quantizer] = {}
        self._bound_loops = frozenset(symbol for symbol in builder.sizes if symbol.extent is not None)

    # Nested scopes and loops. A method that yields scopes emits the caller's `for` body inside the loop.

    def bind(self, values: Mapping[Any, Val], lanes: VectorLanes | None = None) -> LoopScope:
        """A nested scope, in which the loop indices and expressions that key `values` have those values."""
        child = LoopScope(self.builder, self._reduction_lanes)
        child.lanes = lanes or self.lanes
        child._values = self._values.new_child(dict(values))
        child._quantizers = self._quantizers
        new_loops = [key for key in values if isinstance(key, Symbol)]
        if lanes:
            new_loops.append(lanes.loop)
        child._bound_loops = self._bound_loops.union(new_loops)
        return child

    def create_child(self) -> LoopScope:
        """A nested scope for a branch, so that code after the branch reuses no value that was emitted inside it."""
        return self.bind({})

    def bind_lanes(self, loop: Symbol, first: Val, count: int) -> LoopScope:
        return self.bind({}, VectorLanes(loop, first, count))

    def bind_masked_lanes(self, loop: Symbol, first: Val, count: int, active_count: Val) -> LoopScope:
        mask = self.builder.iota(count, INT32) < active_count.to(INT32)
        return self.bind({}, VectorLanes(loop, first, count, mask))

    def emit_loops(self, loops: Sequence[Symbol], body_value: Value) -> Iterator[LoopScope]:
        """A nest of scalar `loops`, with each loop-invariant part of `body_value` hoisted as far as possible."""
        if not loops:
            yield self
            return
        self.hoist_invariants(body_value)
        with self.builder.loop(0, self.emit_extent(loops[0])) as index:
            yield from self.bind({loops[0]: index}).emit_loops(loops[1:], body_value)

    def emit_vector_loop(self, loop: Symbol, lanes: int, bounds: Bounds | None = None) -> Iterator[LoopScope]:
        """A vectorized loop. The body is emitted again with a mask if there may be a remainder."""
        start, stop = bounds or (self.builder.constant(0), self.emit_extent(loop))
        extent = get_extent(loop)
        if lanes == 1 or not isinstance(extent, int) or extent >= lanes:
            with self.builder.loop(start, stop - (lanes - 1), lanes) as first:
                yield self.bind({loop: first}) if lanes == 1 else self.bind_lanes(loop, first, lanes)
        if extent % lanes != 0:
            remainder = (stop - start) & (lanes - 1)
            with self.builder.emit_if(remainder > 0):
                yield self.bind_masked_lanes(loop, stop - remainder, lanes, remainder)

    def emit_overlapping_loop(self, loop: Symbol, lanes: int, bounds: Bounds | None = None) -> Iterator[LoopScope]:
        """`emit_vector_loop` for an idempotent body. The last vector overlaps the previous one, and needs no mask."""
        extent = get_extent(loop)
        if not isinstance(extent, int) or extent < lanes or extent % lanes == 0:
            yield from self.emit_vector_loop(loop, lanes, bounds)
            return
        start, stop = bounds or (0, extent)
        with self.builder.loop(start, stop, lanes) as first:
            yield self.bind_lanes(loop, first.min(extent - lanes), lanes)

    def get_lane_count(self, loop: Symbol) -> int:
        """How many iterations of an enclosing `loop` are in the lanes."""
        if self.lanes and self.lanes.loop == loop:
            return self.lanes.count
        return self._values[loop].lanes

    # Loop-invariant code motion.

    def hoist_invariants(self, root: Value, excluded: Value | None = None) -> None:
        """Emits here the parts of `root` that depend only on enclosing loops, and not on the value `excluded`."""
        visited = {root}
        pending = [root]
        while pending:
            value = pending.pop()
            if value.free_indices <= self._bound_loops and (excluded is None or excluded not in value.walk()):
                self.emit_value(value)
            elif value not in self._values and value is not excluded:
                self.hoist_divisions(value)
                if excluded is None:
                    self._hoist_quantizer(value)
                pending += [operand for operand in value.operands if operand not in visited]
                visited.update(value.operands)

    def hoist_divisions(self, value: Value) -> None:
        """Emits here the invariant divisions, minima and maxima in the index expression of `value`."""
        for monomial in get_terms(value.index_expression):
            for atom in monomial:
                if atom.op != "symbol" and all(map(self._is_bound, atom.symbols)):
                    self._emit_atom(atom)

    def _hoist_quantizer(self, value: Value) -> None:
        """If `value` quantizes with a per-tensor scale, emits here what replaces its division by that scale."""
        quantization = match_quantization(value)
        if quantization is None or value in self._quantizers or not self.builder.has_fused_multiply_add:
            return
        scale = quantization.find_per_tensor_scale()
        if scale is not None:
            quantizer = Quantizer(value.dtype, self.emit_value(quantization.zero_point), self.emit_value(scale))
            self._quantizers = {**self._quantizers, value: quantizer}

    def _is_bound(self, symbol: Symbol) -> bool:
        return symbol in self._bound_loops or symbol.extent is None

    # Index arithmetic.

    def emit_dim(self, dim: Dim) -> Val:
        if isinstance(dim, int):
            return self.builder.constant(dim)
        if isinstance(dim, Symbol):
            return self._emit_symbol(dim)
        if dim not in self._values:
            self._values[dim] = self._emit_polynomial(dim)
        return self._values[dim]

    def emit_extent(self, loop: Symbol) -> Val:
        return self.emit_dim(get_extent(loop))

    def emit_dim_or_int(self, dim: Dim) -> Val | int:
        """`emit_dim`, except that a constant stays a Python int, on which a generator can branch."""
        return dim if isinstance(dim, int) else self.emit_dim(dim)

    def emit_stride(self, load: Load, loop: Symbol) -> Val | int:
        stride = get_coefficient(load.offset, loop)
        assert stride is not None
        return self.emit_dim_or_int(stride)

    def _emit_polynomial(self, polynomial: Expr) -> Val:
        terms = []
        for monomial, coefficient in get_terms(polynomial).items():
            factors: list[Any] = [self._emit_atom(atom) for atom in monomial]
            if coefficient != 1 or not monomial:
                factors.append(coefficient)
            terms.append(factors)
        return reduce(operator.add, (reduce(operator.mul, factors) for factors in terms))

    def _emit_symbol(self, symbol: Symbol) -> Val:
        if self.lanes and symbol == self.lanes.loop:
            return self.lanes.first + self.builder.iota(self.lanes.count)
        return self._values[symbol]

    def _emit_atom(self, atom: Atom) -> Val:
        if atom.op == "symbol":
            return self._emit_symbol(atom.symbol)
        if atom not in self._values:
            self._values[atom] = self._emit_dim_function(atom.op, *atom.args)
        return self._values[atom]

    def _emit_dim_function(self, op: str, left: Dim, right: Dim) -> Val:
        """A minimum, a maximum or a floor division. A division by a dim that is 0 gives 0."""
        a = self.emit_dim(left)
        b = self.emit_dim(right)
        if op == "min":
            return a.min(b)
        if op == "max":
            return a.max(b)
        may_be_zero = isinstance(right, Expr)
        divisor = b.max(1) if may_be_zero else b
        quotient = a // divisor if is_nonnegative(left) else (a < 0).select(~(~a // divisor), a // divisor)
        return (b > 0).select(quotient, 0) if may_be_zero else quotient

    # Memory accesses.

    def emit_access(self, buffer: Buffer, offset: Dim) -> MemoryAccess:
        """Addresses `buffer[offset]` for all lanes: as a scalar, a contiguous vector, a strided one or a gather."""
        base = self.builder.buffers[buffer]
        lanes = self.lanes
        stride = self._find_lane_stride(offset)
        if lanes is None or stride is None:
            index = self.emit_dim(offset)
            mask = lanes.mask if lanes and index.lanes > 1 else None
            return MemoryAccess(base + index, index.lanes, mask)
        start = base + self.emit_dim(substitute(offset, {lanes.loop: 0}))
        if stride == 1:
            return MemoryAccess(start + lanes.first, lanes.count, lanes.mask)
        step = self.emit_dim_or_int(stride)
        return MemoryAccess((start + lanes.first * step).with_stride(step, lanes.count), lanes.count, lanes.mask)

    def _find_lane_stride(self, offset: Dim) -> Dim | None:
        """The difference of `offset` between adjacent lanes. None if it is not affine in the vectorized loop."""
        loops = find_loop_indices(offset)
        if self.lanes is None or self.lanes.loop not in loops:
            return None
        if any(loop in self._values and self._values[loop].lanes > 1 for loop in loops):
            return None
        return get_coefficient(offset, self.lanes.loop)

    def emit_pointer(self, buffer: Buffer, offset: Dim) -> Pointer:
        return self.emit_access(buffer, offset).pointer

    def store_result(self, kernel: Kernel) -> None:
        """Emits the kernel's statement, `buffer[offset] = value`."""
        result, mask = self._store(kernel.buffer, kernel.offset, kernel.value)
        observe_result = self.builder.result_observers.get(kernel.buffer)
        if observe_result:
            observe_result(result, mask)

    def _store(self, buffer: Buffer, offset: Dim, value: Value) -> tuple[Val, Val | None]:
        """Returns the stored value, and the mask of its active lanes."""
        result = self.emit_value(value)
        pointer, lanes, mask = self.emit_access(buffer, offset)
        if lanes == 1 < result.lanes:  # The vectorized loop has at most one iteration, so `offset` has dropped it.
            result = result.extract(0)
        pointer.store(result.splat(lanes), mask)
        return result, mask

    # Expressions.

    def emit_value(self, value: Value) -> Val:
        if value not in self._values:
            self._values[value] = self._emit_uncached(value)
        return self._values[value]

    def emit_reduction(self, reduction: Reduction, lanes: int) -> Val:
        """With `lanes` above 1, it vectorizes the reduction's innermost loop and ends with a horizontal reduction."""
        width = 1
        if lanes > 1 and reduction.loops:
            width = select_vector_width(get_extent(reduction.loops[-1]), lanes)
        result = _ReductionEmitter(self, reduction, width).emit_nest(self, reduction.loops)
        return reduce_lanes(reduction.op, result) if width > 1 else result

    def _emit_uncached(self, value: Value) -> Val:
        match value:
            case Literal():
                return self.builder.constant(value.value, value.dtype)
            case IndexExpr():
                return self.emit_dim(value.dim)
            case Load():
                indices = dict(zip(value.indirect_indices, map(self.emit_value, value.operands)))
                scope = self.bind(indices) if indices else self
                pointer, lanes, mask = scope.emit_access(value.buffer, value.offset)
                return pointer.load(lanes, mask)
            case StoreAndForward():
                self._store(value.buffer, value.offset, value.operands[0])
                return self.emit_value(value.operands[0])
            case Reduction():
                is_vectorized = self.lanes or any(self.get_lane_count(loop) > 1 for loop in value.free_indices)
                return self.emit_reduction(value, 1 if is_vectorized else self._reduction_lanes)
            case Apply(op=ElementwiseOp.ADD, operands=(Literal(value=1), Apply(op=ElementwiseOp.EXP) as exp)):
                if value.dtype == FLOAT32 and exp not in self._values:
                    return emit_one_plus_exp(self.emit_value(exp.operands[0]))
        assert isinstance(value, Apply)
        quantization = match_quantization(value)
        if quantization:
            return self._emit_quantization(value, quantization)
        operands = [self.emit_value(operand) for operand in value.operands]
        if value.check:
            return self._emit_checked(value, *operands)
        if value.op is ElementwiseOp.CAST:
            return emit_cast(operands[0], value.dtype)
        if value.op is ElementwiseOp.BITCAST:
            return operands[0].bitcast(value.dtype)
        return ELEMENTWISE_EMITTERS[value.op](*operands)

    def _emit_quantization(self, value: Value, quantization: Quantization) -> Val:
        if isinstance(quantization.find_per_tensor_scale(), Literal):
            self._hoist_quantizer(value)  # LLVM folds its arithmetic.
        if value in self._quantizers and quantization.scaled not in self._values:
            return self._quantizers[value].emit(self.emit_value(quantization.scaled.operands[0]))
        quantizer = Quantizer(value.dtype, self.emit_value(quantization.zero_point))
        return quantizer.emit(self.emit_value(quantization.scaled))

    def _emit_checked(self, value: Apply, a: Val, b: Val) -> Val:
        if value.op is ElementwiseOp.NORMALIZE_INDEX:
            self._fail_if((a < -b) | (a >= b), value, a, b)
            return (a < 0).select(a + b, a)
        if value.op is ElementwiseOp.CHECK_RANGE:
            self._fail_if((a < 0) | (a > b), value, a, b)
            return a
        would_trap = b.eq(0)
        if value.op is ElementwiseOp.DIVIDE and a.dtype.kind == "i":
            would_trap |= a.eq(np.iinfo(a.dtype).min) & b.eq(-1)
        self._fail_if(would_trap, value, a, b)
        return ELEMENTWISE_EMITTERS[value.op](a, would_trap.select(1, b))  # Inactive lanes are divided too.

    def _fail_if(self, condition: Val, value: Apply, *operands: Val) -> None:
        assert value.check is not None
        if self.lanes and self.lanes.mask and condition.lanes > 1:
            condition &= self.lanes.mask
        self.builder.fail_if(condition, value.check, *operands)


class _ReductionEmitter:
    """Emits the loop nest of one reduction. Its innermost loop is vectorized by `width`."""

    def __init__(self, scope: LoopScope, reduction: Reduction, width: int) -> None:
        self._builder = scope.builder
        self._reduction = reduction
        self._width = width
        accumulator_lanes = max([width, *map(scope.get_lane_count, reduction.free_indices)])
        identity = reduction.op.get_identity(reduction.dtype)
        self._identity = scope.builder.constant(identity, reduction.dtype, accumulator_lanes)
        self._operation_count = len(list(reduction.walk()))

    def emit_nest(self, scope: LoopScope, loops: Sequence[Symbol]) -> Val:
        """The reduction over `loops`, which are the innermost of its loops."""
        reduction = self._reduction
        if not loops:
            return reduce(operator.mul, self._emit_factors(scope))
        for operand in reduction.operands:
            scope.hoist_invariants(operand)
        step = self._width if len(loops) == 1 else 1
        term_count = get_trip_count(loops)
        is_small = isinstance(term_count, int) and 0 < term_count * self._operation_count <= _MAX_UNROLLED_OPERATIONS
        if step == 1 and is_small:
            return self._emit_unrolled(scope, loops)
        extent = get_extent(loops[0])
        is_float_sum = reduction.dtype.kind == "f" and reduction.op is ReductionOp.SUM
        fits_one_block = isinstance(extent, int) and extent <= _SUM_BLOCK_SIZE * step
        if is_float_sum and not fits_one_block:
            return self._emit_blocked_sum(scope, loops, step)
        return self._emit_loop(scope, loops, step)

    def _emit_unrolled(self, scope: LoopScope, loops: Sequence[Symbol]) -> Val:
        loop, *inner_loops = loops
        indices = map(self._builder.constant, range(get_size_hint(get_extent(loop))))
        first, *rest = (scope.bind({loop: index}) for index in indices)
        result = self.emit_nest(first, inner_loops)
        for iteration in rest:
            result = self._emit_update(iteration, result, inner_loops)
        return result.splat(self._identity.lanes)

    def _emit_blocked_sum(self, scope: LoopScope, loops: Sequence[Symbol], step: int) -> Val:
        block_size = _SUM_BLOCK_SIZE * step
        total = self._builder.variable(self._identity)
        with self._builder.loop(0, scope.emit_extent(loops[0]), block_size) as start:
            previous_total = total.get()
            stop = (start + block_size).min(scope.emit_extent(loops[0]))
            total.set(previous_total + self._emit_loop(scope, loops, step, (start, stop)))
        return total.get()

    def _emit_loop(self, scope: LoopScope, loops: Sequence[Symbol], step: int, bounds: Bounds | None = None) -> Val:
        accumulator = self._builder.variable(self._identity)
        for iteration in scope.emit_vector_loop(loops[0], step, bounds):
            updated = self._emit_update(iteration, accumulator.get(), loops[1:])
            mask = iteration.lanes.mask if iteration.lanes and step > 1 else None
            accumulator.set(mask.select(updated, accumulator.get()) if mask else updated)
        return accumulator.get()

    def _emit_update(self, scope: LoopScope, accumulator: Val, inner_loops: Sequence[Symbol]) -> Val:
        if isinstance(self._reduction, Dot) and not inner_loops:
            a, b = self._emit_factors(scope)
            return a.fma(b, accumulator)
        return emit_combine(self._reduction.op, accumulator, self.emit_nest(scope, inner_loops))

    def _emit_factors(self, scope: LoopScope) -> list[Val]:
        """The factors of one term: two for a `Dot`, less any zero point in the first, and otherwise one."""
        operands = [emit_cast(scope.emit_value(operand), self._reduction.dtype) for operand in self._reduction.operands]
        if len(operands) == 3:
            a, b, zero_point = operands
            return [a - zero_point, b]
        return operands
