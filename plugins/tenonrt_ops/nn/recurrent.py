"""RNN, GRU and LSTM: their shapes, and the time loop that they share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tenonrt.dims import get_unbacked_symbols
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    Operator,
    TensorType,
    operator,
    require_choice,
    require_shape,
)
from tenonrt_ops.index_arithmetic import flip, select_first_axis
from tenonrt_ops.nn.recurrent_cells import Activation, Cell, resolve_activations
from tenonrt_ops.operands import is_empty

_REVERSE_FLAGS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class Layer:
    gate_count: int
    step: Callable[..., list[Array]]
    reverse_flags: Sequence[bool]
    """For each direction, whether it runs backward in time."""
    activations: Sequence[Sequence[Activation]]
    """The activations of each direction."""
    batch_first: bool
    attributes: Mapping[str, Any]


def _prepare_layer(
    gate_count: int, step: Callable[..., list[Array]], default_activations: list[str], attributes: Mapping[str, Any]
) -> Layer:
    require_choice("direction", attributes["direction"], _REVERSE_FLAGS)
    require_choice("layout", attributes.get("layout", 0), [0, 1])
    clip = attributes["clip"]
    if clip is not None and not clip > 0:
        if step is not Cell.step_rnn:
            raise InvalidArgument(f"clip is {clip}, but must be positive")
        attributes = {**attributes, "clip": 0.0 if clip == 0 else None}  # For onnxruntime's RNN, -1 means no clipping.
    reverse_flags = _REVERSE_FLAGS[attributes["direction"]]
    num_directions = len(reverse_flags)
    per_direction = len(default_activations)
    names = attributes["activations"] or default_activations * num_directions
    # The default in RNN's schema has two activations, even with one direction.
    if len(names) != per_direction * num_directions and (per_direction, len(names)) != (1, 2):
        raise InvalidArgument(
            f"activations {list(names)} must name {per_direction} for each of {num_directions} directions"
        )
    functions = list(resolve_activations(names, attributes))
    activations = [functions[:per_direction], functions[per_direction:]]
    return Layer(gate_count, step, reverse_flags, activations, bool(attributes.get("layout")), attributes)


def infer_recurrent_shape(
    x: TensorType,
    w: TensorType,
    r: TensorType,
    bias: TensorType | None = None,
    sequence_lens: TensorType | None = None,
    initial_h: TensorType | None = None,
    initial_c: TensorType | None = None,
    peepholes: TensorType | None = None,
    *,
    prepared: Layer,
) -> list[TensorType]:
    num_directions = len(prepared.reverse_flags)
    if prepared.batch_first:
        batch, seq_length, input_size = require_shape(x, [None] * 3, "the input")
    else:
        seq_length, batch, input_size = require_shape(x, [None] * 3, "the input")
    expected_r_shape = [num_directions, None, prepared.attributes["hidden_size"]]
    hidden_size = require_shape(r, expected_r_shape, "the recurrence weights R")[2]
    gates_size = prepared.gate_count * hidden_size
    require_shape(r, [None, gates_size, None], "the recurrence weights R")
    require_shape(w, [num_directions, gates_size, input_size], "the weights W")
    require_shape(bias, [num_directions, 2 * gates_size], "the bias B")
    require_shape(sequence_lens, [batch], "sequence_lens")
    require_shape(peepholes, [num_directions, 3 * hidden_size], "the peepholes P")
    if prepared.batch_first:
        y = TensorType(x.dtype, [batch, seq_length, num_directions, hidden_size])
        state = TensorType(x.dtype, [batch, num_directions, hidden_size])
    else:
        y = TensorType(x.dtype, [seq_length, num_directions, batch, hidden_size])
        state = TensorType(x.dtype, [num_directions, batch, hidden_size])
    require_shape(initial_h, state.shape, "initial_h")
    require_shape(initial_c, state.shape, "initial_c")
    return [y, state, state]


def _run_time_loop(
    xp: Namespace, step: Callable[..., list[Array]], xw: Array, states: list[Array], sequence_lens: Array, reverse: bool
) -> list[Array]:
    """Returns the output of every time step, then the final states. Past a sequence's length its states are kept."""
    seq_length = xw.shape[0]
    times = xp.reshape(xp.arange(seq_length), [seq_length, 1, 1])
    is_active = None if sequence_lens is None else times < sequence_lens

    def to_step_order(x: Array) -> Array:
        return flip(xp, x, 0) if reverse else x

    def select_time_step(x: Array, time: Dim) -> Array:
        return select_first_axis(xp, to_step_order(x), time)

    def advance_states(time: Dim, *old_states: Array) -> list[Array]:
        new_states = step(select_time_step(xw, time), *old_states)
        if is_active is None:
            return new_states
        return [xp.where(select_time_step(is_active, time), new, old) for new, old in zip(new_states, old_states)]

    stacked_states = xp.iterate(seq_length, states, advance_states)
    y = to_step_order(xp.slice(stacked_states[0], 0, 1, seq_length))
    final_states = [select_first_axis(xp, stack, seq_length) for stack in stacked_states]
    # As in onnxruntime, the final states of a sequence of length 0 are zeros.
    if get_unbacked_symbols(seq_length):
        has_steps = xp.constant(seq_length, np.int64) > 0
        final_states = [xp.where(has_steps, state, 0) for state in final_states]
    elif is_empty([seq_length]):
        return [y, *(xp.broadcast_to(xp.constant(0, y.dtype), state.shape) for state in final_states)]
    if sequence_lens is None:
        return [y, *final_states]
    return [xp.where(is_active, y, 0), *(xp.where(sequence_lens > 0, state, 0) for state in final_states)]


