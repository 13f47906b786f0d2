"""Optimizes epilogues with activation functions, which are bound by the latency of dependency chains and division."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from tenonrt.dims import Symbol
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.values import FLOAT32, Val
from tenonrt_loops.ir.loop_ir import Apply, Kernel, Literal, SoftmaxDot, Value
from tenonrt_loops.ir.loop_transforms import rewrite_values
from tenonrt_loops.ir.ops import ElementwiseOp

_HIGH_LATENCY_OPS = (ElementwiseOp.EXP, ElementwiseOp.ERF, ElementwiseOp.TANH)


def has_high_latency_op(kernel: Kernel) -> bool:
    return any(isinstance(value, Apply) and value.op in _HIGH_LATENCY_OPS for value in kernel.value.walk())


def emit_interleaved_epilogues(iterations: Sequence[LoopScope], loop: Symbol, kernel: Kernel) -> None:
    """Computes and stores the kernel's result for several `iterations` of `loop`, each a vector.

    With a high-latency operation they are computed as one long vector, which interleaves their dependency chains.
    """
    count = len(iterations)
    is_power_of_two = count & (count - 1) == 0
    if count == 1 or not is_power_of_two or not has_high_latency_op(kernel):
        for iteration in iterations:
            iteration.store_result(kernel)
        return
    assert iterations[0].lanes is not None
    width = iterations[0].lanes.count
    leaf_values = {}
    for leaf in _find_leaves(kernel.value, loop):
        parts = [iteration.emit_value(leaf) for iteration in iterations]
        is_uniform = parts[0].lanes == 1 and loop not in leaf.free_indices
        leaf_values[leaf] = parts[0] if is_uniform else _concatenate_vectors([part.splat(width) for part in parts])
    results = LoopScope(iterations[0].builder).bind(leaf_values).emit_value(kernel.value)
    for index, iteration in enumerate(iterations):
        result = results.shuffle(range(index * width, (index + 1) * width))
        iteration.bind({kernel.value: result}).store_result(kernel)


def _find_leaves(root: Value, loop: Symbol) -> Iterator[Value]:
    """The inputs of the subgraph of unchecked elementwise operations that depend on `loop`."""
    visited = {root}
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, Apply) and not value.check and loop in value.free_indices:
            pending += [operand for operand in dict.fromkeys(value.operands) if operand not in visited]
            visited.update(value.operands)
        else:
            yield value


def _concatenate_vectors(vectors: Sequence[Val]) -> Val:
    while len(vectors) > 1:
        vectors = [low.shuffle(range(2 * low.lanes), high) for low, high in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


def replace_divisions_by_constants(kernel: Kernel) -> Kernel:
    """Multiplies by the reciprocal in the argument of erf, tanh or attention, which lose the last bit anyway."""
    if not any(isinstance(value, Apply) and value.op is ElementwiseOp.DIVIDE for value in kernel.value.walk()):
        return kernel
    return dataclasses.replace(kernel, value=rewrite_values(kernel.value, _rewrite_approximate_op))


def _rewrite_approximate_op(value: Value) -> Value:
    match value:
        case Apply(op=ElementwiseOp.ERF | ElementwiseOp.TANH) | SoftmaxDot():
            return _rewrite_first_operand(value)
    return value


def _rewrite_first_operand(value: Value) -> Value:
    first, *rest = value.operands
    rewritten = _multiply_by_reciprocal(first)
    return value if rewritten is first else dataclasses.replace(value, operands=(rewritten, *rest))


def _multiply_by_reciprocal(value: Value) -> Value:
    """Rewrites `x / constant`, also as the first term of a sum or the first choice of a `where`."""
    match value:
        case Apply(op=ElementwiseOp.DIVIDE, operands=(x, Literal(value=divisor))):
            if x.dtype == FLOAT32 and 1e-30 < abs(divisor) < 1e30:
                reciprocal = Literal(FLOAT32, value=np.float32(1 / divisor))
                return Apply(FLOAT32, (x, reciprocal), op=ElementwiseOp.MULTIPLY)
        case Apply(op=ElementwiseOp.ADD):
            return _rewrite_first_operand(value)
        case Apply(op=ElementwiseOp.WHERE, operands=(condition, chosen, other)):
            rewritten = _multiply_by_reciprocal(chosen)
            return value if rewritten is chosen else dataclasses.replace(value, operands=(condition, rewritten, other))
    return value
