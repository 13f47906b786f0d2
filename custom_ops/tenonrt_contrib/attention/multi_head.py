"""MultiHeadAttention: attention on queries, keys and values that are projected already."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx_ir import Value

from tenonrt.plugin import Builder, Dim, InvalidArgument, exact_quotient, require_equal
from tenonrt_contrib.attention.heads import (
    SWAP_HEADS_AND_SEQUENCE,
    emit_scaled_scores,
    merge_heads,
    split_heads,
    validate_attention_bias,
)
from tenonrt_contrib.attention.kv_cache import append_to_caches, validate_pasts
from tenonrt_contrib.attention.masks import (
    ScoreDims,
    add_bias_and_mask,
    emit_additive_mask,
    emit_causal_key_range,
    mask_key_range,
)
from tenonrt_contrib.bounds_checks import check_index, check_length
from tenonrt_contrib.primitives import (
    arange,
    emit_dim,
    emit_ints,
    require_input_shape,
    slice_axis,
    to_int64,
    to_scalar,
    unsqueeze,
    upcast,
)
from tenonrt_contrib.schema import Float, OptionalFloat, OptionalInt32, expansion


class _Operand(NamedTuple):
    value: Value
    shape: Sequence[Dim]
    """[batch, heads, sequence, head size]"""


class _KVState(NamedTuple):
    attended: Sequence[Value]
    """The keys and values that attention reads."""
    presents: Sequence[Value]
    past_length: Value
    key_length: "Dim | None"
    """The length of `attended`, or None if it is data-dependent."""


def _split_input(op: Builder, x: Value, head_count: int, name: str) -> _Operand:
    batch_size, length, hidden_size = require_input_shape(op, x, [None] * 3, name)
    head_size = exact_quotient(hidden_size, head_count, f"the hidden size of its input {name!r}", "num_heads")
    return _Operand(split_heads(op, upcast(op, x), head_count), [batch_size, head_count, length, head_size])


def _unpack_input(op: Builder, x: Value, head_count: int, operand_count: int, name: str) -> list[_Operand]:
    batch_size, length, _, _, head_size = require_input_shape(
        op, x, [None, None, head_count, operand_count, None], name
    )
    shape = [batch_size, head_count, length, head_size]
    operands = []
    for index in range(operand_count):
        unpacked = op.Gather(upcast(op, x), emit_ints(op, index), axis=3)
        operands.append(_Operand(op.Transpose(unpacked, perm=SWAP_HEADS_AND_SEQUENCE), shape))
    return operands


def _emit_qkv(op: Builder, query: Value, key: Value | None, value: Value | None, head_count: int) -> list[_Operand]:
    """An omitted `key` or `value` is packed into the input before it."""
    if key is None:
        if value is not None:
            raise InvalidArgument("its input 'value' needs the input 'key'")
        return _unpack_input(op, query, head_count, 3, "query")
    operands = [_split_input(op, query, head_count, "query")]
    if value is None:
        return operands + _unpack_input(op, key, head_count, 2, "key")
    has_head_axis = op.type_of(key).ndim == 4
    for name, x in {"key": key, "value": value}.items():
        if has_head_axis:
            operands.append(_Operand(upcast(op, x), require_input_shape(op, x, [None, head_count, None, None], name)))
        else:
            operands.append(_split_input(op, x, head_count, name))
    return operands


def _validate_qkv_shapes(query_shape: Sequence[Dim], key_shape: Sequence[Dim], value_shape: Sequence[Dim]) -> None:
    batch_size, _, _, head_size = query_shape
    description = (
        f"the sizes that keys of {[*key_shape]} and values of {[*value_shape]} share with each other and the queries"
    )
    require_equal(key_shape[0], batch_size, description)
    require_equal(key_shape[3], head_size, description)
    require_equal(value_shape[0], batch_size, description)
    require_equal(value_shape[2], key_shape[2], description)


def _add_projection_bias(op: Builder, operands: Sequence[Value], bias: Value, head_count: int) -> list[Value]:
    """Adds consecutive slices of `bias` to `operands`."""
    start = emit_ints(op, 0)
    biased = []
    for x in operands:
        stop = op.Add(start, op.Mul(emit_dim(op, x, 3), emit_ints(op, head_count)))
        bias_slice = slice_axis(op, upcast(op, bias), 0, start, stop)
        biased.append(op.Add(x, op.Reshape(bias_slice, emit_ints(op, [head_count, 1, -1]))))
        start = stop
    return biased


def _gather_beams(op: Builder, x: Value, indirection: Value, past_length: Value) -> Value:
    """Takes each past slot of `x` from the beam that `indirection`, of shape [batch, beams, slots], selects."""
    slots = arange(op, emit_dim(op, x, 2))
    rows = unsqueeze(op, arange(op, emit_dim(op, x, 0)), 1)
    current_beams = op.Mod(rows, emit_dim(op, indirection, 1))
    past_beams = slice_axis(op, op.Flatten(to_int64(op, indirection), axis=2), 1, 0, emit_dim(op, x, 2))
    beams = op.Where(op.Less(slots, past_length), past_beams, current_beams)
    beams = check_index(op, beams, indirection, 1, "a beam in cache_indirection")
    source_rows = unsqueeze(op, op.Add(op.Sub(rows, current_beams), beams), 1, 3)
    return op.GatherElements(x, op.Expand(source_rows, op.Shape(x)), axis=0)


def _concat_pasts(op: Builder, new: _KVState, pasts: Sequence[Value]) -> _KVState:
    upcast_pasts = [upcast(op, past) for past in pasts]
    presents = [op.Concat(past, x, axis=2) for past, x in zip(upcast_pasts, new.attended)]
    key_length = None if new.key_length is None else new.key_length + op.type_of(pasts[0]).shape[2]
    return _KVState(presents, presents, emit_dim(op, pasts[0], 2), key_length)


def _append_to_buffers(
    op: Builder, new: _KVState, pasts: Sequence[Value], past_sequence_length: Value, indirection: Value | None
) -> _KVState:
    """Writes the new keys and values into `pasts`, starting at slot `past_sequence_length`."""
    past_key = pasts[0]
    batch_size, _, capacity, _ = op.type_of(past_key).shape
    require_equal(op.type_of(past_sequence_length).size, 1, "the size of its input 'past_sequence_length' and 1")
    unchecked_length = to_scalar(op, to_int64(op, past_sequence_length))
    past_length = check_length(op, unchecked_length, past_key, 2, "past_sequence_length")
    total_length = op.Add(unchecked_length, emit_dim(op, new.attended[0], 2))
    stop = check_length(op, total_length, past_key, 2, "the count of past and new keys")
    write_range = [unsqueeze(op, bound, 0, 1) for bound in (past_length, stop)]
    updates = [op.CastLike(x, past) for x, past in zip(new.attended, pasts)]
    presents = list(append_to_caches(op, pasts, updates, write_range, keep_tail=True))
    attended = [op.CastLike(slice_axis(op, present, 2, 0, total_length), new.attended[0]) for present in presents]
    if indirection is not None:
        group_count, beam_count, _ = require_input_shape(op, indirection, [None, None, capacity], "cache_indirection")
        require_equal(
            group_count * beam_count, batch_size, "the number of beams in cache_indirection and the batch's size"
        )
        attended = [_gather_beams(op, x, indirection, past_length) for x in attended]
    return _KVState(attended, presents, past_length, None)


@expansion("MultiHeadAttention", outputs=4)
def multi_head_attention(
    op: Builder,
    query: Float,
    key: OptionalFloat,
    value: OptionalFloat,
    bias: OptionalFloat,
    key_padding_mask: OptionalInt32,
    attention_bias: OptionalFloat,
    past_key: OptionalFloat,
    past_value: OptionalFloat,
    past_sequence_length: OptionalInt32,
    cache_indirection: OptionalInt32,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> list[Value]:
    """With `past_sequence_length`, the pasts are buffers filled up to that length, and the presents are as large."""
    (q, query_shape), (k, key_shape), (v, value_shape) = _emit_qkv(op, query, key, value, num_heads)
    _validate_qkv_shapes(query_shape, key_shape, value_shape)
    batch_size, _, query_length, head_size = query_shape
    value_head_size = value_shape[3]
    if bias is not None:
        require_input_shape(op, bias, [num_heads * (2 * head_size + value_head_size)], "bias")
        if key is not None and op.type_of(key).ndim == 4:  # Keys and values of rank 4 already include their bias.
            (q,) = _add_projection_bias(op, [q], bias, num_heads)
        else:
            q, k, v = _add_projection_bias(op, [q, k, v], bias, num_heads)

    state = _KVState([k, v], [k, v], emit_ints(op, 0), key_shape[2])
    pasts = validate_pasts(op, past_key, past_value, [batch_size, num_heads, None, head_size], value_head_size)
    if pasts and past_sequence_length is not None:
        state = _append_to_buffers(op, state, pasts, past_sequence_length, cache_indirection)
    elif pasts:
        state = _concat_pasts(op, state, pasts)
    k, v = state.attended
    validate_attention_bias(op, attention_bias, batch_size, num_heads, query_length, state.key_length)

    scores = emit_scaled_scores(op, q, k, scale)
    dims = ScoreDims(batch_size, query_length, state.key_length)
    causal_offset = state.past_length if unidirectional == 1 else None
    additive_mask = emit_additive_mask(op, key_padding_mask, scores, dims, mask_filter_value, causal_offset)
    masked_scores = add_bias_and_mask(op, scores, attention_bias, additive_mask)
    softmax_input = masked_scores
    # The causal mask is finite, so a query attends to later keys if another mask or a bias hides all earlier ones.
    if causal_offset and additive_mask and key_padding_mask is None and attention_bias is None:
        softmax_input = mask_key_range(op, scores, additive_mask, emit_causal_key_range(op, scores, causal_offset))
    y = merge_heads(op, op.MatMul(op.Softmax(softmax_input), v))
    return [op.CastLike(output, query) for output in (y, *state.presents, masked_scores)]
