"""A backward analysis that finds the tensors whose elements are needed only if their row is live.

A *row* is a position in one sequence of a batch, numbered `batch * length + position`. Which rows are live is known
only in a run: they are the unmasked keys, and the rows that slices, gathers and nonzero weights read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import add, itemgetter
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol, product, substitute
from tenonrt.plugin import Shape
from tenonrt_loops.analysis.attention_masks import MaskedAttention
from tenonrt_loops.analysis.data_flow import DataFlow, strip_views
from tenonrt_loops.ir.indexing import (
    Index,
    create_loop_indices,
    find_loop_indices,
    get_extent,
    get_size_hint,
    map_broadcast_index,
)
from tenonrt_loops.ir.ops import ElementwiseOp
from tenonrt_loops.ir.tensor_ir import Concat, Contraction, Elementwise, Gather, Reduce, Tensor, View

type RowMap = Callable[[Index], Dim]
"""Maps the index of an element to its row."""


class RowSpace(NamedTuple):
    batch_size: Dim
    length: Dim


@dataclass(frozen=True)
class RowWeight:
    """A row of `operand`, which is `[batch, position, ...]`, has no effect where `weight[index]` is 0."""

    operand: Tensor
    weight: Tensor
    index: Index
    """For the loop indices of `operand`."""
    is_inverted: bool
    """Whether it instead has no effect where the weight is true."""


@dataclass(frozen=True)
class _Read:
    """The elements at `index`, for all values of its loop indices. With a `row`, only while that row is live."""

    index: Index
    row: Dim | None = None
    gather: Gather | None = None
    """The gather whose indices are the values of its `_create_gathered_index` in `index`."""


class RowLiveness:
    """Without `attentions` no dead row is read at all. With them, dead keys and values are read with a weight of 0."""

    def __init__(self, flow: DataFlow, space: RowSpace, attentions: Sequence[MaskedAttention] = ()) -> None:
        self.space = space
        self.row_maps: dict[Tensor, RowMap] = {}
        """The tensors whose dead rows are not needed. None is a view."""
        self.positions: dict[Dim, None] = {}
        """Those that are live in every sequence."""
        self.gathers: dict[Gather, None] = {}
        """Each indexes the positions if its axis is as long as a sequence, and otherwise the elements of all rows."""
        self.row_weights: list[RowWeight] = []
        self._flow = flow
        self._attentions: dict[Tensor, MaskedAttention] = {masked.attention: masked for masked in attentions}
        self._key_operands: dict[Tensor, int] = {masked.score_gemm: masked.key_operand for masked in attentions}
        self._reads: dict[Tensor, dict[_Read, None]] = defaultdict(dict)
        for output in flow.outputs:
            self._add_read(output, _Read(create_loop_indices(output.shape)))
        for tensor in reversed(flow.graph):
            if tensor in flow.after_gemm:
                self._visit_tensor(tensor, list(self._reads.pop(tensor, ())))

    def has_dead_queries(self, masked: MaskedAttention) -> bool:
        """Whether the next to last axis of the mask holds queries that are needed only if their row is live."""
        row_map = self.row_maps.get(masked.attention)
        batch, *_, query, _ = masked.score_index
        if row_map is None or masked.mask.shape[-2] != self.space.length:
            return False
        return row_map(create_loop_indices(masked.attention.shape)) == batch * self.space.length + query

    def _add_read(self, tensor: Tensor, read: _Read) -> None:
        if tensor in self._flow.after_gemm:
            source, index = strip_views(tensor, read.index)
            self._reads[source][replace(read, index=index)] = None

    def _visit_tensor(self, tensor: Tensor, reads: Sequence[_Read]) -> None:
        if isinstance(tensor, View):
            return
        row_map = self._select_row_map(tensor, reads) if _is_row_wise(tensor) else None
        if row_map:
            self.row_maps[tensor] = row_map
            for read in reads:
                self._mark_rows_live(read, row_map(read.index))
        if tensor in self._attentions:
            self._add_masked_reads(self._attentions[tensor])
        row_weight = None if row_map or not self._attentions else self._match_row_weight(tensor)
        if row_weight:
            self.row_weights.append(row_weight)
            row_map = partial(_compute_row, batch_axis=0, group_size=1, position_axis=1, length=self.space.length)
        for position, operand in enumerate(tensor.operands):
            is_masked = position == self._key_operands.get(tensor) or (position == 1 and tensor in self._attentions)
            if not is_masked and operand in self._flow.after_gemm:
                self._add_read(operand, self._get_operand_read(tensor, position, row_map))

    def _add_masked_reads(self, masked: MaskedAttention) -> None:
        scores, values = masked.attention.operands
        score_loops = create_loop_indices(scores.shape)
        key_row = masked.score_index[0] * self.space.length + score_loops[-1]
        self._add_read(masked.score_gemm.operands[masked.key_operand], _Read(masked.key_index, key_row))
        loops = create_loop_indices((*masked.attention.shape, scores.shape[-1]))
        self._add_read(values, _Read(map_broadcast_index(loops, values.shape), key_row))

    def _get_operand_read(self, tensor: Tensor, position: int, row_map: RowMap | None) -> _Read:
        shape = tensor.operands[position].shape
        index = create_loop_indices(shape)
        if isinstance(tensor, Gather) and position == 0 and is_sparse_gather(tensor, self._flow):
            axis = tensor.axis
            return _Read((*index[:axis], _create_gathered_index(tensor), *index[axis + 1 :]), gather=tensor)
        if row_map is None or not shape:
            return _Read(index)
        if isinstance(tensor, Concat):
            return _Read(index, row_map(tuple(map(add, index, tensor.offsets[position]))))
        return _Read(index, row_map(create_loop_indices(tensor.shape)))

    def _select_row_map(self, tensor: Tensor, reads: Sequence[_Read]) -> RowMap | None:
        for row_map in _list_row_maps(tensor.shape, self.space):
            if isinstance(tensor, Contraction) and not self._is_gemm_row(tensor, row_map):
                continue
            if all(self._can_be_live(read, row_map(read.index)) for read in reads):
                return row_map
        return None

    def _is_gemm_row(self, contraction: Contraction, row_map: RowMap) -> bool:
        """Whether no weight varies from row to row."""
        row_loops = find_loop_indices(row_map(create_loop_indices(contraction.shape)))
        weights = [operand for operand in contraction.operands if operand not in self._flow.after_input]
        return all(row_loops.isdisjoint(create_loop_indices(weight.shape)) for weight in weights)

    def _can_be_live(self, read: _Read, row: Dim) -> bool:
        """Whether `row`, which holds the elements of `read`, is live when they are needed, or can be marked live."""
        if row == read.row:
            return True
        return self._is_gathered(read, row) or self._find_position(row) is not None

    def _mark_rows_live(self, read: _Read, row: Dim) -> None:
        if row == read.row:
            return
        position = self._find_position(row)
        if position is not None:
            self.positions[position] = None
        elif read.gather:
            self.gathers[read.gather] = None

    def _is_gathered(self, read: _Read, row: Dim) -> bool:
        if read.gather is None:
            return False
        gathered = _create_gathered_index(read.gather)
        axis_size = get_extent(gathered)
        if axis_size == self.space.length:
            return self._find_position(row - gathered) == 0
        row_size = axis_size // product(self.space)
        return isinstance(row_size, int) and row_size * product(self.space) == axis_size and row == gathered // row_size

    def _find_position(self, row: Dim) -> Dim | None:
        """The position of `row` in its sequence, if it is the same for all values of the loop indices."""
        first_row = substitute(row, dict.fromkeys(find_loop_indices(row), 0))
        length = self.space.length
        return first_row % length if (row - first_row) % length == 0 else None

    def _match_row_weight(self, tensor: Tensor) -> RowWeight | None:
        """Matches the mask of a mean or a maximum over the unpadded tokens."""
        if not isinstance(tensor, Elementwise) or tensor.shape[:2] != self.space:
            return None
        match tensor.op, [operand in self._flow.after_gemm for operand in tensor.operands]:
            case ElementwiseOp.MULTIPLY, [True, False]:
                operand, weight = tensor.operands
            case (ElementwiseOp.MULTIPLY, [False, True]) | (ElementwiseOp.WHERE, [False, True, False]):
                weight, operand = tensor.operands[:2]
            case ElementwiseOp.WHERE, [False, False, True]:
                weight, _, operand = tensor.operands
            case _:
                return None
        is_inverted = operand in tensor.operands[2:]
        loops = create_loop_indices(tensor.shape)
        weight, index = strip_views(weight, loops)
        while not is_inverted and isinstance(weight, Elementwise) and weight.op is ElementwiseOp.CAST:  # It keeps a 0.
            weight, index = strip_views(weight.operands[0], index)
        if find_loop_indices(*index) != find_loop_indices(*loops[:2]) or weight not in self._flow.after_input:
            return None
        return RowWeight(operand, weight, index, is_inverted)


def is_sparse_gather(gather: Gather, flow: DataFlow) -> bool:
    """Whether it reads at most half of a GEMM's result, at indices that are known before any GEMM runs."""
    data, indices = gather.operands
    is_sparse = 2 * get_size_hint(product(indices.shape)) <= get_size_hint(data.shape[gather.axis])
    return is_sparse and data in flow.after_gemm and indices not in flow.after_gemm


