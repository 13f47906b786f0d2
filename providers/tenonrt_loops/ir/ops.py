"""The scalar operations of both IRs."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

from tenonrt.plugin import FLOAT_FUNCTIONS, DType, reduction_identity
from tenonrt_loops.ir.dtypes import FLOAT16_DTYPES


class ElementwiseOp(Enum):
    """A function of corresponding elements. Before `CAST`, each value is the name that `Namespace.map` takes."""

    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"
    FMOD = "fmod"
    POWER = "power"
    NEGATIVE = "negative"
    ABS = "abs"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    BITWISE_AND = "bitwise_and"
    BITWISE_OR = "bitwise_or"
    BITWISE_XOR = "bitwise_xor"
    INVERT = "invert"
    LEFT_SHIFT = "left_shift"
    RIGHT_SHIFT = "right_shift"
    EQUAL = "equal"
    LESS = "less"
    LESS_EQUAL = "less_equal"
    WHERE = "where"

    SQRT = "sqrt"
    EXP = "exp"
    EXPM1 = "expm1"
    LOG = "log"
    LOG1P = "log1p"
    ERF = "erf"
    FLOOR = "floor"
    CEIL = "ceil"
    RINT = "rint"
    SIN = "sin"
    COS = "cos"
    TAN = "tan"
    ARCSIN = "arcsin"
    ARCCOS = "arccos"
    ARCTAN = "arctan"
    SINH = "sinh"
    COSH = "cosh"
    TANH = "tanh"
    ARCSINH = "arcsinh"
    ARCCOSH = "arccosh"
    ARCTANH = "arctanh"

    CAST = "cast"
    BITCAST = "bitcast"
    NORMALIZE_INDEX = "normalize_index"
    """`(index, size)`: checks that `-size <= index < size`, and adds `size` to a negative index."""
    CHECK_RANGE = "check_range"
    """`(x, limit)`: checks that `0 <= x <= limit`, and returns `x`."""


UNARY_FLOAT_OPS = frozenset(map(ElementwiseOp, FLOAT_FUNCTIONS))
COMPARISON_OPS = frozenset([ElementwiseOp.EQUAL, ElementwiseOp.LESS, ElementwiseOp.LESS_EQUAL])
INDEX_CHECK_OPS = frozenset([ElementwiseOp.NORMALIZE_INDEX, ElementwiseOp.CHECK_RANGE])
DIVISION_OPS = frozenset([ElementwiseOp.DIVIDE, ElementwiseOp.FMOD])
"""On integers they have a runtime check of the divisor."""


class Signature(NamedTuple):
    """The operands of an arithmetic op all have one dtype, which is not a 16-bit float."""

    operand_count: int
    dtype_kinds: str
    """The allowed values of `dtype.kind`."""

    def accepts(self, dtype: DType) -> bool:
        return dtype not in FLOAT16_DTYPES and dtype.kind in self.dtype_kinds


ARITHMETIC_SIGNATURES = {
    **dict.fromkeys(UNARY_FLOAT_OPS, Signature(1, "f")),
    **dict.fromkeys(COMPARISON_OPS, Signature(2, "fiub")),
    **dict.fromkeys(DIVISION_OPS, Signature(2, "fiu")),
    **dict.fromkeys(INDEX_CHECK_OPS, Signature(2, "i")),
    ElementwiseOp.ADD: Signature(2, "fiu"),
    ElementwiseOp.SUBTRACT: Signature(2, "fiu"),
    ElementwiseOp.MULTIPLY: Signature(2, "fiu"),
    ElementwiseOp.POWER: Signature(2, "f"),
    ElementwiseOp.NEGATIVE: Signature(1, "fiu"),
    ElementwiseOp.ABS: Signature(1, "fiu"),
    ElementwiseOp.MAXIMUM: Signature(2, "fiub"),
    ElementwiseOp.MINIMUM: Signature(2, "fiub"),
    ElementwiseOp.BITWISE_AND: Signature(2, "iub"),
    ElementwiseOp.BITWISE_OR: Signature(2, "iub"),
    ElementwiseOp.BITWISE_XOR: Signature(2, "iub"),
    ElementwiseOp.INVERT: Signature(1, "iub"),
    ElementwiseOp.LEFT_SHIFT: Signature(2, "iu"),
    ElementwiseOp.RIGHT_SHIFT: Signature(2, "iu"),
}
"""Every op but `WHERE`, `CAST` and `BITCAST`, which take any dtype."""


class ReductionOp(Enum):
    """Each value is the name that `Namespace.reduce` takes."""

    SUM = "sum"
    PROD = "prod"
    MAX = "max"
    MIN = "min"

    @property
    def combiner(self) -> ElementwiseOp:
        """The operation that adds one element to the accumulator."""
        return _COMBINERS[self]

    def get_identity(self, dtype: DType) -> Any:
        """The result of reducing no elements."""
        return reduction_identity(self.value, dtype)


_COMBINERS = {
    ReductionOp.SUM: ElementwiseOp.ADD,
    ReductionOp.PROD: ElementwiseOp.MULTIPLY,
    ReductionOp.MAX: ElementwiseOp.MAXIMUM,
    ReductionOp.MIN: ElementwiseOp.MINIMUM,
}
