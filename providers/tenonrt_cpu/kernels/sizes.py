"""The steps that bind or check unbacked symbols, and that pause the driver when a buffer needs more memory."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Atom, Dim, Symbol, get_terms
from tenonrt.limits import MAX_ELEMENTS
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.values import FLOAT64, Val
from tenonrt_loops.ir.extern import BindSizeParams
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, RuntimeCheck
from tenonrt_loops.ir.size_check import SIZE_FAULT, CheckSizesParams

OUT_OF_CAPACITY = RuntimeCheck("", "a buffer needs {0} bytes, but has {1}")
"""The executable handles this check by allocating, and then resumes the driver."""


@dataclass(eq=False, repr=False)
class BindSize:
    """Copies `value` to the frame slot of `symbol`."""

    value: Buffer
    symbol: Symbol
    element_count: Dim
    check: RuntimeCheck

    @property
    def work(self) -> Dim:
        return 1

    def emit(self, builder: KernelBuilder) -> None:
        with builder.single_chunk():
            size = builder.buffers[self.value][0]
            builder.store_size(self.symbol, size)
            is_addressable = _emit_magnitude(builder, self.element_count) <= MAX_ELEMENTS
            builder.fail_if((size < 0) | ~is_addressable, self.check, size)


@dataclass(eq=False, repr=False)
class CheckSizes:
    """Fails if `violation` is positive, and reports `operands`."""

    violation: Dim
    operands: tuple[Dim, Dim]
    check: RuntimeCheck

    @property
    def work(self) -> Dim:
        return 1

    def emit(self, builder: KernelBuilder) -> None:
        with builder.single_chunk():
            scope = LoopScope(builder)
            builder.fail_if(scope.emit_dim(self.violation) > 0, self.check, *map(scope.emit_dim, self.operands))


@dataclass(eq=False, repr=False)
class CheckCapacity:
    """Fails unless `capacity`, which is the size of a buffer's memory, is at least `byte_count`."""

    byte_count: Dim
    capacity: Symbol
    check: RuntimeCheck = OUT_OF_CAPACITY

    @property
    def work(self) -> Dim:
        return 1

    def emit(self, builder: KernelBuilder) -> None:
        with builder.single_chunk():
            byte_count = LoopScope(builder).emit_dim(self.byte_count)
            capacity = builder.sizes[self.capacity]
            builder.fail_if(byte_count > capacity, self.check, byte_count, capacity)


def schedule_size_binding(kernel: ExternKernel) -> BindSize | CheckSizes:
    params = kernel.get_params(BindSizeParams)
    if isinstance(params, CheckSizesParams):
        return CheckSizes(params.violation, params.operands, RuntimeCheck(kernel.source_nodes[0], params.message))
    check = RuntimeCheck(kernel.source_nodes[0], SIZE_FAULT)
    return BindSize(kernel.inputs[0], params.symbol, params.element_count, check)


def _emit_magnitude(builder: KernelBuilder, dim: Dim) -> Val:
    """The sum of the absolute values of the terms of `dim`, in float64, where a product cannot wrap around."""
    terms = [term.call_intrinsic("fabs") for term in _emit_float_terms(builder, dim)]
    return sum(terms[1:], terms[0])


def _emit_float_terms(builder: KernelBuilder, dim: Dim) -> list[Val]:
    terms = []
    for monomial, coefficient in get_terms(dim).items():
        term = builder.constant(coefficient, FLOAT64)
        for atom in monomial:
            term *= _emit_float_atom(builder, atom)
        terms.append(term)
    return terms


def _emit_float_atom(builder: KernelBuilder, atom: Atom) -> Val:
    """A quotient is not rounded, which changes it by less than 1."""
    if atom.op == "symbol":
        return builder.sizes[atom.symbol].to(FLOAT64)
    left, right = (sum(_emit_float_terms(builder, arg), builder.constant(0, FLOAT64)) for arg in atom.args)
    if atom.op == "floordiv":
        return right.eq(0).select(0, left / right)
    return left.min(right) if atom.op == "min" else left.max(right)