def _create_gathered_index(gather: Gather) -> Symbol:
    return Symbol("gathered", gather.operands[0].shape[gather.axis])


def _is_row_wise(tensor: Tensor) -> bool:
    """A runtime check must see every element."""
    if isinstance(tensor, Elementwise):
        return tensor.error_message is None
    return isinstance(tensor, Reduce | Contraction) or type(tensor) is Concat


def _list_row_maps(shape: Shape, space: RowSpace) -> Iterator[RowMap]:
    """The ways in which the axes of `shape` may hold the rows. Any is valid that agrees with all reads."""
    batch_size, length = space
    for axis, size in enumerate(shape):
        if size == batch_size * length:
            yield itemgetter(axis)
            yield partial(_compute_transposed_row, axis=axis, space=space)
        if size != length:
            continue
        for batch_axis, batch_axis_size in enumerate(shape):
            group_size = batch_axis_size // batch_size  # The heads may share the batch's axis.
            if batch_axis != axis and group_size * batch_size == batch_axis_size:
                yield partial(
                    _compute_row, batch_axis=batch_axis, group_size=group_size, position_axis=axis, length=length
                )


def _compute_row(index: Index, batch_axis: int, group_size: Dim, position_axis: int, length: Dim) -> Dim:
    return index[batch_axis] // group_size * length + index[position_axis]


def _compute_transposed_row(index: Index, axis: int, space: RowSpace) -> Dim:
    """For an axis that merges the position and then the batch."""
    return index[axis] % space.batch_size * space.length + index[axis] // space.batch_size
