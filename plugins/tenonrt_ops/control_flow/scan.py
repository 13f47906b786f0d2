"""Scan: a loop over slices of its inputs. Opset 8 also has a batch axis, and a sequence length per batch entry."""

from collections.abc import Sequence
from typing import Any

from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    Subgraph,
    TensorType,
    Turn,
    ValueType,
    axis_index,
    integers,
    operator,
    require_equal,
    type_of,
)
from tenonrt_ops.control_flow.subgraph_types import (
    infer_loop_carried_types,
    infer_stacked_type,
    make_empty_scan_output,
    validate_output_count,
)
from tenonrt_ops.index_arithmetic import flip
from tenonrt_ops.operands import replace_axis
from tenonrt_ops.sequence.sequences import concatenate_tensors

PerTensorInts = Sequence[int] | None


def _resolve_per_tensor(values: PerTensorInts, tensor_count: int, name: str) -> Sequence[int]:
    """Validates the attribute `name`, which has one axis or direction per tensor and defaults to zeros."""
    if values is None:
        return [0] * tensor_count
    if len(values) != tensor_count or ("directions" in name and not set(values) <= {0, 1}):
        raise InvalidArgument(
            f"its {name} are {list(values)}, but must have one valid entry for each of {tensor_count} tensors"
        )
    return values


def _count_states(operands: Sequence[Any], num_scan_inputs: int) -> int:
    if not 1 <= num_scan_inputs <= len(operands):
        raise InvalidArgument(f"its num_scan_inputs is {num_scan_inputs}, but must be from 1 to {len(operands)}")
    return len(operands) - num_scan_inputs


def _resolve_scan_inputs(scan_inputs: Sequence[Any], axes: PerTensorInts) -> tuple[Any, list[int], list[TensorType]]:
    """Returns the sequence length, each input's scan axis, and the type of each input's slices."""
    axes = _resolve_per_tensor(axes, len(scan_inputs), "scan_input_axes")
    scan_axes = [axis_index(axis, x.ndim) for x, axis in zip(scan_inputs, axes)]
    seq_length = scan_inputs[0].shape[scan_axes[0]]
    for x, axis in zip(scan_inputs, scan_axes):
        seq_length = require_equal(seq_length, x.shape[axis], "the lengths of the scanned inputs")
    slice_types = [replace_axis(x, axis) for x, axis in zip(scan_inputs, scan_axes)]
    return seq_length, scan_axes, slice_types


def infer_scan_shape(
    *operands: TensorType,
    body: Subgraph,
    num_scan_inputs: int,
    output_count: int,
    scan_input_axes: PerTensorInts = None,
    scan_output_axes: PerTensorInts = None,
) -> list[ValueType | None]:
    state_count = _count_states(operands, num_scan_inputs)
    validate_output_count(body, max(output_count, state_count))
    seq_length, _, slice_types = _resolve_scan_inputs(operands[state_count:], scan_input_axes)
    state, element_types = infer_loop_carried_types(
        lambda state: body.infer(*state, *slice_types), operands[:state_count]
    )
    axes = _resolve_per_tensor(scan_output_axes, len(element_types), "scan_output_axes")
    return [
        *state,
        *(infer_stacked_type(element_type, seq_length, axis) for element_type, axis in zip(element_types, axes)),
    ]


