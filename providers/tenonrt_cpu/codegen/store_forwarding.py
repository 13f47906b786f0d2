"""Avoids computing an expensive term of a row twice, as a softmax would for its denominator and then its result."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol, substitute
from tenonrt_loops.ir.loop_ir import Apply, Buffer, IndexExpr, Kernel, Literal, Load, Value
from tenonrt_loops.ir.loop_transforms import rewrite_values
from tenonrt_loops.ir.ops import UNARY_FLOAT_OPS


@dataclass(eq=False, repr=False, kw_only=True)
class StoreAndForward(Value):
    """Evaluates to its operand, and also stores it at `buffer[offset]`."""

    buffer: Buffer
    offset: Dim


def forward_reduction_terms(kernel: Kernel, inner: Symbol) -> Kernel:
    """Makes a reduction store its expensive term in the output row, from which the `inner` loop then loads it.

    No later rewrite may change the loops.
    """
    for reduction in kernel.find_reductions():
        term = reduction.operands[0]
        is_expensive = isinstance(term, Apply) and term.op in UNARY_FLOAT_OPS and term.dtype == kernel.buffer.dtype
        if not is_expensive or len(reduction.loops) != 1 or reduction.loops[0].extent != inner.extent:
            continue
        (reduced_loop,) = reduction.loops
        duplicate = _find_duplicate(kernel.value, term, reduced_loop, inner)
        if duplicate and duplicate.free_indices == {*kernel.loops}:
            offset = substitute(kernel.offset, {inner: reduced_loop})
            replacements = {
                term: StoreAndForward(term.dtype, (term,), buffer=kernel.buffer, offset=offset),
                duplicate: Load(term.dtype, buffer=kernel.buffer, offset=kernel.offset),
            }
            return _replace_values(kernel, replacements)
    return kernel


def _replace_values(kernel: Kernel, replacements: dict[Value, Value]) -> Kernel:
    return dataclasses.replace(kernel, value=rewrite_values(kernel.value, lambda value: replacements.get(value, value)))


def _find_duplicate(root: Value, term: Value, loop: Symbol, renamed_loop: Symbol) -> Value | None:
    for value in root.walk():
        if renamed_loop in value.free_indices and is_equivalent(term, value, loop, renamed_loop):
            return value
    return None


def is_equivalent(a: Value, b: Value, loop: Symbol, renamed_loop: Symbol) -> bool:
    """Whether `b` is `a` with `renamed_loop` in place of `loop`."""
    if loop not in a.free_indices and a is b:
        return True
    if type(a) is not type(b) or a.dtype != b.dtype or len(a.operands) != len(b.operands):
        return False
    match a, b:
        case Load(indirect_indices=()), Load():
            return a.buffer is b.buffer and substitute(a.offset, {loop: renamed_loop}) == b.offset
        case IndexExpr(), IndexExpr():
            return substitute(a.dim, {loop: renamed_loop}) == b.dim
        case Literal(), Literal():
            return a.value.tobytes() == b.value.tobytes()
        case Apply(check=None), Apply():
            operand_pairs = zip(a.operands, b.operands)
            return a.op == b.op and all(is_equivalent(x, y, loop, renamed_loop) for x, y in operand_pairs)
    return False
