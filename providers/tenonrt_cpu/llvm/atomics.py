"""Atomic operations on integers that threads share."""

from __future__ import annotations

from tenonrt_cpu.llvm import ir
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import BOOL, Val, get_llvm_type

_CMPXCHG_RESULT = ir.Type("{i64, i1}")


def load_acquire(word: Pointer) -> Val:
    word_type = get_llvm_type(word.dtype)
    instruction = f"load atomic {word_type.text}, {word.raw.operand} acquire, align {word.dtype.itemsize}"
    return Val(word.ir_builder, word.ir_builder.emit(word_type, instruction), word.dtype)


def store_release(word: Pointer, value: Val) -> None:
    operands = f"{value.raw.operand}, {word.raw.operand}"
    word.ir_builder.emit_void(f"store atomic {operands} release, align {word.dtype.itemsize}")


def update_atomically(op: str, word: Pointer, operand: Val) -> Val:
    """LLVM's `atomicrmw`, with acquire and release ordering. Returns the previous value."""
    instruction = f"atomicrmw {op} {word.raw.operand}, {operand.raw.operand} acq_rel"
    return operand.with_raw(word.ir_builder.emit(operand.raw.type, instruction))


def compare_and_swap(word: Pointer, expected: Val, replacement: Val) -> Val:
    """Returns whether the int64 `word` held `expected`, and so was replaced."""
    operands = f"{word.raw.operand}, {expected.raw.operand}, {replacement.raw.operand}"
    result = word.ir_builder.emit(_CMPXCHG_RESULT, f"cmpxchg {operands} acq_rel acquire")
    return Val(word.ir_builder, word.ir_builder.emit(get_llvm_type(BOOL), f"extractvalue {result.operand}, 1"), BOOL)