def _scan(
    xp: Namespace,
    *operands: Array,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: PerTensorInts = None,
    scan_input_directions: PerTensorInts = None,
    scan_output_axes: PerTensorInts = None,
    scan_output_directions: PerTensorInts = None,
) -> tuple[Array, ...]:
    state_count = _count_states(operands, num_scan_inputs)
    scan_inputs = operands[state_count:]
    seq_length, input_axes, slice_types = _resolve_scan_inputs(scan_inputs, scan_input_axes)
    input_directions = _resolve_per_tensor(scan_input_directions, len(scan_inputs), "scan_input_directions")

    def run_iteration(iteration: Dim, *state: Array) -> Turn:
        slices = []
        for x, axis, reverse, slice_type in zip(scan_inputs, input_axes, input_directions, slice_types):
            index = seq_length - 1 - iteration if reverse else iteration
            slices.append(xp.reshape(xp.slice(x, axis, index, 1), slice_type.shape))
        outputs = body(*state, *slices)
        return None, outputs[:state_count], outputs[state_count:]

    state, stacks = xp.loop(seq_length, None, list(operands[:state_count]), run_iteration)
    scan_output_count = len(body.graph.outputs) - state_count
    output_axes = _resolve_per_tensor(scan_output_axes, scan_output_count, "scan_output_axes")
    output_directions = _resolve_per_tensor(scan_output_directions, scan_output_count, "directions")
    if stacks is None:
        output_types = body.infer(*map(type_of, state), *slice_types)
        scan_outputs = [
            make_empty_scan_output(xp, body, index, output_types[index], axis)
            for index, axis in enumerate(output_axes, state_count)
        ]
    else:
        scan_outputs = [
            _arrange_scan_output(xp, stack, axis, reverse)
            for stack, axis, reverse in zip(stacks, output_axes, output_directions)
        ]
    return (*state, *scan_outputs)


def _arrange_scan_output(xp: Namespace, stack: Array, axis: int, reverse: int) -> Array:
    """Moves the iteration axis of `stack` from 0 to `axis`, and flips it if `reverse` is set."""
    axis = axis_index(axis, stack.ndim)
    if reverse:
        stack = flip(xp, stack, 0)
    return xp.transpose(stack, [*range(1, axis + 1), 0, *range(axis + 1, stack.ndim)])


scan_9 = operator("Scan", since=9, shape=infer_scan_shape, arithmetic=False, pure=False)(_scan)


def _split_batch_axis(operands: Sequence[Any]) -> tuple[Any, list[TensorType]]:
    """Returns the batch size, and the type of one batch entry of each operand."""
    batch, _, entry_types = _resolve_scan_inputs(operands, None)
    return batch, entry_types


def infer_scan_8_shape(
    sequence_lens: TensorType | None, *operands: TensorType, body: Subgraph, num_scan_inputs: int, output_count: int
) -> list[TensorType | None]:
    batch, entry_types = _split_batch_axis(operands)
    results = infer_scan_shape(*entry_types, body=body, num_scan_inputs=num_scan_inputs, output_count=output_count)
    return [infer_stacked_type(result, batch) for result in results]


@operator("Scan", since=8, shape=infer_scan_8_shape, arithmetic=False, pure=False)
def scan_8(
    xp: Namespace,
    sequence_lens: Array | None,
    *operands: Array,
    body: Subgraph,
    num_scan_inputs: int,
    directions: PerTensorInts,
) -> tuple[Array, ...]:
    state_count = _count_states(operands, num_scan_inputs)
    batch, entry_types = _split_batch_axis(operands)
    max_length, _, _ = _resolve_scan_inputs(entry_types[state_count:], None)
    lengths = [max_length] * batch if sequence_lens is None else integers(sequence_lens)
    if len(lengths) != batch or not all(0 <= length <= max_length for length in lengths):
        raise InvalidArgument(f"its sequence_lens are {lengths}, but must be {batch} lengths from 0 to {max_length}")
    if batch == 0:
        output_count = len(body.graph.outputs)
        types = infer_scan_shape(*entry_types, body=body, num_scan_inputs=num_scan_inputs, output_count=output_count)
        return tuple(make_empty_scan_output(xp, body, index, entry_type) for index, entry_type in enumerate(types))
    outputs_by_entry = []
    for entry, length in enumerate(lengths):
        inputs = [x[entry, ...] for x in operands[:state_count]] + [x[entry, :length] for x in operands[state_count:]]
        outputs = _scan(xp, *inputs, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        scan_outputs = [_pad_to_length(xp, x, max_length) for x in outputs[state_count:]]
        outputs_by_entry.append([*outputs[:state_count], *scan_outputs])
    return tuple(concatenate_tensors(xp, entries, 0, new_axis=True) for entries in zip(*outputs_by_entry))


def _pad_to_length(xp: Namespace, x: Array, length: int) -> Array:
    after = [length - x.shape[0], *[0] * (x.ndim - 1)]
    return xp.pad(x, [0] * x.ndim, after, "" if x.dtype == object else 0)
