"""Gives contractions narrower operands than their accumulators: wherever that is exact, and otherwise on request."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenonrt.dims import product
from tenonrt.plugin import DType, Weight
from tenonrt_loops.analysis.attention import MAX_HEAD_SIZE
from tenonrt_loops.ir.dtypes import FLOAT16_DTYPES, FLOAT32, INT8, INT16, INT32
from tenonrt_loops.ir.extern import CacheAppendParams, ScatterParams
from tenonrt_loops.ir.ops import ElementwiseOp
from tenonrt_loops.ir.tensor_ir import (
    Concat,
    Constant,
    Contraction,
    Elementwise,
    ExternCall,
    Fill,
    StateStore,
    Tensor,
    View,
    sort_topologically,
    strip_views,
)
from tenonrt_loops.tracing.namespace import TracingNamespace
from tenonrt_loops.tracing.traced_array import TracedArray

INT16_OPERAND_LIMIT = 255
"""The largest magnitude of an int16 operand of an integer GEMM, as each is the difference of two 8-bit integers."""
_MAX_RANGE_ANALYSIS_DEPTH = 8


@dataclass(frozen=True)
class LowPrecisionSupport:
    """The operands that a provider's GEMMs take, besides those of the result's dtype and int16 ones for int32."""

    int8_activation_dtype: DType | None = None
    """int8 or uint8: what it multiplies by int8 weights. Such a GEMM has the zero point as its third operand."""
    prefers_int8: Callable[[NDArray[np.int8]], bool] = lambda weights: True
    """Whether that is faster than int16 for these weights."""
    widens_int8_weights: bool = False
    """Whether a matrix product with int16 activations takes its weights as int8."""
    has_float16_weights: bool = False
    """Whether weights that are stored as 16-bit floats may stay so."""
    has_float16_activations: bool = False
    """Whether any operand that is widened from a 16-bit float is read as that type."""
    has_float16_caches: bool = False
    """Whether attention reads a KV cache of 16-bit floats as that type."""
    rounded_activation_dtype: DType | None = None
    """The 16-bit float to round activations to, if the other operand is a weight. Only this option loses precision."""


class _Quantized(NamedTuple):
    """An int32 tensor, as `int32(data) - zero_point`."""

    data: Tensor
    """Of an 8-bit integer type."""
    zero_point: Tensor


class _QuantizedWeights(NamedTuple):
    data: Constant
    zero_point: int


def narrow_gemm_operands(outputs: Sequence[Tensor], support: LowPrecisionSupport) -> None:
    """Replaces the operands of each contraction, in place."""
    narrower = _OperandNarrower(support)
    for tensor in sort_topologically(outputs):
        if isinstance(tensor, Contraction):
            tensor.operands = narrower.narrow_operands(tensor)
    if support.has_float16_caches:
        _narrow_cache_operands(outputs)


def _narrow_cache_operands(outputs: Sequence[Tensor]) -> None:
    """Otherwise each step would widen the whole cache into a temporary."""
    graph = sort_topologically(outputs)
    use_counts = Counter(operand for tensor in graph for operand in tensor.operands) + Counter(outputs)
    for attention in graph:
        if not isinstance(attention, Contraction) or not attention.has_softmax or attention.dtype != FLOAT32:
            continue
        for contraction in filter(None, (attention, _find_score_gemm(attention.operands[0], use_counts))):
            left, right = contraction.operands
            source = _match_widened(right)
            cache = source and strip_views(source)
            if isinstance(cache, ExternCall) and isinstance(cache.params, CacheAppendParams | ScatterParams):
                contraction.operands = left, _strip_widening_cast(right)


def _find_score_gemm(scores: Tensor, use_counts: Counter[Tensor]) -> Contraction | None:
    """The GEMM that `scores` follow from element for element, if nothing else reads it, so that it will be fused."""
    pending = [scores]
    while pending:
        tensor = pending.pop()
        if use_counts[tensor] > 1:
            continue
        if isinstance(tensor, Contraction):
            head_size = tensor.operands[0].shape[-1]
            is_fusible = isinstance(head_size, int) and 1 < head_size <= MAX_HEAD_SIZE and tensor.dtype == FLOAT32
            return tensor if is_fusible and not tensor.has_softmax else None
        if isinstance(tensor, Elementwise) or (isinstance(tensor, View) and tensor.is_bijective):
            pending += reversed(tensor.operands)
    return None


class _OperandNarrower:
    """Memoizes conversions, so that contractions which share an operand also share its narrow form."""

    def __init__(self, support: LowPrecisionSupport) -> None:
        self._support = support
        self._xp = TracingNamespace()
        self._get_cast = cache(self._build_cast)
        self._get_sign_flip = cache(self._build_sign_flip)

    def narrow_operands(self, contraction: Contraction) -> tuple[Tensor, ...]:
        left, right = contraction.operands
        if contraction.dtype == FLOAT32 and self._support.has_float16_activations:
            if not contraction.has_softmax:
                left = _strip_widening_cast(left)
            return left, _strip_widening_cast(right)
        if contraction.dtype == FLOAT32 and not contraction.has_softmax:
            return self._narrow_floats(left, right)
        if contraction.dtype == INT32:
            return self._narrow_integers(left, right, is_matrix_product=contraction.contracted_rank == 1)
        return left, right

    def _narrow_floats(self, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        weights = _match_widened(right) or strip_views(right)
        if not isinstance(weights, Constant):
            return left, right
        if self._support.has_float16_weights:
            right = _strip_widening_cast(right)
        if self._support.rounded_activation_dtype:
            left = self._get_cast(left, self._support.rounded_activation_dtype)
        return left, right

    def _narrow_integers(self, left: Tensor, right: Tensor, is_matrix_product: bool) -> tuple[Tensor, ...]:
        weights = _match_quantized_weights(strip_views(right))
        int8_operands = weights and self._narrow_to_int8(left, right, weights)
        if int8_operands:
            return int8_operands
        for operand in (left, right):
            if max(map(abs, _infer_range(operand))) > INT16_OPERAND_LIMIT:
                return left, right
        if weights is None:
            return self._get_cast(left, INT16), self._get_cast(right, INT16)
        centered_weights: NDArray[Any] | None = None
        if self._support.widens_int8_weights and is_matrix_product:  # A Winograd convolution needs int16 weights.
            centered_weights = _center_as_int8(weights)
        if centered_weights is None:
            centered_weights = weights.data.weight.numpy().astype(INT16) - weights.zero_point
        return self._get_cast(left, INT16), _reapply_views(right, _replace_elements(weights.data, centered_weights))

    def _narrow_to_int8(self, left: Tensor, right: Tensor, weights: _QuantizedWeights) -> tuple[Tensor, ...] | None:
        """The 8-bit activations, the int8 weights with their zero point subtracted, and the activations' zero point."""
        activation_dtype = self._support.int8_activation_dtype
        if activation_dtype is None:
            return None
        activations = self._convert_activations(left, activation_dtype)
        if activations is None:
            return None
        elements = _center_as_int8(weights)
        if elements is None or not self._support.prefers_int8(elements):
            return None
        int8_weights = _reapply_views(right, _replace_elements(weights.data, elements))
        return activations.data, int8_weights, activations.zero_point

    def _convert_activations(self, tensor: Tensor, dtype: DType) -> _Quantized | None:
        """Expresses `tensor` as 8-bit data of `dtype` minus a scalar zero point, if it has that form."""
        source = strip_views(tensor)
        if isinstance(source, Concat) and not isinstance(source, StateStore):
            quantized = self._convert_zero_padded(source, dtype)
        else:
            quantized = self._convert_quantized(source, dtype)
        return quantized and _Quantized(_reapply_views(tensor, quantized.data), quantized.zero_point)

    def _convert_zero_padded(self, padded: Concat, dtype: DType) -> _Quantized | None:
        """Padding with zeros becomes padding with the zero point."""
        interiors = [operand for operand in padded.operands if _infer_range(operand) != (0, 0)]
        if len(interiors) != 1:
            return None
        interior = self._convert_activations(interiors[0], dtype)
        if interior is None:
            return None
        xp = self._xp
        xp.region = padded.region
        low, high = _infer_range(interior.zero_point)
        padding = xp.constant(low, dtype) if low == high else xp.cast(TracedArray(xp, interior.zero_point), dtype)
        operands = tuple(
            interior.data if operand is interiors[0] else xp.broadcast_to(padding, operand.shape).tensor
            for operand in padded.operands
        )
        return _Quantized(dataclasses.replace(padded, dtype=dtype, operands=operands), interior.zero_point)

    def _convert_quantized(self, tensor: Tensor, dtype: DType) -> _Quantized | None:
        """Converting between int8 and uint8 shifts both the data and the zero point by 128."""
        quantized = _match_quantized(tensor)
        if quantized is None or product(quantized.zero_point.shape) != 1:
            return None
        xp = self._xp
        xp.source_node = tensor.source_node
        xp.region = tensor.region
        limits = np.iinfo(quantized.data.dtype)
        low, high = _infer_range(quantized.zero_point)
        if not limits.min <= low <= high <= limits.max:
            return None
        shift = np.iinfo(dtype).min - limits.min
        if low == high:
            zero_point = xp.constant(low + shift, INT32)
        else:
            zero_point = xp.reshape(TracedArray(xp, quantized.zero_point), []) + shift
        data = self._get_sign_flip(quantized.data, dtype) if shift else quantized.data
        return _Quantized(data, zero_point.tensor)

    def _build_cast(self, tensor: Tensor, dtype: DType) -> Tensor:
        """Casts before any views and padding, so that it is the narrow tensor that gets materialized."""
        if isinstance(tensor, Fill):
            return dataclasses.replace(tensor, dtype=dtype, value=dtype.type(tensor.value))
        if isinstance(tensor, View | Concat) and not isinstance(tensor, StateStore):
            operands = tuple(self._get_cast(operand, dtype) for operand in tensor.operands)
            return dataclasses.replace(tensor, dtype=dtype, operands=operands)
        return Elementwise(
            tensor.shape, dtype, (tensor,), op=ElementwiseOp.CAST, source_node=tensor.source_node, region=tensor.region
        )

    def _build_sign_flip(self, data: Tensor, dtype: DType) -> Tensor:
        """Converts int8 to uint8 or the reverse, preserving order, by flipping the top bit."""
        self._xp.region = data.region
        top_bit = -128 if dtype == INT8 else 128
        flipped: TracedArray = self._xp.bitcast(TracedArray(self._xp, data), dtype) ^ top_bit
        return flipped.tensor


