"""A value that nothing depends on, in both IRs. A generator may use its `value`, or leave memory as it is."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt_loops.ir.loop_ir import Literal
from tenonrt_loops.ir.tensor_ir import Fill


@dataclass(eq=False, repr=False, kw_only=True)
class UndefinedFill(Fill):
    pass


@dataclass(eq=False, repr=False, kw_only=True)
class UndefinedLiteral(Literal):
    pass
