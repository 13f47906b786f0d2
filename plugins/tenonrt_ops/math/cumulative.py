"""Cumulative sums and products along an axis."""

from contextlib import suppress

from tenonrt.dims import product
from tenonrt.plugin import Array, Namespace, Operator, TensorType, Unknown, axis_index, integers, like_input, operator
from tenonrt_loops.ir.extern import ScanParams
from tenonrt_loops.ir.ops import ReductionOp
from tenonrt_ops.index_arithmetic import flip
from tenonrt_ops.operands import require_scalar


def infer_cumulative_shape(x: TensorType, axis: TensorType) -> TensorType:
    require_scalar(axis, "axis")
    with suppress(Unknown):
        axis_index(integers(axis)[0], x.ndim)
    return like_input(x)


def _scan_middle_axis(xp: Namespace, params: ScanParams, x: Array) -> Array:
    """The fallback for the scan kernel. `x` has rank 3."""
    terms = xp.transpose(xp.cast(x, "f8" if x.dtype.kind == "f" else x.dtype), [1, 0, 2])
    if params.reverse:
        terms = flip(xp, terms, 0)
    prefixes = xp.accumulate(params.op.value, terms)  # The first entry is the empty prefix.
    y = xp.slice(prefixes, 0, 0 if params.exclusive else 1, x.shape[1])
    if params.reverse:
        y = flip(xp, y, 0)
    return xp.transpose(y, [1, 0, 2])


def scan_axis(xp: Namespace, x: Array, axis: int, params: ScanParams) -> Array:
    x_3d = xp.reshape(x, [product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])])
    y = xp.call_extern_kernel(params, _scan_middle_axis, TensorType(x.dtype, x_3d.shape), x_3d)
    return xp.reshape(y, x.shape)


def define_cumulative_operator(op_type: str, op: ReductionOp, since: int) -> Operator:
    @operator(op_type, since=since, shape=infer_cumulative_shape)
    def function(xp: Namespace, x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
        axis = axis_index(integers(axis)[0], x.ndim)
        return scan_axis(xp, x, axis, ScanParams(op, bool(exclusive), bool(reverse)))

    return function


cum_sum = define_cumulative_operator("CumSum", ReductionOp.SUM, since=11)
cum_prod = define_cumulative_operator("CumProd", ReductionOp.PROD, since=26)


def infer_log_cum_sum_exp_shape(x: TensorType, *, axis: int) -> TensorType:
    axis_index(axis, x.ndim)
    return like_input(x)


@operator("LogCumSumExp", since=29, shape=infer_log_cum_sum_exp_shape)
def log_cum_sum_exp(xp: Namespace, x: Array, *, axis: int) -> Array:
    np = xp.library
    return np.logaddexp.accumulate(x, axis, np.float64)
