"""Hides the terms of a loop-invariant value from LLVM's loop strength reduction.

That pass tries the sums of the terms of each address in an innermost loop. With many rows of several terms it takes
most of a kernel's compile time, and then prunes its search so far that the loop spills. It may also move a term that
has a division into the loop.
"""

from __future__ import annotations

import copy

from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import Val


def emit_freeze[Value: (Val, Pointer)](value: Value) -> Value:
    """`value` as one opaque term. It costs no machine instruction."""
    frozen = copy.copy(value)
    frozen.raw = value.ir_builder.unary("freeze", value.raw)
    return frozen


class OpaqueCursor:
    """A pointer that a loop advances, and that keeps its own register.

    Loads then address it by a constant displacement. With an index register too, Intel processors split an instruction
    that has a memory operand into two micro-operations.
    """

    def __init__(self, builder: FunctionBuilder, start: Pointer) -> None:
        self._dtype = start.dtype
        self._address = builder.variable(start.to_address())

    def advance(self, element_count: Val | int) -> Pointer:
        """Returns the pointer before the increment."""
        pointer = Pointer.from_address(emit_freeze(self._address.get()), self._dtype)
        self._address.set((pointer + element_count).to_address())
        return pointer
