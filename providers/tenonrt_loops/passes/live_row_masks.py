"""Builds the tensors that tell, in each run, which rows and keys are live."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

import numpy as np

from tenonrt.dims import product, substitute
from tenonrt.plugin import Array
from tenonrt_loops.analysis.attention_masks import MaskedAttention
from tenonrt_loops.analysis.data_flow import strip_views
from tenonrt_loops.analysis.intervals import MAX_INPUT_MAGNITUDE
from tenonrt_loops.analysis.row_liveness import RowLiveness
from tenonrt_loops.ir.dtypes import BOOL, FLOAT32, INT64
from tenonrt_loops.ir.extern import ScatterParams
from tenonrt_loops.ir.indexing import Index, create_loop_indices, find_loop_indices
from tenonrt_loops.ir.ops import ElementwiseOp
from tenonrt_loops.ir.tensor_ir import ExternCall, Fill, Gather, Tensor, View
from tenonrt_loops.tracing.namespace import TracingNamespace
from tenonrt_loops.tracing.traced_array import TracedArray

_UNDERFLOW_MARGIN = 1024.0
"""`exp` of its negative is 0 in every dtype."""
_RELATIVE_MARGIN = 2.0**-10
"""Of a row's largest bias. It exceeds the rounding error of adding a score to that bias."""


class KeyBounds(NamedTuple):
    """For each sequence, the first live key and the end of the last."""

    starts: Tensor
    stops: Tensor


