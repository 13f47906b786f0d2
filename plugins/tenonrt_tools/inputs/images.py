"""Decides whether an input is an image, and which of its axes are the channels, the height and the width."""

import re
from collections.abc import Sequence

import onnx_ir as ir

type DeclaredDim = int | str | None
"""A static size, the name of a dynamic dim, or None for an unnamed dynamic dim."""

_DEFAULT_SIDE = 224
_DEFAULT_CHANNEL_COUNT = 3
_COMMON_CHANNEL_COUNTS = (1, 3)
_SEQUENCE_NAME = re.compile("seq|len|past|cache|token", re.IGNORECASE)
_ATTENTION_INPUT_NAME = re.compile("past|cache|attention|attn", re.IGNORECASE)
_CONVOLUTION_OP_TYPES = frozenset(["Conv", "ConvInteger", "FusedConv", "QLinearConv"])
_CONSUMING_OP_TYPE = re.compile("MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN|^Shape$|^Size$")
"""An operator after which a convolution no longer reads the input's pixels."""


def get_default_image_sizes(graph_input: ir.Value, shape: Sequence[DeclaredDim]) -> dict[int, int]:
    """Returns sizes for the channel and spatial axes of `graph_input`, by axis, or none if it is not an image."""
    rank = len(shape)
    if rank not in (3, 4) or _ATTENTION_INPUT_NAME.search(graph_input.name or ""):
        return {}
    if any(isinstance(dim, str) and _SEQUENCE_NAME.search(dim) for dim in shape):
        return {}
    channel_axis = _find_channel_axis(graph_input, shape)
    if channel_axis is None:
        return {}
    return dict.fromkeys(range(rank - 3, rank), _DEFAULT_SIDE) | {channel_axis: _find_channel_count(graph_input)}


def _find_channel_axis(graph_input: ir.Value, shape: Sequence[DeclaredDim]) -> int | None:
    first_axis = len(shape) - 3
    last_axis = len(shape) - 1
    is_batched = first_axis > 0
    has_dynamic_width = not isinstance(shape[last_axis], int)
    has_spatial_name = bool(re.search("height|width", str(shape), re.IGNORECASE))
    # Without a batch axis, these shapes could also be a batch of sequences or of points.
    if not (is_batched or has_spatial_name or shape[0] == 3 or _has_2d_convolution(graph_input)):
        return None
    if _is_channel_dim(shape[first_axis]) and has_dynamic_width:  # A KV cache has a static head size.
        return first_axis
    if _is_channel_dim(shape[last_axis]):
        return last_axis
    if not is_batched and "batch" in str(shape[0]).lower():
        return None
    is_convolved = (is_batched or has_dynamic_width) and _has_2d_convolution(graph_input)
    return first_axis if is_convolved or has_spatial_name else None


def _is_channel_dim(dim: DeclaredDim) -> bool:
    return dim in _COMMON_CHANNEL_COUNTS or "channel" in str(dim).lower()


def _find_channel_count(graph_input: ir.Value) -> int:
    """Returns the count that a convolution of `graph_input` itself requires, if there is one."""
    for node, input_index in graph_input.uses():
        weight_shape = _get_2d_convolution_weight_shape(node)
        if input_index == 0 and weight_shape and isinstance(weight_shape[1], int):
            return weight_shape[1] * (node.attributes.get_int("group", 1) or 1)
    return _DEFAULT_CHANNEL_COUNT


def _has_2d_convolution(graph_input: ir.Value) -> bool:
    """Whether the elements of `graph_input` reach a 2-D convolution, through any preprocessing."""
    worklist = [graph_input]
    visited = set()
    while worklist:
        for node, _ in worklist.pop().uses():
            if node.op_type in _CONVOLUTION_OP_TYPES:
                if _get_2d_convolution_weight_shape(node) or len(node.attributes.get_ints("kernel_shape") or ()) == 2:
                    return True
            elif node not in visited and not _CONSUMING_OP_TYPE.search(node.op_type):
                visited.add(node)
                worklist += node.outputs
    return False


def _get_2d_convolution_weight_shape(node: ir.Node) -> ir.Shape | None:
    weight_index = 3 if node.op_type == "QLinearConv" else 1
    if node.op_type not in _CONVOLUTION_OP_TYPES or len(node.inputs) <= weight_index:
        return None
    weight = node.inputs[weight_index]
    return weight.shape if weight and weight.shape and len(weight.shape) == 4 else None
