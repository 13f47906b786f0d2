"""Functions, variables and structured control flow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tenonrt.limits import MAX_STACK_BYTES
from tenonrt.plugin import CACHE_LINE, DType
from tenonrt_cpu.llvm import ir
from tenonrt_cpu.llvm.ir_builder import IRBuilder
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import (
    BOOL,
    INT64,
    UINT8,
    Operand,
    Val,
    call_external,
    create_constant,
    create_iota,
    get_llvm_type,
)

STACK_SCRATCH_BYTES = 8 << 10
"""How much of a kernel's scratch is on the stack, where LLVM can promote it to registers and needs no base register."""


class Variable:
    """A mutable value: a stack slot that LLVM promotes to registers."""

    def __init__(self, builder: FunctionBuilder, initial: Val) -> None:
        self._initial = initial
        self._slot = builder.prologue.alloca(initial.raw.type)
        self.set(initial)

    def get(self) -> Val:
        return self._initial.with_raw(self._initial.ir_builder.load(self._slot, self._initial.raw.type))

    def set(self, value: Operand) -> None:
        self._initial.ir_builder.store(self._initial.coerce(value).raw, self._slot)


class FunctionBuilder:
    """Builds one function. Its arguments and its result are int64, which can also hold an address.

    With `takes_scratch`, one more argument follows: a pointer to the calling thread's scratch buffer.
    """

    def __init__(self, module: ir.Module, name: str, argument_count: int, *, takes_scratch: bool = False) -> None:
        parameter_types = [get_llvm_type(INT64)] * argument_count
        if takes_scratch:
            parameter_types.append(ir.POINTER)
        self.function = ir.Function(module, name, get_llvm_type(INT64), parameter_types)
        self.prologue = IRBuilder(self.function, self.function.prologue)
        self.ir_builder = IRBuilder(self.function, self.function.append_basic_block())
        self.arguments = [Val(self.ir_builder, raw, INT64) for raw in self.function.arguments[:argument_count]]
        self._stack_bytes = 0
        self._buffer_bytes = 0
        self._scratch_buffer = self.function.arguments[-1] if takes_scratch else None
        if self._scratch_buffer is not None:  # LLVM then knows as much about it as about a stack allocation.
            self.function.parameter_attributes[self._scratch_buffer] = f"noalias align {CACHE_LINE}"

    @property
    def targets_x86(self) -> bool:
        return self.function.module.triple.startswith("x86")

    @property
    def targets_arm64(self) -> bool:
        return self.function.module.triple.startswith(("aarch64", "arm64"))

    @property
    def has_fused_multiply_add(self) -> bool:
        return self.targets_arm64 or "fma" in self.function.module.features

    def constant(self, value: Any, dtype: DType = INT64, lanes: int = 1) -> Val:
        """A `Val` is returned unchanged."""
        return value if isinstance(value, Val) else create_constant(self.ir_builder, value, dtype, lanes)

    def iota(self, lanes: int, dtype: DType = INT64) -> Val:
        return create_iota(self.ir_builder, lanes, dtype)

    def variable(self, initial: Operand) -> Variable:
        return Variable(self, self.constant(initial))

    def allocate_scratch(self, dtype: DType, count: int) -> Pointer:
        """Uninitialized memory, aligned to a cache line, that is valid until the function returns."""
        byte_count = -(-count * dtype.itemsize // CACHE_LINE) * CACHE_LINE
        if self._stack_bytes + self._buffer_bytes + byte_count > MAX_STACK_BYTES:
            raise OverflowError(f"a kernel would need over {MAX_STACK_BYTES} bytes of stack and scratch buffer")
        if self._scratch_buffer is not None and self._stack_bytes + byte_count > STACK_SCRATCH_BYTES:
            start = Pointer(self.prologue, self._scratch_buffer, UINT8) + self._buffer_bytes
            self._buffer_bytes += byte_count
            return Pointer(self.ir_builder, start.raw, dtype)
        self._stack_bytes += byte_count
        slot = self.prologue.alloca(get_llvm_type(dtype), count, CACHE_LINE)
        return Pointer(self.ir_builder, slot, dtype)

    def emit_return(self, result: Operand) -> None:
        self.ir_builder.emit_return(self.constant(result).raw)

    def call(self, callee: FunctionBuilder | Val | str, *arguments: Operand) -> Val:
        """Calls a function of this module, one at an address, or a C library function by name."""
        int64 = get_llvm_type(INT64)
        raw_arguments = [self.constant(argument).raw for argument in arguments]
        if isinstance(callee, str):
            result = call_external(self.ir_builder, callee, int64, *raw_arguments)
        elif isinstance(callee, FunctionBuilder):
            result = self.ir_builder.call(callee.function, raw_arguments)
        else:
            pointer = self.ir_builder.cast("inttoptr", callee.raw, ir.POINTER)
            result = self.ir_builder.call_pointer(pointer, int64, raw_arguments)
        return Val(self.ir_builder, result, INT64)

    @contextmanager
    def emit_if(self, condition: Val, likely: bool | None = None) -> Iterator[None]:
        with self.ir_builder.if_then(condition.raw, likely):
            yield

    def emit_cases(self, selector: Val, upper_bounds: Sequence[int]) -> Iterator[int]:
        """An if-else chain that yields each bound inside its branch.

        The first branch with `selector <= bound` runs, or else the last.
        """
        end_block = self.function.append_basic_block()
        for bound in upper_bounds[:-1]:
            with self.emit_if(selector <= bound):
                yield bound
                self.ir_builder.branch(end_block)
        yield upper_bounds[-1]
        self.ir_builder.branch(end_block)
        self.ir_builder.block = end_block

    @contextmanager
    def loop(self, start: Val | int, stop: Val | int, step: int = 1) -> Iterator[Val]:
        """`for index in range(start, stop, step)`."""
        ir_builder = self.ir_builder
        start = self.constant(start)
        preheader = ir_builder.block
        body_block = self.function.append_basic_block()
        exit_block = self.function.append_basic_block()
        ir_builder.branch_if((start < stop).raw, body_block, exit_block)
        ir_builder.block = body_block
        phi = ir_builder.phi(start.raw.type)
        phi.add_incoming(start.raw, preheader)
        yield start.with_raw(phi)
        next_index = start.with_raw(ir_builder.binary("add nsw", phi, self.constant(step).raw))
        phi.add_incoming(next_index.raw, ir_builder.block)
        ir_builder.branch_if((next_index < stop).raw, body_block, exit_block)
        ir_builder.block = exit_block

    def iterate_range(self, count: int, *, unroll: bool) -> Iterator[Val]:
        """`range(count)` for a Python `for` statement, whose body is emitted `count` times or once in a loop."""
        if unroll:
            yield from map(self.constant, range(count))
            return
        with self.loop(0, count) as index:
            yield index

    @contextmanager
    def do_while(self) -> Iterator[Variable]:
        """Runs the body, and repeats it while the yielded condition is true."""
        condition = self.variable(self.constant(0, BOOL))
        body_block = self._start_block()
        yield condition
        exit_block = self.function.append_basic_block()
        self.ir_builder.branch_if(condition.get().raw, body_block, exit_block)
        self.ir_builder.block = exit_block

    @contextmanager
    def loop_forever(self) -> Iterator[None]:
        """Ends the function with a loop that only `emit_return` leaves."""
        body_block = self._start_block()
        yield
        self.ir_builder.branch(body_block)

    def _start_block(self) -> ir.Block:
        block = self.function.append_basic_block()
        self.ir_builder.branch(block)
        self.ir_builder.block = block
        return block
