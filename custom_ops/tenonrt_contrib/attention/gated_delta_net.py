"""GatedDeltaNet: linear attention on uniform or ragged batches, with its gates' activations fused."""

from typing import Annotated, Literal

from onnx_ir import Value

from tenonrt.plugin import Builder, Dim, InvalidArgument, exact_quotient, require_equal
from tenonrt_contrib.attention.linear_attention import UpdateRule
from tenonrt_contrib.primitives import arange, emit_dim, emit_ints, require_input_shape, to_int64, unsqueeze
from tenonrt_contrib.ragged_batch import RaggedBatch, validate_capture_count
from tenonrt_contrib.schema import (
    INTERNAL_DOMAIN,
    NARROW_FLOATS,
    Formal,
    NarrowFloat,
    OptionalFloat32,
    OptionalInt32,
    OptionalNarrowFloat,
    expansion,
)

Gate = Annotated[Value | None, Formal(NARROW_FLOATS, "TG", optional=True)]
_GATE_ACTIVATION_ALIASES = {"qwen": "softplus", "kda": "sigmoid"}


def _require_presence(condition: bool, reason: str, **inputs: Value | None) -> None:
    for name, value in inputs.items():
        if (value is not None) != condition:
            raise InvalidArgument(f"its input {name!r} must be {'given' if condition else 'omitted'} {reason}")


def _reshape_leading_axes(op: Builder, x: Value, axis_count: int, leading_dims: Value) -> Value:
    return op.Reshape(x, op.Concat(leading_dims, op.Shape(x, start=axis_count), axis=0))


def _pad_sequences(op: Builder, batch: RaggedBatch, operands: list[Value | None]) -> list[Value | None]:
    """Maps each operand from [tokens, ...] to [batch, longest length, ...]."""
    if batch.batch_size == 1:  # The length is then the token count, and not data-dependent.
        return [x and unsqueeze(op, x, 0) for x in operands]
    positions = arange(op, op.ReduceMax(batch.lengths, keepdims=0))
    sequences = unsqueeze(op, batch.emit_sequence_indices(), 1)
    return [x and batch.gather_tokens(x, sequences, positions) for x in operands]


@expansion("GatedDeltaNet", outputs=3)
def gated_delta_net(
    op: Builder,
    query: NarrowFloat,
    key: OptionalNarrowFloat,
    value: OptionalNarrowFloat,
    cu_seqlens: OptionalInt32,
    decay: Gate,
    beta: Gate,
    initial_state: OptionalFloat32,
    a_log: OptionalFloat32,
    dt_bias: OptionalFloat32,
    capture_count: OptionalInt32,
    state_update_active: OptionalInt32,
    *,
    update_rule: UpdateRule = "gated_delta",
    gate_activation: Literal["none", "softplus", "qwen", "sigmoid", "kda"] = "none",
    beta_activation: Literal["none", "sigmoid"] = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    chunk_size: int = 64,
) -> list[Value]:
    _require_presence("gated" in update_rule, f"with update_rule {update_rule!r}", decay=decay)
    _require_presence("delta" in update_rule, f"with update_rule {update_rule!r}", beta=beta)
    _require_presence(
        gate_activation != "none", f"with gate_activation {gate_activation!r}", a_log=a_log, dt_bias=dt_bias
    )
    _require_presence(key is not None, "like the input 'key'", value=value)
    if key is None:
        _require_presence(True, "with packed QKV", initial_state=initial_state)
    require_input_shape(op, state_update_active, [1], "state_update_active")
    shape = op.type_of(query).shape
    token_dims = shape[:-1] if key is None else shape[:-2]
    if len(token_dims) not in ((1, 2) if cu_seqlens is None else (1,)):
        raise InvalidArgument(
            f"its input 'query' has shape {list(shape)}, but must start with [tokens], "
            "or with [batch, length] if there is no 'cu_seqlens'"
        )
    operands = [query, key, value, decay, beta]
    for operand in filter(None, operands):
        leading_dims = op.type_of(operand).shape[: len(token_dims)]
        require_equal(len(leading_dims), len(token_dims), "the number of token axes of each input and of 'query'")
        for actual, expected in zip(leading_dims, token_dims):
            require_equal(actual, expected, "the token counts of its inputs")

    batch = None
    batch_size: Dim = shape[0]
    if cu_seqlens is not None:
        batch = RaggedBatch.from_offsets(op, cu_seqlens, query, "cu_seqlens")
        batch_size = batch.batch_size
        operands = _pad_sequences(op, batch, operands)
    elif len(token_dims) == 1:
        _require_presence(True, "to determine the batch size", initial_state=initial_state)
        batch_size = require_input_shape(op, initial_state, [None] * 4, "initial_state")[0]
        exact_quotient(shape[0], batch_size, "the number of tokens", "the batch size")
        batch_dims = op.Concat(op.Shape(initial_state, end=1), emit_ints(op, [-1]), axis=0)
        operands = [x and _reshape_leading_axes(op, x, 1, batch_dims) for x in operands]
    validate_capture_count(op, capture_count, state_update_capacity, batch_size)

    length = op.Shape(operands[0], start=1, end=2)
    capture_counts = batch.lengths if batch else op.Expand(length, op.Shape(operands[0], end=1))
    if capture_count is not None:
        capture_counts = op.Min(capture_counts, to_int64(op, capture_count))
    if state_update_active is not None:
        is_inactive = op.Equal(to_int64(op, state_update_active), emit_ints(op, 0))
        capture_counts = op.Where(is_inactive, emit_ints(op, 0), capture_counts)
    y, final_state, state_update = op.DeltaRule(
        *operands,
        initial_state,
        a_log,
        dt_bias,
        batch.lengths if batch else None,
        capture_counts,
        domain=INTERNAL_DOMAIN,
        gate_activation=_GATE_ACTIVATION_ALIASES.get(gate_activation, gate_activation),
        beta_activation=beta_activation,
        gate_lower_bound=gate_lower_bound,
        qk_l2_norm=qk_l2_norm,
        scale=scale,
        capacity=state_update_capacity,
        outputs=3,
    )
    if len(token_dims) == 1:
        padded_length = emit_dim(op, y, 1)
        y = _reshape_leading_axes(op, y, 2, emit_ints(op, [-1]))
        if batch:
            y = op.Gather(y, op.Add(op.Mul(batch.token_sequences, padded_length), batch.token_positions))
    return [y, final_state, state_update]
