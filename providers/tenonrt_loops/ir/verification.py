"""What the verifiers of both IRs share: their errors, and the dtype rules of operations.

Dims are symbolic, and guards may make two different expressions equal. So unless the IR promises that two dims are the
same expression, the verifier rejects only what is provably wrong.
"""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt.errors import CompileError
from tenonrt.plugin import DType
from tenonrt_loops.ir import loop_ir, tensor_ir
from tenonrt_loops.ir.dtypes import BOOL, FLOAT16_DTYPES, FLOAT32
from tenonrt_loops.ir.loop_ir import Value
from tenonrt_loops.ir.ops import ARITHMETIC_SIGNATURES, COMPARISON_OPS, DIVISION_OPS, INDEX_CHECK_OPS, ElementwiseOp
from tenonrt_loops.ir.tensor_ir import Tensor


class VerificationError(CompileError):
    """A stage of the compiler produced malformed IR. The message numbers tensors and kernels as the printer does."""


class Violation(Exception):
    """What is wrong with one node. The caller adds which node it is."""


def describe_node(name: str, source_nodes: Sequence[str]) -> str:
    return f"{name} of {', '.join(source_nodes)}" if any(source_nodes) else name


def require_invariant(condition: bool, message: str, *arguments: object) -> None:
    """`message` is formatted with `arguments` only on failure, as formatting dims is slow."""
    if not condition:
        raise Violation(message.format(*arguments))


def require_operand_count(node: Tensor | Value, *allowed_counts: int) -> None:
    if len(node.operands) not in allowed_counts:
        expected = " or ".join(map(str, allowed_counts))
        raise Violation(f"it has {len(node.operands)} operands, but must have {expected}")


def require_dtype(subject: str, actual: DType, expected: DType) -> None:
    require_invariant(actual == expected, "{} has dtype {}, but must have {}", subject, actual, expected)


def verify_elementwise_types(node: tensor_ir.Elementwise | loop_ir.Apply, has_check: bool) -> None:
    op = node.op
    dtypes = [operand.dtype for operand in node.operands]
    if op is ElementwiseOp.WHERE:
        require_operand_count(node, 3)
        require_dtype("the condition", dtypes[0], BOOL)
        require_dtype("operand 1", dtypes[1], node.dtype)
        require_dtype("operand 2", dtypes[2], node.dtype)
    elif op is ElementwiseOp.CAST:
        require_operand_count(node, 1)
        pair = {dtypes[0], node.dtype}
        is_direct = len(pair) == 1 or FLOAT32 in pair or pair.isdisjoint(FLOAT16_DTYPES)
        require_invariant(is_direct, "a cast from {} to {} must go through float32", dtypes[0], node.dtype)
    elif op is ElementwiseOp.BITCAST:
        require_operand_count(node, 1)
        require_invariant(dtypes[0].itemsize == node.dtype.itemsize, "{} and {} differ in size", dtypes[0], node.dtype)
    else:
        signature = ARITHMETIC_SIGNATURES[op]
        require_operand_count(node, signature.operand_count)
        require_invariant(signature.accepts(dtypes[0]), "{} is not defined for {}", op.value, dtypes[0])
        require_dtype("the last operand", dtypes[-1], dtypes[0])
        require_dtype("the result", node.dtype, BOOL if op in COMPARISON_OPS else dtypes[0])
    needs_check = op in INDEX_CHECK_OPS or (op in DIVISION_OPS and node.dtype.kind != "f")
    require_invariant(
        has_check == needs_check, "this {} must have {} runtime check", op.value, "a" if needs_check else "no"
    )


def verify_dot_types(node: tensor_ir.Contraction | loop_ir.Reduction, has_softmax: bool) -> None:
    """The first two operands may be narrower than the accumulator."""
    if has_softmax:
        require_operand_count(node, 2)
        require_invariant(node.dtype.kind == "f", "a softmax is not defined for {}", node.dtype)
    else:
        require_operand_count(node, 2, 3)
    require_invariant(node.dtype != BOOL and node.dtype not in FLOAT16_DTYPES, "it cannot accumulate in {}", node.dtype)
    for operand in node.operands[:2]:
        is_float = operand.dtype.kind == "f" or operand.dtype in FLOAT16_DTYPES
        is_widened = is_float == (node.dtype.kind == "f") and operand.dtype.itemsize <= node.dtype.itemsize
        require_invariant(is_widened, "an operand of {} cannot accumulate in {}", operand.dtype, node.dtype)
    for zero_point in node.operands[2:]:
        require_dtype("the zero point", zero_point.dtype, node.dtype)


def verify_reduction_types(node: tensor_ir.Reduce | loop_ir.Reduction) -> None:
    require_operand_count(node, 1)
    require_dtype("the operand", node.operands[0].dtype, node.dtype)
    require_invariant(node.dtype not in FLOAT16_DTYPES, "it cannot accumulate in {}", node.dtype)
