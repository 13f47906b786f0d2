"""The NonMaxSuppression operator."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from tenonrt import dims
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    TensorType,
    elements,
    operator,
    require_at_least,
    require_choice,
    require_shape,
    unknown_dim,
)
from tenonrt_loops.ir.extern import SuppressBoxesParams
from tenonrt_ops.index_arithmetic import unravel_indices
from tenonrt_ops.operands import has_static_value, require_rank
from tenonrt_ops.tensor.selection import find_true_indices, to_sort_keys

_IOU_FAULT = "its iou_threshold must be from 0 to 1"


def infer_non_max_suppression_shape(
    boxes: TensorType, scores: TensorType, *limits: TensorType | None, center_point_box: int
) -> TensorType:
    require_choice("center_point_box", center_point_box, (0, 1))
    require_rank(scores, 3, "scores")
    require_shape(boxes, [scores.shape[0], scores.shape[2], 4], "boxes")
    for limit, name in zip(limits, ("max_output_boxes_per_class", "iou_threshold", "score_threshold")):
        if limit is not None:  # As in onnxruntime, elements after the first are ignored.
            require_at_least(limit.size, 1, f"the element count of its input {name!r}")
    return TensorType("int64", [unknown_dim(), 3])


@operator("NonMaxSuppression", since=10, shape=infer_non_max_suppression_shape)
def non_max_suppression(
    xp: Namespace,
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array = None,
    iou_threshold: Array = None,
    score_threshold: Array = None,
    *,
    center_point_box: int,
    results: Sequence[TensorType],
) -> Array:
    batch_size, class_count, box_count = scores.shape
    max_box_count = _read_max_box_count(xp, max_output_boxes_per_class, box_count)
    keys = xp.minimum(to_sort_keys(xp, -scores), SuppressBoxesParams.EXCLUDED_KEY - 1)
    if score_threshold is not None:
        keys = xp.where(scores > _get_first_element(xp, score_threshold), keys, SuppressBoxesParams.EXCLUDED_KEY)
    padded_indices = xp.call_extern_kernel(
        SuppressBoxesParams(max_box_count),
        _suppress_boxes_eagerly,
        TensorType("int64", [batch_size, class_count, max_box_count]),
        _to_corners(xp, boxes, center_point_box),
        keys,
        _read_max_iou(xp, iou_threshold),
    )
    offsets = find_true_indices(xp, padded_indices >= 0, results[0].shape[0])
    offsets = xp.reshape(offsets, [*offsets.shape, 1])
    batch_indices, class_indices, _ = unravel_indices(xp, offsets, padded_indices.shape)
    box_indices = xp.take(xp.reshape(padded_indices, [dims.product(padded_indices.shape)]), offsets, 0)
    return xp.concatenate([batch_indices, class_indices, box_indices], 1)


def _get_first_element(xp: Namespace, limit: Array) -> Array:
    return xp.reshape(xp.slice(xp.reshape(limit, [dims.product(limit.shape)]), 0, 0, 1), [])


def _read_max_box_count(xp: Namespace, limit: Array, box_count: Dim) -> Dim:
    if limit is None:
        return 0
    if has_static_value(limit):
        return dims.minimum(dims.maximum(elements(limit)[0], 0), box_count)
    return xp.bind_size(xp.clip(_get_first_element(xp, limit), 0, xp.constant(box_count, "int64")), box_count)


def _read_max_iou(xp: Namespace, threshold: Array) -> Array:
    if threshold is None:
        return xp.constant(0, "float32")
    max_iou = _get_first_element(xp, threshold)
    if not has_static_value(threshold):
        is_invalid = xp.cast(~((max_iou >= 0) & (max_iou <= 1)), "int64")
        return max_iou + xp.cast(xp.check_range(is_invalid, 0, _IOU_FAULT), max_iou.dtype)
    if not 0 <= elements(threshold)[0] <= 1:
        raise InvalidArgument(f"{_IOU_FAULT}, but is {elements(threshold)[0]}")
    return max_iou


def _to_corners(xp: Namespace, boxes: Array, center_point_box: int) -> Array:
    """Returns each box as its low corner and then its high one."""
    first = xp.slice(boxes, 2, 0, 2)
    second = xp.slice(boxes, 2, 2, 2)
    if center_point_box:
        return xp.concatenate([first - second / 2, first + second / 2], 2)
    return xp.concatenate([xp.minimum(first, second), xp.maximum(first, second)], 2)


def _suppress_boxes_eagerly(
    xp: Namespace, params: SuppressBoxesParams, corners: Array, keys: Array, max_iou: Array
) -> Array:
    np = xp.library
    max_box_count: Any = params.max_box_count
    padded_indices = np.full((*keys.shape[:2], max_box_count), -1, np.int64)
    is_candidate = keys != params.EXCLUDED_KEY
    for batch_index, class_index in np.argwhere(is_candidate.any(2)).tolist():
        candidates = np.flatnonzero(is_candidate[batch_index, class_index])
        candidates = candidates[np.argsort(keys[batch_index, class_index, candidates], kind="stable")]
        selected = list(islice(_select_boxes(np, corners[batch_index], candidates, max_iou.item()), max_box_count))
        padded_indices[batch_index, class_index, : len(selected)] = np.asarray(selected, np.int64)
    return padded_indices


def _select_boxes(np: Any, corners: Array, candidates: Array, max_iou: float) -> Iterator[int]:
    """Repeatedly yields the first of `candidates`, and drops those whose IoU with it exceeds `max_iou`."""
    while candidates.size:
        yield int(candidates[0])
        low = corners[candidates, :2]
        high = corners[candidates, 2:]
        areas = (high - low).prod(1)
        intersections = np.maximum(np.minimum(high[1:], high[0]) - np.maximum(low[1:], low[0]), 0).prod(1)
        ious = intersections / (areas[0] + areas[1:] - intersections)
        candidates = candidates[1:][~(ious > max_iou)]  # A NaN IoU, from empty boxes, suppresses nothing.
