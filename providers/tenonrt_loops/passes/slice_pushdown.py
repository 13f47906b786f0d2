"""Computes only the part of a tensor that a slice reads, such as the one token that a classifier takes from a layer.

A backward analysis finds, for each axis of each tensor, the strided range that all its consumers read. A tensor shrinks
to those ranges if that spares a contraction or a reduction some work.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol, get_coefficient, get_symbols, get_unbacked_symbols, is_nonnegative, product
from tenonrt.plugin import Shape, Unknown, assume_at_least
from tenonrt_loops.ir.indexing import Index, create_loop_indices, find_loop_indices, get_extent, get_size_hint
from tenonrt_loops.ir.tensor_ir import Contraction, Elementwise, Fill, Reduce, Tensor, View, sort_topologically


class _Range(NamedTuple):
    """The coordinates `start + step * i`, for `i` in `range(length)`."""

    start: Dim
    length: Dim
    step: Dim = 1


type _Selection = tuple[_Range | None, ...]
"""A range for each axis. None stands for the whole axis."""


def push_down_slices(outputs: Sequence[Tensor]) -> None:
    """Shrinks tensors in place."""
    graph = sort_topologically(outputs)
    selections = _keep_profitable(graph, _infer_selections(graph, outputs))
    if not selections or not all(_is_in_bounds(tensor.shape, selection) for tensor, selection in selections.items()):
        return
    shrinker = _Shrinker(selections)
    for tensor in reversed(graph):  # A tensor's operands still have their original shapes.
        if tensor in selections or any(operand in selections for operand in tensor.operands):
            shrinker.shrink_tensor(tensor)


def _infer_selections(graph: Sequence[Tensor], outputs: Sequence[Tensor]) -> dict[Tensor, _Selection]:
    """The selection of each tensor that may shrink and that is not read whole."""
    demands: dict[Tensor, list[_Selection]] = defaultdict(list)
    read_whole = set(outputs)
    counters = {tensor.region.counter for tensor in graph if tensor.region}
    selections = {}
    for tensor in reversed(graph):
        if tensor not in read_whole and _can_shrink(tensor):
            selection = tuple(ranges[0] if len(set(ranges)) == 1 else None for ranges in zip(*demands[tensor]))
            bounds = chain.from_iterable(filter(None, selection))
            if any(selection) and counters.isdisjoint(get_symbols(*bounds)):
                selections[tensor] = selection
        if tensor not in selections and not (isinstance(tensor, View) and tensor.omits_elements):
            read_whole.update(tensor.operands)
            continue
        selection = selections.get(tensor) or _select_whole(tensor)
        for operand in tensor.operands:
            demands[operand].append(_get_operand_demand(tensor, selection, operand))
    return selections


def _can_shrink(tensor: Tensor) -> bool:
    """A runtime check must see every element."""
    if isinstance(tensor, Elementwise):
        return tensor.error_message is None
    return isinstance(tensor, View | Reduce | Contraction)


def _select_whole(tensor: Tensor) -> _Selection:
    return (None,) * len(tensor.shape)


def _get_operand_demand(tensor: Tensor, selection: _Selection, operand: Tensor) -> _Selection:
    """The part of `operand` that the selected part of `tensor` depends on."""
    if isinstance(tensor, View):
        loops = create_loop_indices(_shrink_shape(tensor.shape, selection))
        index = tensor.map_index(_expand_index(selection, loops))
        return tuple(_match_range(coordinate, size, loops) for coordinate, size in zip(index, operand.shape))
    # A broadcast axis has size 1, and contracted axes come last. A reduced axis has size 1 in `tensor`, so no range.
    ranges = (*selection, *_select_whole(operand))
    return tuple(None if size == 1 else axis_range for size, axis_range in zip(operand.shape, ranges))


def _match_range(coordinate: Dim, size: Dim, loops: Index) -> _Range | None:
    """The values of `coordinate` over `loops`, if they form a range with at most half of the axis."""
    if get_unbacked_symbols(coordinate, size):
        return None
    match list(find_loop_indices(coordinate)):
        case []:
            axis_range = _Range(coordinate, 1)
        case [loop] if loop in loops:
            step = get_coefficient(coordinate, loop)
            if step is None or not is_nonnegative(step) or get_unbacked_symbols(get_extent(loop)):
                return None
            axis_range = _Range(coordinate - step * loop, get_extent(loop), step)
        case _:
            return None
    return axis_range if 0 < 2 * get_size_hint(axis_range.length) <= get_size_hint(size) else None


def _keep_profitable(graph: Sequence[Tensor], selections: dict[Tensor, _Selection]) -> dict[Tensor, _Selection]:
    """Fusion already inlines views and elementwise operations, so those shrink only if an operand does."""
    profitable: dict[Tensor, _Selection] = {}
    for tensor in graph:
        if tensor not in selections:
            continue
        if isinstance(tensor, Contraction | Reduce) or any(operand in profitable for operand in tensor.operands):
            profitable[tensor] = selections[tensor]
    return profitable


def _is_in_bounds(shape: Shape, selection: _Selection) -> bool:
    """A view that is empty in some run reads nothing, so its coordinates alone do not prove that a range is valid."""
    try:
        for size, axis_range in zip(shape, selection):
            if axis_range is None:
                continue
            start, length, step = axis_range
            if not assume_at_least(start, 0) or not assume_at_least(size - 1, start + (length - 1) * step):
                return False
    except Unknown:
        return False
    return True


class _Shrinker:
    def __init__(self, selections: dict[Tensor, _Selection]) -> None:
        self._selections = selections
        self._get_slice = cache(self._build_slice)

    def shrink_tensor(self, tensor: Tensor) -> None:
        selection = self._selections.get(tensor) or _select_whole(tensor)
        if isinstance(tensor, View):
            self._remap_view(tensor, selection)
        else:
            tensor.operands = tuple(
                self._get_slice(operand, _get_operand_demand(tensor, selection, operand)) for operand in tensor.operands
            )
        tensor.shape = _shrink_shape(tensor.shape, selection)

    def _build_slice(self, operand: Tensor, demand: _Selection) -> Tensor:
        """Slices the axes of `operand` that do not shrink, as another consumer reads more of them."""
        selection = self._selections.get(operand) or _select_whole(operand)
        remainder = tuple(None if selected else demanded for selected, demanded in zip(selection, demand))
        if not any(remainder):
            return operand
        shape = _shrink_shape(operand.shape, demand)
        if isinstance(operand, Fill):
            return Fill(shape, operand.dtype, value=operand.value, source_node=operand.source_node)
        return View(
            shape,
            operand.dtype,
            (operand,),
            source_node=operand.source_node,
            region=operand.region,
            map_index=partial(_expand_index, remainder),
            omits_elements=True,
        )

    def _remap_view(self, view: View, selection: _Selection) -> None:
        (operand,) = view.operands
        operand_selection = self._selections.get(operand) or _select_whole(operand)
        operand_shape = _shrink_shape(operand.shape, operand_selection)
        shape = _shrink_shape(view.shape, selection)
        loops = create_loop_indices(shape)
        map_original_index = view.map_index
        original_index = map_original_index(_expand_index(selection, loops))
        source_axes = {
            axis: [loops.index(loop) for loop in find_loop_indices(coordinate)]
            for axis, coordinate in enumerate(original_index)
            if operand_selection[axis]
        }

        def map_index(index: Index) -> Index:
            coordinates = list(map_original_index(_expand_index(selection, index)))
            for axis, view_axes in source_axes.items():
                coordinates[axis] = index[view_axes[0]] if view_axes else 0
            return tuple(coordinates)

        view.map_index = map_index
        coordinates = map_index(loops)
        if find_loop_indices(*loops) <= set(coordinates):
            view.repeats_elements = False
        has_equal_size = not view.repeats_elements and product(shape) == product(operand_shape)
        view.omits_elements = not has_equal_size and not _covers_shape(coordinates, operand_shape)
        if view.omits_elements:
            view.permutation = None
            view.is_reshape = False


def _covers_shape(index: Index, shape: Shape) -> bool:
    """Whether each axis of `shape` has a loop of its own in `index`, or has size 1."""
    loops = [coordinate for coordinate, size in zip(index, shape) if size != 1]
    extents = [loop.extent if isinstance(loop, Symbol) else None for loop in loops]
    return len(set(loops)) == len(loops) and extents == [size for size in shape if size != 1]


def _shrink_shape(shape: Shape, selection: _Selection) -> Shape:
    return tuple(axis_range.length if axis_range else size for size, axis_range in zip(shape, selection))


def _expand_index(selection: _Selection, index: Index) -> Index:
    """The index in the original tensor of the selected element at `index`."""
    return tuple(
        axis_range.start + axis_range.step * coordinate if axis_range else coordinate
        for coordinate, axis_range in zip(index, selection)
    )