class LiveRowBuilder:
    """Every mask that it returns is boolean, and broadcasts to `[batch, position]`."""

    def __init__(self, liveness: RowLiveness, source_node: str) -> None:
        self._liveness = liveness
        self._space = liveness.space
        self._xp = TracingNamespace()
        self._xp.source_node = source_node
        self._demanded_rows = self._build_demanded_rows()

    def build_live_keys(
        self, attentions: Sequence[MaskedAttention], max_score: float, float_inputs: Iterable[Tensor]
    ) -> Array:
        """A key is dead if, for every query, its bias is so far below the largest that its weight is exactly 0.

        No unmasked score exceeds `max_score`, provided that `float_inputs` are within `MAX_INPUT_MAGNITUDE` and that no
        softmax is NaN. In any other run all keys are live.

        A fully masked query weighs all keys equally, as a padded one does under a causal or a sliding-window mask.
        It is assumed dead, and if it is not, all the keys of its sequence are live.
        """
        xp = self._xp
        dead_keys = []
        ignored_queries = []
        assumptions = list(map(self._check_magnitude, float_inputs))
        masks = {(_get_mask_key(masked), self._liveness.has_dead_queries(masked)): masked for masked in attentions}
        for (_, has_dead_queries), masked in masks.items():
            bias = self._build_bias(masked)
            batch_size, *_, query_count, key_count = bias.shape
            max_bias = xp.reduce("max", bias, [-1])
            assumptions.append(self._reduce_all(abs(max_bias) < math.inf))
            threshold = max_bias - (abs(max_bias) * _RELATIVE_MARGIN + (2 * max_score + _UNDERFLOW_MARGIN))
            is_dead = bias < threshold
            if has_dead_queries and query_count != 1:
                is_ignored = max_bias < xp.reduce("max", threshold, [-2])
                is_dead |= is_ignored
                is_ignored = xp.reduce("max", is_ignored, range(1, bias.ndim - 2))
                ignored_queries.append(xp.reshape(is_ignored, [batch_size, query_count]))
            is_dead = xp.reduce("min", is_dead, range(1, bias.ndim - 1))
            dead_keys.append(xp.reshape(is_dead, [batch_size, key_count]))
        live_keys = xp.broadcast_to(~reduce(and_, [*dead_keys, *assumptions]), self._space)
        if ignored_queries:
            is_conflict = reduce(or_, ignored_queries) & (live_keys | self._demanded_rows)
            live_keys |= xp.reduce("max", is_conflict, [1])
        return live_keys

    def build_key_bounds(self, live_keys: Array) -> KeyBounds:
        xp = self._xp
        batch_size, length = self._space
        keys = xp.broadcast_to(xp.arange(length), self._space)
        starts = xp.reduce("min", xp.where(live_keys, keys, xp.constant(length, INT64)), [1])
        stops = xp.reduce("max", xp.where(live_keys, keys + 1, 0), [1])
        return KeyBounds(xp.reshape(starts, [batch_size]).tensor, xp.reshape(stops, [batch_size]).tensor)

    def build_live_rows(self, live_keys: Array | None = None) -> Tensor:
        """Returns a vector, with an element for each row."""
        is_live = self._demanded_rows if live_keys is None else live_keys | self._demanded_rows
        live_rows = self._xp.reshape(is_live, [product(self._space)])
        # Fusion would take a pointwise view for a row statistic, which no GEMM's epilogue may read.
        return self._remove_broadcast(live_rows.shape, live_rows.tensor, create_loop_indices(live_rows.shape)).tensor

    def _build_demanded_rows(self) -> Array:
        """The rows that slices, gathers and nonzero weights read."""
        xp = self._xp
        space = self._space
        positions = xp.broadcast_to(xp.arange(space.length), space)
        masks = [xp.map("equal", positions, xp.constant(position, INT64)) for position in self._liveness.positions]
        masks += map(self._build_gathered_mask, self._liveness.gathers)
        for row_weight in self._liveness.row_weights:
            weight = self._remove_broadcast(row_weight.operand.shape, row_weight.weight, row_weight.index)
            is_nonzero = xp.reshape(xp.cast(weight, BOOL), space)
            masks.append(~is_nonzero if row_weight.is_inverted else is_nonzero)
        return reduce(or_, masks, xp.broadcast_to(xp.constant(False, BOOL), space))

    def _build_gathered_mask(self, gather: Gather) -> Array:
        """Scatters true to the gathered rows. An invalid index marks an extra element, and the gather reports it."""
        xp = self._xp
        data, index_tensor = gather.operands
        axis_size = data.shape[gather.axis]
        shape = (1, axis_size) if axis_size == self._space.length else self._space
        row_count = product(shape)
        index_count = product(index_tensor.shape)
        limit = xp.constant(axis_size, INT64)
        indices = xp.reshape(TracedArray(xp, index_tensor), [index_count])
        indices = xp.where(indices < 0, indices + limit, indices)
        rows = xp.where((indices >= 0) & (indices < limit), indices, limit)
        if axis_size != row_count:
            rows = xp.map("divide", rows, xp.constant(axis_size // row_count, INT64))
        table = Fill((row_count + 1, 1), BOOL, value=np.False_)
        updates = Fill((index_count, 1), BOOL, value=np.True_)
        operands = (table, rows.tensor, updates)
        input_shapes = tuple(operand.shape for operand in operands)
        scatter = ExternCall(table.shape, BOOL, operands, params=ScatterParams(None), input_shapes=input_shapes)
        return xp.reshape(xp.slice(xp.record(scatter), 0, 0, row_count), shape)

    def _build_bias(self, masked: MaskedAttention) -> Array:
        """The masked scores differ from it by at most the magnitude of the unmasked scores."""
        mask = masked.mask
        array = self._remove_broadcast(mask.shape, *strip_views(mask, create_loop_indices(mask.shape)))
        if masked.masked_scores.op is ElementwiseOp.ADD:
            return array
        choices = [
            self._xp.constant(choice.value if isinstance(choice, Fill) else 0, choice.dtype)
            for choice in masked.masked_scores.operands[1:]
        ]
        return self._xp.where(array, *choices)

    def _remove_broadcast(self, shape: Index, source: Tensor, index: Index) -> TracedArray:
        """A view of `source` at `index`, in which each axis of `shape` that `index` does not use has size 1."""
        loops = create_loop_indices(shape)
        used_loops = find_loop_indices(*index)
        view_shape = tuple(size if loop in used_loops else 1 for size, loop in zip(shape, loops))

        def map_index(view_index: Index) -> Index:
            values = {loop: view_index[loops.index(loop)] for loop in used_loops}
            return tuple(substitute(coordinate, values) for coordinate in index)

        view = View(view_shape, source.dtype, (source,), map_index=map_index)
        view.repeats_elements = view.omits_elements = True
        return self._xp.record(view)

    def _check_magnitude(self, tensor: Tensor) -> Array:
        values = self._xp.cast(TracedArray(self._xp, tensor), FLOAT32)
        return self._reduce_all(abs(values) <= MAX_INPUT_MAGNITUDE)

    def _reduce_all(self, condition: Array) -> Array:
        return self._xp.reshape(self._xp.reduce("min", condition, range(condition.ndim)), [])


def _get_mask_key(masked: MaskedAttention) -> object:
    """It is equal for the layers that share a mask."""
    operands = masked.masked_scores.operands
    fills = tuple(operand.value if isinstance(operand, Fill) else None for operand in operands)
    return strip_views(masked.mask, create_loop_indices(masked.mask.shape)), fills
