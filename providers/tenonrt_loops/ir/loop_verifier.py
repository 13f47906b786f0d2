"""Checks the invariants of the loop IR that passes and code generators rely on."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tenonrt.dims import (
    Dim,
    Symbol,
    get_coefficient,
    get_symbols,
    get_terms,
    get_unbacked_symbols,
    is_nonnegative,
)
from tenonrt_loops.ir import loop_ir
from tenonrt_loops.ir.dtypes import BOOL, INT64, SUPPORTED_DTYPES
from tenonrt_loops.ir.extern import BindSizeParams
from tenonrt_loops.ir.indexing import find_loop_indices, get_extent, get_trip_count
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel, Program, SequentialLoop, Value
from tenonrt_loops.ir.resizable_buffers import Allocation, get_allocation
from tenonrt_loops.ir.sequential_loops import get_enclosing_loops
from tenonrt_loops.ir.verification import (
    VerificationError,
    Violation,
    describe_node,
    require_dtype,
    require_invariant,
    require_operand_count,
    verify_dot_types,
    verify_elementwise_types,
    verify_reduction_types,
)


def verify_loop_ir(program: Program, stage: str, bound_symbols: Collection[Symbol] = ()) -> None:
    """`bound_symbols` are the unbacked symbols that have values before `program` starts."""
    prefix = f"Invalid loop IR after stage {stage!r}"
    verifier = _ProgramVerifier(program, bound_symbols)
    for index, kernel in enumerate(program.kernels):
        try:
            verifier.verify_next_kernel(kernel)
        except Violation as violation:
            node = describe_node(f"kernel {index}", kernel.source_nodes)
            raise VerificationError(f"{prefix}: {node}: {violation}") from None
    for index, buffer in enumerate(program.outputs):
        if buffer not in verifier.written_buffers:
            raise VerificationError(f"{prefix}: no kernel writes output {index}")


class _ProgramVerifier:
    """Verifies kernels in execution order."""

    def __init__(self, program: Program, bound_symbols: Collection[Symbol]) -> None:
        self.written_buffers: set[Buffer | Allocation] = set()
        self._inputs = set(program.inputs.values())
        self._open_loops: list[SequentialLoop] = []
        self._entered_loops: set[SequentialLoop] = set()
        self._binding_loops: dict[Symbol, SequentialLoop | None] = {}
        """The innermost loop around the binding of each unbacked symbol."""
        self._imported_symbols = _find_imported_symbols(program).union(bound_symbols)

    def verify_next_kernel(self, kernel: Kernel | ExternKernel) -> None:
        self._enter_loops(get_enclosing_loops(kernel.enclosing_loop))
        if isinstance(kernel, Kernel):
            _verify_kernel(kernel)
        self._verify_unbacked_symbols(kernel)
        for buffer in kernel.get_read_buffers():
            require_invariant(
                self._is_initialized(buffer), "it reads a buffer of {} before any kernel writes it", buffer.dtype
            )
        require_invariant(
            kernel.buffer not in self._inputs and not kernel.buffer.weight, "it writes to an input or a weight"
        )
        self.written_buffers.add(get_allocation(kernel.buffer))

    def _verify_unbacked_symbols(self, kernel: Kernel | ExternKernel) -> None:
        dims = [buffer.size for buffer in (kernel.buffer, *kernel.get_read_buffers())]
        dims += [loop.trip_count for loop in self._open_loops]
        if isinstance(kernel, Kernel):
            reduction_loops = [loop for reduction in kernel.find_reductions() for loop in reduction.loops]
            dims += map(get_extent, (*kernel.loops, *reduction_loops))
            dims += kernel.get_index_expressions()
        else:
            dims += [dim for shape in kernel.input_shapes for dim in shape]
            if isinstance(kernel.params, BindSizeParams):
                self._binding_loops[kernel.params.symbol] = kernel.enclosing_loop
                dims.append(kernel.params.element_count)
        for symbol in get_unbacked_symbols(*dims) - self._imported_symbols:
            is_bound = symbol in self._binding_loops and self._binding_loops[symbol] in (None, *self._open_loops)
            require_invariant(
                is_bound, "it uses the unbacked symbol {!r} outside the scope of its binding", symbol.name
            )

    def _is_initialized(self, buffer: Buffer) -> bool:
        return get_allocation(buffer) in self.written_buffers or buffer in self._inputs or buffer.weight is not None

    def _enter_loops(self, loops: list[SequentialLoop]) -> None:
        for loop in loops:
            if loop in self._open_loops:
                continue
            require_invariant(loop not in self._entered_loops, "the kernels of its sequential loop are not consecutive")
            self._entered_loops.add(loop)
            if loop.condition:
                require_dtype("the condition of its loop", loop.condition.dtype, BOOL)
                require_invariant(
                    self._is_initialized(loop.condition), "the condition of its loop is not written before it"
                )
        self._open_loops = loops


def _find_imported_symbols(program: Program) -> set[Symbol]:
    all_params = [kernel.params for kernel in program.kernels if isinstance(kernel, ExternKernel)]
    bindings = [params for params in all_params if isinstance(params, BindSizeParams)]
    return {params.symbol for params in bindings if params.is_import}


def _verify_kernel(kernel: Kernel) -> None:
    _verify_nest(kernel.loops)
    for value in kernel.value.walk():
        _verify_value(value)
        shadowed = set(value.bound_indices).intersection(kernel.loops)
        require_invariant(not shadowed, "the kernel's loops {} are bound again inside it", _list_names(shadowed))
    unbound = kernel.value.free_indices.difference(kernel.loops)
    require_invariant(not unbound, "no loop binds the indices {} of its value", _list_names(unbound))
    require_dtype("the stored value", kernel.value.dtype, kernel.buffer.dtype)
    if type(kernel.value).__module__ == loop_ir.__name__:  # A provider's own value may bind an index of the store.
        _verify_store_offset(kernel)


def _verify_store_offset(kernel: Kernel) -> None:
    indices = find_loop_indices(kernel.offset)
    unbound = indices.difference(kernel.loops)
    require_invariant(not unbound, "no loop binds the indices {} of its store", _list_names(unbound))
    _require_in_bounds("store", kernel.offset, kernel.buffer)
    if get_trip_count(kernel.loops) != 0:
        unused = {loop for loop in kernel.loops if loop not in indices and not _runs_at_most_once(loop)}
        require_invariant(not unused, "all iterations of the loops {} store to the same element", _list_names(unused))


def _runs_at_most_once(loop: Symbol) -> bool:
    return loop.extent is not None and is_nonnegative(1 - loop.extent)


def _verify_nest(loops: Sequence[Symbol]) -> None:
    for loop in loops:
        require_invariant(loop.extent is not None, "the loop {} has no extent", loop.name)
        require_invariant(loops.count(loop) == 1, "the loop {} occurs twice in a nest", loop.name)


def _verify_value(value: Value) -> None:
    require_invariant(value.dtype in SUPPORTED_DTYPES, "the dtype {} is not supported", value.dtype)
    match value:
        case loop_ir.Literal():
            require_operand_count(value, 0)
        case loop_ir.IndexExpr():
            require_operand_count(value, 0)
            require_dtype("an index expression", value.dtype, INT64)
        case loop_ir.Load():
            require_operand_count(value, len(value.indirect_indices))
            require_dtype("a load", value.dtype, value.buffer.dtype)
            for operand in value.operands:
                require_dtype("an indirect index", operand.dtype, INT64)
            _require_in_bounds("load", value.offset, value.buffer)
        case loop_ir.Apply():
            verify_elementwise_types(value, has_check=value.check is not None)
        case loop_ir.Dot() | loop_ir.SoftmaxDot():
            _verify_nest(value.loops)
            verify_dot_types(value, has_softmax=isinstance(value, loop_ir.SoftmaxDot))
        case loop_ir.Reduction():
            _verify_nest(value.loops)
            verify_reduction_types(value)


def _require_in_bounds(access: str, offset: Dim, buffer: Buffer) -> None:
    """Checks an affine offset whose strides and extents are all static, into a buffer of static size."""
    if not isinstance(buffer.size, int):
        return
    low = high = get_terms(offset).get((), 0)
    for loop in get_symbols(offset):
        stride = get_coefficient(offset, loop)
        if not isinstance(stride, int) or not isinstance(loop.extent, int) or loop.extent == 0:
            return
        low += min(stride, 0) * (loop.extent - 1)
        high += max(stride, 0) * (loop.extent - 1)
    message = "a {} reaches offsets {} to {} of a buffer of {} elements"
    require_invariant(buffer.size == 0 or (low >= 0 and high < buffer.size), message, access, low, high, buffer.size)


def _list_names(symbols: set[Symbol] | frozenset[Symbol]) -> list[str]:
    return sorted(symbol.name for symbol in symbols)
