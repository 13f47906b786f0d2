"""The `Namespace` that records an operator's function as tensor IR: views, gathers, reductions and contractions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from tenonrt.dims import (
    Dim,
    Expr,
    SizeCheck,
    Symbol,
    UnbackedSymbol,
    abbreviate_dim,
    get_broadcast_stride,
    get_symbols,
    get_unbacked_symbols,
    is_nonnegative,
    product,
    total,
)
from tenonrt.plugin import (
    INDEX_FAULT,
    Array,
    TensorType,
    Unknown,
    assume_at_least,
    broadcast_shapes,
    require_at_least,
    require_broadcastable,
    require_equal,
    type_name,
)
from tenonrt_loops.ir.dtypes import BOOL, FLOAT16_DTYPES, INT64
from tenonrt_loops.ir.extern import BindSizeParams, ExternParams, ExternPredicate
from tenonrt_loops.ir.indexing import Index, map_reshape_index
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp
from tenonrt_loops.ir.size_check import CheckSizesParams
from tenonrt_loops.ir.tensor_ir import (
    Concat,
    Contraction,
    ExternCall,
    Fill,
    Gather,
    Iota,
    Reduce,
    Region,
    View,
    strip_reshapes,
)
from tenonrt_loops.tracing.control_flow import ControlFlowTracing
from tenonrt_loops.tracing.traced_array import TracedArray

_BOOLEAN_REDUCTIONS = {ReductionOp.SUM: ReductionOp.MAX, ReductionOp.PROD: ReductionOp.MIN}
_MAX_OFFSET_SYMBOLS = 3


class TracingNamespace(ControlFlowTracing):
    """Generated code trusts the recorded shapes, so every method validates the shapes of its arguments."""

    checks_sizes = True

    def __init__(self, supports_extern: ExternPredicate | None = None) -> None:
        super().__init__()
        self._supports_extern = supports_extern
        self.bound_symbols: set[Symbol] = set()
        """The unbacked symbols that have size bindings."""
        self._checked_violations: set[tuple[Region | None, Dim]] = set()

    def reshape(self, x: Array, shape: Sequence[Dim]) -> Array:
        old_shape = x.shape
        new_shape = tuple(shape)
        if old_shape == new_shape:
            return x
        require_equal(product(old_shape), product(new_shape), "the element counts of a reshape")
        # The producer of `x` may run before a size check, so it must not write to a buffer of the new shape.
        is_checked = bool(get_unbacked_symbols(product(old_shape) - product(new_shape)))
        map_index = partial(map_reshape_index, old_shape=old_shape, new_shape=new_shape)
        return self._record_view(x, new_shape, map_index, is_reshape=not is_checked, omits_elements=is_checked)

    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        permutation = tuple(order)
        inverse = [permutation.index(axis) for axis in range(x.ndim)]
        if inverse == sorted(inverse):
            return x
        shape = [x.shape[axis] for axis in permutation]
        return self._record_view(x, shape, lambda index: tuple(index[i] for i in inverse), permutation=permutation)

    def broadcast_to(self, x: Array, shape: Sequence[Dim]) -> Array:
        if x.shape == tuple(shape):
            return x
        require_broadcastable(x.shape, shape, "an operand")
        new_axis_count = len(shape) - x.ndim
        strides = _get_broadcast_strides(x.shape, shape[new_axis_count:])

        def map_index(index: Index) -> Index:
            return tuple(coordinate * stride for coordinate, stride in zip(index[new_axis_count:], strides))

        sizes = zip(shape, [*[0] * new_axis_count, *strides])
        repeats_elements = any(size != 1 and stride != 1 for size, stride in sizes)
        return self._record_view(x, shape, map_index, repeats_elements=repeats_elements)

    def slice(self, x: Array, axis: int, start: Dim, count: Dim, step: int = 1) -> Array:
        if (start, count, step) == (0, x.shape[axis], 1):
            return x

        def map_index(index: Index) -> Index:
            return _replace_axis(index, axis, start + index[axis] * step)

        return self._record_view(x, _replace_axis(x.shape, axis, count), map_index, omits_elements=True)

    def windows(self, x: Array, axis: int, count: Dim, size: Dim, stride: int, dilation: int) -> Array:
        def map_index(index: Index) -> Index:
            return _replace_axis(index[:-1], axis, index[axis] * stride + index[-1] * dilation)

        shape = (*_replace_axis(x.shape, axis, count), size)
        may_overlap = not is_nonnegative(stride - 1 - (size - 1) * dilation)
        return self._record_view(x, shape, map_index, repeats_elements=may_overlap, omits_elements=True)

    def pad(self, x: Array, before: Sequence[Dim], after: Sequence[Dim], value: Array) -> Array:
        """Each axis gets two borders, with the padded size of later axes, and the unpadded size of earlier ones."""
        value = self.reshape(self.cast(value, x.dtype), [])
        shape = tuple(map(total, zip(before, x.shape, after)))
        pieces = [(x, tuple(before))]
        for axis, size in enumerate(x.shape):
            for start, width in ((0, before[axis]), (before[axis] + size, after[axis])):
                require_at_least(width, 0, "a pad")
                border = self.broadcast_to(value, (*x.shape[:axis], width, *shape[axis + 1 :]))
                offsets = (*before[:axis], start, *[0] * (x.ndim - axis - 1))
                pieces.append((border, offsets))
        return self._record_concat(shape, pieces)

    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        axis %= parts[0].ndim
        parts = self._unify_dtypes(parts)
        sizes = [part.shape[axis] for part in parts]
        size_sum = total(sizes)
        total_size = abbreviate_dim(size_sum)
        advance_offset = partial(self._advance_offset, abbreviate=total_size != size_sum)
        starts: Iterable[Dim] = accumulate(sizes[:-1], advance_offset, initial=0)
        shape = _replace_axis(parts[0].shape, axis, total_size)
        pieces = []
        for part, size, start in zip(parts, sizes, starts):
            piece = self._require_shape(part, _replace_axis(shape, axis, size), "the sizes of concatenated arrays")
            pieces.append((piece, _replace_axis((0,) * part.ndim, axis, start)))
        return self._record_concat(shape, pieces)

    def _advance_offset(self, offset: Dim, size: Dim, abbreviate: bool) -> Dim:
        """A long sum becomes one symbol, so that the parts of a concatenation share kernels."""
        offset += size
        if abbreviate:
            return abbreviate_dim(offset, max_symbol_count=1)
        if len(get_symbols(offset)) > _MAX_OFFSET_SYMBOLS and get_unbacked_symbols(offset):
            return self.bind_size(self.constant(offset, INT64), offset)
        return offset

    def _require_shape(self, x: TracedArray, shape: Sequence[Dim], description: str) -> TracedArray:
        """Where only a size check makes the dims equal, returns a view that no producer can write through."""
        for dim, expected in zip(x.shape, shape, strict=True):
            require_equal(dim, expected, description)
        if not any(get_unbacked_symbols(dim - expected) for dim, expected in zip(x.shape, shape) if dim != expected):
            return x
        return self._record_view(x, shape, lambda index: index, omits_elements=True)

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        axis_size = x.shape[axis]
        axis %= x.ndim
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        if isinstance(indices.tensor, Fill) and product(indices.shape) == 1:
            index = int(indices.tensor.value)
            start = index + axis_size if index < 0 else index
            if _is_within_axis(start, axis_size):
                return self.reshape(self.slice(x, axis, start, 1), shape)
        indices = self.cast(indices, INT64)
        if isinstance(strip_reshapes(x.tensor), Iota) and product(x.shape) == axis_size:
            # Each element equals its index, so only the bounds check remains.
            sizes = self.broadcast_to(self.constant(axis_size, INT64), indices.shape)
            message = INDEX_FAULT.replace("{axis}", str(axis))
            checked = self._record_elementwise(ElementwiseOp.NORMALIZE_INDEX, INT64, [indices, sizes], message)
            return self.reshape(checked, shape)
        return self.record(Gather(shape, x.dtype, (x.tensor, indices.tensor), axis=axis))

    def reduce(self, kind: str, x: Array, axes: Sequence[int]) -> Array:
        op = ReductionOp(kind)
        axes = sorted({axis % x.ndim for axis in axes if x.shape[axis] != 1})
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if x.dtype in FLOAT16_DTYPES:
            raise Unknown(f"reductions of {type_name(x.dtype)} are not compiled")
        if 0 in x.shape:
            return self.record(Fill(shape, x.dtype, value=op.get_identity(x.dtype)))
        if not axes:
            return x
        if len(axes) > 1 and product(shape) == 1:
            # A reduction to a scalar takes two steps, so that the first has an outer loop to parallelize.
            outer_axis_count = (len(axes) + 1) // 2
            return self.reduce(kind, self.reduce(kind, x, axes[outer_axis_count:]), axes[:outer_axis_count])
        if x.dtype == BOOL:
            op = _BOOLEAN_REDUCTIONS.get(op, op)
        return self.record(Reduce(shape, x.dtype, (x.tensor,), op=op, axes=tuple(axes)))

    def contract(self, a: Array, b: Array, depth: int) -> Array:
        a, b = self._unify_dtypes([a, b])
        rank = a.ndim - depth
        b = self._require_shape(b, (*b.shape[:rank], *a.shape[rank:]), "the contracted sizes of a matmul")
        shape = broadcast_shapes(a.shape[:rank], b.shape[:rank])
        if 0 in a.shape[rank:] + b.shape[rank:]:
            return self.record(Fill(shape, a.dtype, value=a.dtype.type(0)))
        if a.dtype == BOOL or a.dtype in FLOAT16_DTYPES:
            raise Unknown(f"matmuls of {type_name(a.dtype)} are not compiled")
        operands = tuple(self._resolve_broadcast(x, shape).tensor for x in (a, b))
        return self.record(Contraction(shape, a.dtype, operands, contracted_rank=depth))

    def _resolve_broadcast(self, x: TracedArray, result_shape: Sequence[Dim]) -> TracedArray:
        """Makes each leading dim of `x` equal to the result's, or the constant 1, as a `Contraction` requires."""
        strides = _get_broadcast_strides(x.shape, result_shape)
        contracted_shape = x.shape[len(result_shape) :]
        is_dynamic = any(isinstance(stride, Expr) for stride in strides)
        dims = result_shape if is_dynamic else x.shape
        shape = [*(1 if stride == 0 else dim for dim, stride in zip(dims, strides)), *contracted_shape]
        resolved: TracedArray = self.broadcast_to(x, shape) if is_dynamic else self.reshape(x, shape)
        return resolved

    def call_extern_kernel(
        self, params: object, fallback: Callable[..., Array], result_type: TensorType, *inputs: Array
    ) -> Array:
        if not isinstance(params, ExternParams) or not self._supports_extern or not self._supports_extern(params):
            return fallback(self, params, *inputs)
        operands = tuple(strip_reshapes(x.tensor) for x in inputs)
        shapes = tuple(x.shape for x in inputs)
        call = ExternCall(result_type.shape, result_type.dtype, operands, params=params, input_shapes=shapes)
        return self.record(call)

    def bind_size(self, size: Array, upper_bound: Dim | None, symbol: Dim | None = None) -> Dim:
        if symbol is None:
            symbol = UnbackedSymbol("size")
        if not isinstance(symbol, UnbackedSymbol) or symbol in self.bound_symbols:
            raise Unknown(f"it computes the size {symbol}, which its shape rule did not leave unknown")
        params = BindSizeParams(symbol, upper_bound)
        if not self._supports_extern or not self._supports_extern(params):
            raise Unknown("its output shape depends on data")
        operand = strip_reshapes(self.reshape(self.cast(size, INT64), []).tensor)
        binding = self.record(ExternCall((), INT64, (operand,), params=params, input_shapes=((),)))
        self.size_bindings[self.region].append(binding.tensor)
        self.bound_symbols.add(symbol)
        return symbol

    def is_bound(self, dim: Dim) -> bool:
        return get_unbacked_symbols(dim) <= self.bound_symbols

    def check_sizes(self, check: SizeCheck) -> None:
        if (self.region, check.violation) in self._checked_violations:
            return
        params = CheckSizesParams(
            UnbackedSymbol("check"), 0, violation=check.violation, message=check.message, operands=check.operands
        )
        if not self._supports_extern or not self._supports_extern(params):
            raise Unknown("it has a requirement on a size that depends on data")
        kernel = self.record(ExternCall((), INT64, (), params=params, input_shapes=()))
        self.size_bindings[self.region].append(kernel.tensor)
        self._checked_violations.add((self.region, check.violation))

    def _record_view(
        self, x: TracedArray, shape: Sequence[Dim], map_index: Callable[[Index], Index], **view_fields: Any
    ) -> TracedArray:
        if isinstance(x.tensor, Fill):
            return self.record(Fill(tuple(shape), x.dtype, value=x.tensor.value))
        return self.record(View(tuple(shape), x.dtype, (x.tensor,), map_index=map_index, **view_fields))

    def _record_concat(self, shape: Index, pieces: Sequence[tuple[TracedArray, Index]]) -> TracedArray:
        """`pieces` pairs each operand with its offsets in the result."""
        nonempty_pieces = [(array, offsets) for array, offsets in pieces if 0 not in array.shape]
        if len(nonempty_pieces) == 1:
            return nonempty_pieces[0][0]
        operands = tuple(array.tensor for array, _ in nonempty_pieces)
        all_offsets = tuple(offsets for _, offsets in nonempty_pieces)
        return self.record(Concat(shape, pieces[0][0].dtype, operands, offsets=all_offsets))


def _is_within_axis(index: Dim, axis_size: Dim) -> bool:
    """Adds guards where it can. If the result is False, the index needs a runtime check."""
    if get_unbacked_symbols(axis_size):
        return is_nonnegative(index) and is_nonnegative(axis_size - 1 - index)
    try:
        return assume_at_least(index, 0) and assume_at_least(axis_size - 1, index)
    except Unknown:
        return False


def _replace_axis(dims: Sequence[Dim], axis: int, dim: Dim) -> Index:
    return (*dims[:axis], dim, *dims[axis + 1 :])


def _get_broadcast_strides(shape: Sequence[Dim], target: Sequence[Dim]) -> list[Dim]:
    """The caller has checked that `shape` broadcasts to `target`."""
    return [0 if stride is None else stride for stride in map(get_broadcast_stride, shape, target)]