def _reapply_views(tensor: Tensor, source: Tensor) -> Tensor:
    """Applies the chain of views that ends in `tensor` to `source`."""
    if not isinstance(tensor, View):
        return source
    return dataclasses.replace(tensor, dtype=source.dtype, operands=(_reapply_views(tensor.operands[0], source),))


def _match_widened(tensor: Tensor) -> Tensor | None:
    """Matches views of a cast from a 16-bit float, and returns the cast's operand."""
    match strip_views(tensor):
        case Elementwise(op=ElementwiseOp.CAST, operands=(source,)) if source.dtype in FLOAT16_DTYPES:
            return source
    return None


def _strip_widening_cast(tensor: Tensor) -> Tensor:
    source = _match_widened(tensor)
    return _reapply_views(tensor, source) if source else tensor


def _match_quantized(tensor: Tensor) -> _Quantized | None:
    """Matches `int32(data) - zero_point` or `int32(data)`. The zero point is returned without its views."""
    if isinstance(tensor, Elementwise) and tensor.op is ElementwiseOp.SUBTRACT:
        widened, zero_point = tensor.operands
    else:
        widened = tensor
        zero_point = Fill((), INT32, value=INT32.type(0))
    match widened:
        case Elementwise(op=ElementwiseOp.CAST, operands=(data,)) if data.dtype in (np.int8, np.uint8):
            return _Quantized(data, strip_views(zero_point))
    return None