def _run_layer(
    xp: Namespace,
    x: Array,
    w: Array,
    r: Array,
    bias: Array = None,
    sequence_lens: Array = None,
    initial_h: Array = None,
    initial_c: Array = None,
    peepholes: Array = None,
    *,
    prepared: Layer,
) -> list[Array]:
    layout_perm = (1, 0, 2) if prepared.batch_first else (0, 1, 2)
    x = xp.transpose(x, layout_perm)
    zero = xp.constant(0, x.dtype)
    seq_length, batch, _ = x.shape
    num_directions, gates_size, hidden_size = r.shape
    if sequence_lens is not None:
        error_message = "sequence_lens has {0}, but must lie between 0 and the input's {1} steps"
        sequence_lens = xp.check_range(
            xp.cast(xp.reshape(sequence_lens, [batch, 1]), np.int64), seq_length, error_message
        )
    if bias is None:
        bias = xp.broadcast_to(zero, [num_directions, 2 * gates_size])
    state_inputs = [initial_h, initial_c] if prepared.step is Cell.step_lstm else [initial_h]
    state_shape = [num_directions, batch, hidden_size]
    initial_states = [
        xp.broadcast_to(zero, state_shape) if state is None else xp.transpose(state, layout_perm)
        for state in state_inputs
    ]

    def compute_direction(direction: int, reverse: bool) -> list[Array]:
        w_transposed = xp.transpose(select_first_axis(xp, w, direction), [1, 0])
        r_transposed = xp.transpose(select_first_axis(xp, r, direction), [1, 0])
        biases = xp.reshape(select_first_axis(xp, bias, direction), [2, gates_size])
        p = None if peepholes is None else xp.reshape(select_first_axis(xp, peepholes, direction), [3, hidden_size])
        r_bias = select_first_axis(xp, biases, 1)
        cell = Cell(xp, r_transposed, r_bias, p, prepared.activations[direction], prepared.attributes)
        xw = xp.matmul(x, w_transposed) + select_first_axis(xp, biases, 0)
        states = [select_first_axis(xp, state, direction) for state in initial_states]
        return _run_time_loop(xp, partial(prepared.step, cell), xw, states, sequence_lens, reverse)

    outputs = [compute_direction(direction, reverse) for direction, reverse in enumerate(prepared.reverse_flags)]
    y_by_direction, *states_by_direction = zip(*outputs)
    y = xp.concatenate([xp.reshape(y, [seq_length, 1, batch, hidden_size]) for y in y_by_direction], 1)
    if prepared.batch_first:
        y = xp.transpose(y, [2, 0, 1, 3])
    final_states = []
    for states in states_by_direction:
        stacked = xp.concatenate([xp.reshape(state, [1, batch, hidden_size]) for state in states], 0)
        final_states.append(xp.transpose(stacked, layout_perm))
    return [y, *final_states]


def _define_recurrent_operator(
    op_type: str, gate_count: int, step: Callable[..., list[Array]], default_activations: list[str]
) -> Operator:
    return operator(
        op_type,
        since=7,
        shape=infer_recurrent_shape,
        prepare=partial(_prepare_layer, gate_count, step, default_activations),
    )(_run_layer)


rnn = _define_recurrent_operator("RNN", 1, Cell.step_rnn, ["Tanh"])
gru = _define_recurrent_operator("GRU", 3, Cell.step_gru, ["Sigmoid", "Tanh"])
lstm = _define_recurrent_operator("LSTM", 4, Cell.step_lstm, ["Sigmoid", "Tanh", "Tanh"])
