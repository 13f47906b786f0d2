"""The storage formats of a KV cache."""

from typing import NamedTuple, Self

import numpy as np
from onnx_ir import DataType, Value

from tenonrt.plugin import Builder, Dim, DType, InvalidArgument, require_choice, require_equal
from tenonrt_contrib.primitives import emit_float, emit_ints, unpack_bits

_SLICE_END = 1 << 62


class CacheEncoding(NamedTuple):
    """Floats if `bits` is 0. Otherwise multiples of `scale`, as int8 or as 4-bit integers with a zero point of 8."""

    bits: int = 0
    scale: Value | None = None

    @classmethod
    def from_attributes(
        cls, op: Builder, quant_type: str, bits: int, scale: Value | None, head_count: int, head_size: Dim
    ) -> Self:
        quant_type = quant_type.upper()
        require_choice("a cache's quant_type", quant_type, ["NONE", "PER_TENSOR", "PER_CHANNEL"])
        if quant_type == "NONE":
            return cls()
        require_choice("its attribute 'kv_cache_bit_width'", bits, [4, 8])
        if scale is None:
            raise InvalidArgument("a quantized cache needs the inputs 'k_scale' and 'v_scale'")
        is_per_tensor = quant_type == "PER_TENSOR"
        scale_count = 1 if is_per_tensor else head_count * head_size
        require_equal(
            op.type_of(scale).size, scale_count, f"the size of a cache's scale and the one that {quant_type} implies"
        )
        return cls(bits, op.Reshape(scale, emit_ints(op, [] if is_per_tensor else [head_count, 1, -1])))

    def get_storage_dtype(self, float_dtype: DType) -> DType:
        return np.dtype({8: np.int8, 4: np.uint8}.get(self.bits, float_dtype))

    def get_storage_head_size(self, head_size: Dim) -> Dim:
        return head_size // 2 if self.bits == 4 else head_size

    def encode(self, op: Builder, x: Value, like: Value) -> Value:
        if not self.bits:
            return op.CastLike(x, like)
        scaled = op.Div(op.CastLike(x, self.scale), self.scale)
        quantized = op.QuantizeLinear(scaled, op.constant(1, np.float32), op.constant(0, np.int8))
        if self.bits == 8:
            return quantized
        clipped = op.Clip(op.Cast(quantized, to=DataType.INT64), emit_ints(op, -8), emit_ints(op, 7))
        nibbles = op.Add(clipped, emit_ints(op, 8))
        low = _take_every_other(op, nibbles, 0)
        high = _take_every_other(op, nibbles, 1)
        return op.Cast(op.Add(low, op.Mul(high, emit_ints(op, 16))), to=DataType.UINT8)

    def decode(self, op: Builder, x: Value, like: Value) -> Value:
        if not self.bits:
            return op.CastLike(x, like)
        if self.bits == 8:
            quantized = op.CastLike(x, like)
        else:
            quantized = op.Sub(op.CastLike(unpack_bits(op, x, rank=4, bits=4), like), emit_float(op, 8, like=like))
        return op.Mul(quantized, op.CastLike(self.scale, like))


def _take_every_other(op: Builder, x: Value, start: int) -> Value:
    """`x[:, :, :, start::2]`"""
    return op.Slice(x, emit_ints(op, [start]), emit_ints(op, [_SLICE_END]), emit_ints(op, [3]), emit_ints(op, [2]))