def _match_quantized_weights(tensor: Tensor) -> _QuantizedWeights | None:
    """Matches constant 8-bit data minus a zero point that is the same for every element."""
    quantized = _match_quantized(tensor)
    if quantized is None or not isinstance(quantized.data, Constant):
        return None
    low, high = _infer_range(quantized.zero_point)
    if low != high or abs(low) > INT16_OPERAND_LIMIT:
        return None
    return _QuantizedWeights(quantized.data, low)


def _center_as_int8(weights: _QuantizedWeights) -> NDArray[np.int8] | None:
    """The weights minus their zero point, if int8 holds them all."""
    elements = weights.data.weight.numpy()
    if not weights.zero_point and elements.dtype == INT8:
        return elements
    if not all(-128 <= bound - weights.zero_point < 128 for bound in _infer_range(weights.data)):
        return None
    return (elements.view(np.uint8) - np.uint8(weights.zero_point % 256)).view(INT8)


def _replace_elements(constant: Constant, elements: NDArray[Any]) -> Constant:
    if elements is constant.weight.numpy():
        return constant
    return Constant(constant.shape, elements.dtype, weight=Weight(elements))


def _infer_range(tensor: Tensor, depth: int = _MAX_RANGE_ANALYSIS_DEPTH) -> tuple[int, int]:
    """Inclusive bounds on the elements of an integer tensor, found by looking through at most `depth` operations."""
    tensor = strip_views(tensor)
    limits = np.iinfo(tensor.dtype)
    match tensor:
        case Fill():
            return int(tensor.value), int(tensor.value)
        case Constant():
            elements = tensor.weight.numpy()
            return int(elements.min()), int(elements.max())
        case Concat() if depth and not isinstance(tensor, StateStore):
            lows, highs = zip(*(_infer_range(operand, depth - 1) for operand in tensor.operands))
            return min(lows), max(highs)
        case Elementwise(op=ElementwiseOp.CAST | ElementwiseOp.SUBTRACT) if depth:
            if tensor.operands[0].dtype.kind in "iu":
                low, high = _infer_range(tensor.operands[0], depth - 1)
                if tensor.op is ElementwiseOp.SUBTRACT:
                    subtrahend_low, subtrahend_high = _infer_range(tensor.operands[1], depth - 1)
                    low -= subtrahend_high
                    high -= subtrahend_low
                if limits.min <= low and high <= limits.max:
                    return low, high
    return limits.min, limits.max
