"""Interval analysis of the tensor IR. It proves that a tensor is finite, and bounds it, without computing it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tenonrt.dims import Dim, product
from tenonrt.limits import MAX_ELEMENTS
from tenonrt_loops.analysis.data_flow import strip_views
from tenonrt_loops.ir.indexing import create_loop_indices
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp
from tenonrt_loops.ir.tensor_ir import (
    Concat,
    Constant,
    Contraction,
    Elementwise,
    Fill,
    Gather,
    Input,
    Reduce,
    Tensor,
    View,
    sort_topologically,
)

MAX_INPUT_MAGNITUDE = 2.0**15
"""The analysis assumes this bound for each of `IntervalAnalysis.float_inputs`. Its caller checks that in each run."""
_RELATIVE_ERROR = 2.0**-6
"""More than the error of any one operation, including a blocked sum and a rounding to bfloat16."""
_FLOAT16_LIMITS = (1e-4, 65504.0)
_FLOAT32_LIMITS = (1e-30, 3e38)
"""A smaller magnitude may underflow, and a larger one may overflow. They also serve bfloat16 and float64."""


class Interval(NamedTuple):
    """Contains every element of a tensor, none of which is NaN. An infinite endpoint is a possible value."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))


class IntervalAnalysis:
    """The intervals of `roots`.

    `unmasked_scores` maps an attention to its scores before the mask. The caller checks in each run that every row of
    such a mask has a finite maximum, so that the softmax is not NaN.
    """

    def __init__(self, roots: Sequence[Tensor], unmasked_scores: Mapping[Tensor, Tensor]) -> None:
        self._unmasked_scores = unmasked_scores
        self._intervals: dict[Tensor, Interval | None] = {}
        self.float_inputs: list[Input] = []
        graph = sort_topologically(roots)
        required = set(roots)
        for tensor in reversed(graph):
            if tensor in required:
                required.update(self._get_operands(tensor))
        for tensor in filter(required.__contains__, graph):
            self._intervals[tensor] = self._compute_interval(tensor)

    def get_magnitude(self, tensor: Tensor) -> float:
        """An upper bound of the absolute values. It is infinite if an element may be NaN."""
        interval = self._intervals[tensor]
        return interval.magnitude if interval else math.inf

    def _get_operands(self, tensor: Tensor) -> Sequence[Tensor]:
        """Those on which the interval of `tensor` depends."""
        if _is_integer(tensor):
            return ()
        if tensor in self._unmasked_scores:
            return self._unmasked_scores[tensor], tensor.operands[1]
        return [operand for operand in tensor.operands if operand.dtype.kind != "b" or len(tensor.operands) == 1]

    def _compute_interval(self, tensor: Tensor) -> Interval | None:
        if _is_integer(tensor):
            limits = np.iinfo(np.uint8 if tensor.dtype.kind == "b" else tensor.dtype)
            return Interval(float(limits.min), float(limits.max))
        operands = [self._intervals[operand] for operand in self._get_operands(tensor)]
        intervals = [interval for interval in operands if interval]
        if len(intervals) < len(operands):
            return None
        match tensor:
            case Input():
                self.float_inputs.append(tensor)
                return Interval(-MAX_INPUT_MAGNITUDE, MAX_INPUT_MAGNITUDE)
            case Constant():
                array = tensor.weight.numpy()
                with np.errstate(invalid="ignore"):
                    return _compute_hull([float(array.min()), float(array.max())])
            case Fill():
                return _compute_hull([float(tensor.value)])
            case View() | Gather():
                return intervals[0]
            case Concat() if type(tensor) is Concat:
                return _compute_hull(endpoint for interval in intervals for endpoint in interval)
            case Elementwise():
                return _add_rounding_error(self._compute_elementwise(tensor, intervals), tensor)
            case Reduce():
                return _add_rounding_error(_compute_reduction(tensor, intervals[0]), tensor)
            case Contraction():
                return _add_rounding_error(_compute_contraction(tensor, *intervals[:2]), tensor)
        return None

    def _compute_elementwise(self, tensor: Elementwise, intervals: Sequence[Interval]) -> Interval | None:
        normalization = _match_normalization(tensor)
        if normalization and self.get_magnitude(normalization.source) < math.inf:
            bound = math.sqrt(normalization.element_count) * (1 + 4 * _RELATIVE_ERROR)
            return Interval(-bound, bound)
        if tensor.op is ElementwiseOp.MULTIPLY and tensor.operands[0] is tensor.operands[1]:
            return Interval(0.0, intervals[0].magnitude * intervals[0].magnitude)
        if len(intervals) == 1:
            return _compute_unary(tensor.op, intervals[0])
        return _compute_binary(tensor.op, *intervals)


