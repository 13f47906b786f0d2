"""One linear projection of every expert, with float or quantized weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tenonrt.dims import ceil_div
from tenonrt.plugin import Array, Dim, Namespace, TensorType, exact_quotient, require_equal, require_shape
from tenonrt_contrib.quantization.matmul_nbits import INT8_ACCURACY_LEVEL, matmul_nbits, unpack_rows
from tenonrt_loops.ir.extern import IndexedBlockQuantizedGemmParams
from tenonrt_loops.ir.partial_gemm import PartialBlockQuantizedGemmParams

_MAX_SYNTHETIC_BLOCK_SIZE = 128


@dataclass(frozen=True)
class ProjectionLayout:
    name: str
    expert_count: int
    output_size: int
    input_size: int
    bits: int
    """0 for float weights."""
    block_size: int
    """0 if each row has one scale."""

    def validate_operands(
        self, weights: TensorType, scales: TensorType | None, zero_points: TensorType | None, bias: TensorType | None
    ) -> None:
        """Old exports declare `weights` with its last two dims swapped, on the same data, so only its size counts."""
        rows = [self.expert_count, self.output_size]
        row_size: Dim = self.input_size
        if self.bits:
            row_size = exact_quotient(row_size, 8 // self.bits, f"the input size of {self.name}", "the values per byte")
        require_shape(weights, [self.expert_count, None, None], f"{self.name}_experts_weights")
        require_equal(
            weights.shape[1] * weights.shape[2],
            self.output_size * row_size,
            f"the size of an expert in {self.name}_experts_weights and the size that the other inputs imply",
        )
        require_shape(bias, rows, f"{self.name}_experts_bias")
        scale_shape: list[Dim] = [*rows]
        if self.block_size:
            scale_shape = [
                *rows,
                exact_quotient(self.input_size, self.block_size, f"the input size of {self.name}", "block_size"),
            ]
        require_shape(scales, scale_shape, f"{self.name}_scales")
        packed_shape = [*scale_shape[:-1], ceil_div(scale_shape[-1] * self.bits, 8)]
        require_shape(zero_points, packed_shape, f"{self.name}_zero_points")


@dataclass(frozen=True)
class ExpertProjection:
    """Each array is [experts, output size, ...]. Quantized weights stay packed, and `layout.block_size` is positive."""

    xp: Namespace
    layout: ProjectionLayout
    weights: Array
    scales: Array | None
    zero_points: Array | None
    bias: Array | None

    @classmethod
    def from_operands(
        cls, xp: Namespace, layout: ProjectionLayout, weights: Array, scales: Array, zero_points: Array, bias: Array
    ) -> ExpertProjection:
        rows = [layout.expert_count, layout.output_size]
        if not layout.bits:
            return cls(xp, layout, xp.reshape(weights, [*rows, layout.input_size]), None, None, bias)
        # The GEMM kernel needs blocks, so a scale for a whole row is repeated.
        block_size = layout.block_size or math.gcd(layout.input_size, _MAX_SYNTHETIC_BLOCK_SIZE)
        block_shape = [*rows, layout.input_size // block_size]
        stored_shape = block_shape if layout.block_size else [*rows, 1]
        if zero_points is not None:
            zero_points = unpack_rows(xp, zero_points, math.prod(scales.shape[:-1]), scales.shape[-1], layout.bits)
            zero_points = xp.broadcast_to(xp.reshape(zero_points, stored_shape), block_shape)
        scales = xp.broadcast_to(xp.reshape(xp.cast(scales, np.float32), stored_shape), block_shape)
        weights = xp.reshape(weights, [*rows, layout.input_size * layout.bits // 8])
        return cls(xp, replace(layout, block_size=block_size), weights, scales, zero_points, bias)

    def multiply_rows(self, x: Array, expert_ids: Array, accuracy_level: int) -> Array:
        """Row `i` of `x` times the weights of expert `expert_ids[i]`. `x` may instead have one row for all."""
        xp = self.xp
        if self.layout.bits:
            groups = xp.reshape(x, [x.shape[0], 1, x.shape[1]])
            y = self._multiply_groups(groups, expert_ids, accuracy_level, lambda: self._reduce_rows(x, expert_ids))
        else:
            y = self._reduce_rows(x, expert_ids)
        return y if self.bias is None else y + self._gather_floats(self.bias, expert_ids)

    def multiply_tile(self, x: Array, expert_id: Array, row_count: Array, accuracy_level: int) -> Array:
        """The matrix `x` times the weights of the expert with the scalar index `expert_id`.

        Only the first `row_count` rows of the result are specified, so a kernel may skip the others.
        """
        xp = self.xp
        if self.layout.bits:
            fallback = partial(self._multiply_gathered_expert, x, expert_id, accuracy_level)
            group = xp.reshape(x, [1, *x.shape])
            row_counts = xp.reshape(row_count, [1])
            y = self._multiply_groups(group, xp.reshape(expert_id, [1]), accuracy_level, fallback, row_counts)
        else:
            y = xp.matmul(x, xp.transpose(self._gather_floats(self.weights, expert_id), [1, 0]))
        return y if self.bias is None else y + self._gather_floats(self.bias, expert_id)

    def _multiply_groups(
        self,
        groups: Array,
        expert_ids: Array,
        accuracy_level: int,
        fallback: Callable[[], Array],
        row_counts: Array | None = None,
    ) -> Array:
        """Each matrix in `groups` times the quantized weights of its expert, as `[rows of all groups, output size]`."""
        xp = self.xp
        layout = self.layout
        params_type = IndexedBlockQuantizedGemmParams if row_counts is None else PartialBlockQuantizedGemmParams
        params = params_type(layout.bits, layout.block_size, accuracy_level == INT8_ACCURACY_LEVEL)
        checked_ids = xp.take(xp.arange(layout.expert_count), expert_ids, 0)
        optional_operands = [array for array in (self.scales, self.zero_points, row_counts) if array is not None]
        result_type = TensorType(np.float32, [expert_ids.shape[0] * groups.shape[1], layout.output_size])
        operands = [groups, self.weights, *optional_operands, checked_ids]
        return xp.call_extern_kernel(params, lambda *_: fallback(), result_type, *operands)

    def _reduce_rows(self, x: Array, expert_ids: Array) -> Array:
        """This is a reduction rather than a matmul, so that the gather fuses into it and weights are read in place."""
        xp = self.xp
        weights = xp.take(self.weights, expert_ids, 0)
        if self.layout.bits:
            terms = self._multiply_packed(x, weights, expert_ids)
        else:
            terms = xp.cast(weights, np.float32) * xp.reshape(x, [x.shape[0], 1, x.shape[1]])
        return xp.reshape(xp.sum(terms, list(range(2, terms.ndim))), weights.shape[:2])

    def _multiply_gathered_expert(self, x: Array, expert_id: Array, accuracy_level: int) -> Array:
        layout = self.layout
        attributes = {
            "K": layout.input_size,
            "N": layout.output_size,
            "bits": layout.bits,
            "block_size": layout.block_size,
            "accuracy_level": accuracy_level,
        }
        weights = self.xp.take(self.weights, expert_id, 0)
        scales = self._gather_floats(self.scales, expert_id)
        zero_points = self._gather_floats(self.zero_points, expert_id)
        return matmul_nbits.function(self.xp, x, weights, scales, zero_points, prepared=attributes)

    def _gather_floats(self, table: Array | None, expert_ids: Array) -> Array:
        return None if table is None else self.xp.cast(self.xp.take(table, expert_ids, 0), np.float32)

    def _multiply_packed(self, x: Array, packed: Array, expert_ids: Array) -> Array:
        """Returns each byte's contribution to the dot product, as [rows, output size, blocks, bytes per block]."""
        xp = self.xp
        bits = self.layout.bits
        values_per_byte = 8 // bits
        byte_count = packed.shape[2]
        block_count = self.layout.input_size // self.layout.block_size
        block_dims = [block_count, byte_count // block_count]
        per_block_shape = [*packed.shape[:2], block_count, 1]
        packed = xp.reshape(packed, [*packed.shape[:2], *block_dims])
        zero_point = 1 << (bits - 1)
        if self.zero_points is not None:
            zero_point = xp.reshape(self._gather_floats(self.zero_points, expert_ids), per_block_shape)
        # Deinterleaving `x` once makes its loads contiguous, like those of the bytes.
        fields = range(values_per_byte)
        planes = xp.concatenate([xp.slice(x, 1, field, byte_count, values_per_byte) for field in fields], 1)
        products = []
        for field in fields:
            plane = xp.reshape(xp.slice(planes, 1, field * byte_count, byte_count), [x.shape[0], 1, *block_dims])
            codes = (packed >> (field * bits)) & ((1 << bits) - 1)
            products.append((xp.cast(codes, np.float32) - zero_point) * plane)
        return sum(products[1:], products[0]) * xp.reshape(
            self._gather_floats(self.scales, expert_ids), per_block_shape
        )
