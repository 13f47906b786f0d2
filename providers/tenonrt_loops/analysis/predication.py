"""Matches a kernel that stores a literal in the rows where a condition is false, so that those need no arithmetic."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from tenonrt.dims import Symbol
from tenonrt_loops.ir.loop_ir import Apply, Kernel, Literal, Load, Value
from tenonrt_loops.ir.ops import ElementwiseOp
from tenonrt_loops.ir.undefined import UndefinedLiteral


class RowPredicate(NamedTuple):
    is_live: Value
    fill: Kernel | None
    """What a dead row stores. None if it need store nothing."""


def match_row_predicate(kernel: Kernel, row_loops: Collection[Symbol]) -> RowPredicate | None:
    """Matches `where(load, value, literal)`, for a load that depends on no loop but `row_loops`."""
    match kernel.value:
        case Apply(op=ElementwiseOp.WHERE, operands=(Load(operands=()) as is_live, _, Literal() as literal)):
            has_check = any(isinstance(value, Apply) and value.check for value in kernel.value.walk())
            if has_check or not is_live.free_indices <= set(row_loops):
                return None
            fill = None if isinstance(literal, UndefinedLiteral) else dataclasses.replace(kernel, value=literal)
            return RowPredicate(is_live, fill)
    return None