def _is_integer(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "iub"


def _compute_hull(values: Iterable[float]) -> Interval | None:
    endpoints = list(values)
    return None if any(map(math.isnan, endpoints)) else Interval(min(endpoints), max(endpoints))


def _add_rounding_error(interval: Interval | None, tensor: Tensor) -> Interval | None:
    if interval is None:
        return None
    is_float16 = tensor.dtype == np.float16 or tensor.float16_dtype == np.float16
    min_normal, max_finite = _FLOAT16_LIMITS if is_float16 else _FLOAT32_LIMITS

    def round_up(value: float) -> float:
        if value <= 0:
            return 0.0 if value > -min_normal else max(value, -max_finite) * (1 - _RELATIVE_ERROR)
        rounded = max(value, min_normal) * (1 + _RELATIVE_ERROR)
        return math.inf if rounded > max_finite else rounded

    return Interval(-round_up(-interval.low), round_up(interval.high))


def _compute_unary(op: ElementwiseOp, x: Interval) -> Interval | None:
    match op:
        case ElementwiseOp.CAST:
            return x
        case ElementwiseOp.NEGATIVE:
            return Interval(-x.high, -x.low)
        case ElementwiseOp.ABS:
            return Interval(0.0, x.magnitude)
        case ElementwiseOp.RINT | ElementwiseOp.FLOOR | ElementwiseOp.CEIL:
            return Interval(x.low - 1, x.high + 1)
        case ElementwiseOp.ERF | ElementwiseOp.TANH:
            return Interval(-1.0, 1.0)
        case ElementwiseOp.SIN | ElementwiseOp.COS if x.magnitude < math.inf:
            return Interval(-1.0, 1.0)
        case ElementwiseOp.EXP:
            return Interval(0.0, math.exp(x.high) if x.high < 100 else math.inf)
        case ElementwiseOp.SQRT if x.low >= 0:
            return Interval(math.sqrt(x.low), math.sqrt(x.high))
    return None


def _compute_binary(op: ElementwiseOp, left: Interval, right: Interval) -> Interval | None:
    """The condition of a `WHERE` is not among the operands."""
    corners = [(x, y) for x in left for y in right]
    match op:
        case ElementwiseOp.ADD:
            return _compute_hull(x + y for x, y in corners)
        case ElementwiseOp.SUBTRACT:
            return _compute_hull(x - y for x, y in corners)
        case ElementwiseOp.MULTIPLY if max(left.magnitude, right.magnitude) < math.inf:
            return _compute_hull(x * y for x, y in corners)
        case ElementwiseOp.DIVIDE if right.low > 0 or right.high < 0:
            return _compute_hull(x / y for x, y in corners)
        case ElementwiseOp.MAXIMUM:
            return _compute_hull(map(max, corners))
        case ElementwiseOp.MINIMUM:
            return _compute_hull(map(min, corners))
        case ElementwiseOp.WHERE:
            return _compute_hull([*left, *right])
    return None


def _get_max_size(size: Dim) -> int:
    return size if isinstance(size, int) else MAX_ELEMENTS


def _compute_reduction(reduction: Reduce, x: Interval) -> Interval | None:
    if reduction.op is not ReductionOp.SUM or x.magnitude == math.inf:
        return None
    term_count = _get_max_size(product(reduction.operands[0].shape[axis] for axis in reduction.axes))
    return Interval(min(x.low, 0) * term_count, max(x.high, 0) * term_count)


def _compute_contraction(contraction: Contraction, left: Interval, right: Interval) -> Interval | None:
    """The interval contains 0. Partial sums that overflow may give NaN."""
    term_count = _get_max_size(product(contraction.operands[0].shape[len(contraction.shape) :]))
    max_finite = _FLOAT32_LIMITS[1] / 2
    if not max(left.magnitude, right.magnitude) < max_finite:
        return None
    max_weight = 1.0 if contraction.has_softmax else left.magnitude
    max_sum = term_count * max_weight * right.magnitude
    if max_sum > max_finite:
        return None
    bound = right.magnitude if contraction.has_softmax else max_sum
    return Interval(-bound, bound)


class _Normalization(NamedTuple):
    """`source / sqrt(sum(source * source) / element_count + epsilon)`, which is at most `sqrt(element_count)`."""

    source: Tensor
    element_count: float


def _match_normalization(tensor: Elementwise) -> _Normalization | None:
    """Intervals alone miss that the divisor grows with the dividend."""
    if tensor.op not in (ElementwiseOp.DIVIDE, ElementwiseOp.MULTIPLY):
        return None
    source, factor = tensor.operands
    loops = create_loop_indices(tensor.shape)
    root, index = strip_views(factor, loops)
    if tensor.op is ElementwiseOp.MULTIPLY:
        match root:
            case Elementwise(op=ElementwiseOp.DIVIDE, operands=(Fill(value=1), divisor)):
                root = divisor
            case _:
                return None
    match root:
        case Elementwise(op=ElementwiseOp.SQRT, operands=(Elementwise(op=ElementwiseOp.ADD) as variance,)):
            mean_square, epsilon = variance.operands
        case _:
            return None
    if not isinstance(epsilon, Fill) or not epsilon.value >= _FLOAT32_LIMITS[0]:
        return None
    match mean_square:
        case Elementwise(op=ElementwiseOp.DIVIDE, operands=(Reduce(op=ReductionOp.SUM) as total, Fill() as count)):
            (square,) = total.operands
            is_square = isinstance(square, Elementwise) and square.op is ElementwiseOp.MULTIPLY
            is_same_row = index == tuple(0 if axis in total.axes else loop for axis, loop in enumerate(loops))
            if is_square and square.operands == (source, source) and is_same_row and count.value >= 1:
                return _Normalization(source, float(count.value))
    return None
