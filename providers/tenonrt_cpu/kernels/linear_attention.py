"""Linear attention. A state's columns are independent, so a block of them stays in L1 for the whole sequence."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from tenonrt.dims import Dim, ceil_div, product
from tenonrt_cpu.cache_sizes import get_target_cache_sizes
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT32, INT32, Val
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.ir.extern import LinearAttentionParams
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel

_MAX_KEY_SIZE = 1024
_MAX_GROUP_SIZE = 64
_MAX_VECTORS_PER_ROW = 4
_ACCUMULATOR_COUNT = 8  # It hides the latency of a multiply-add on two ports.
_WORK_PER_STATE_ELEMENT = 8


@dataclass(eq=False, repr=False)
class LinearAttention:
    """A work item is `block_width` columns of one head's state, which it keeps in scratch."""

    query: Buffer
    key: Buffer
    value: Buffer
    state: Buffer
    decay_factors: Buffer
    beta: Buffer | None
    result: Buffer
    result_offsets: tuple[Dim | None, ...]
    """Where each part of the result starts. None for one that is not recorded."""
    batch_size: Dim
    length: Dim
    head_count: Dim
    group_size: int
    key_size: int
    value_size: Dim
    has_decay_per_key: bool
    lanes: int
    block_width: int

    @property
    def block_count(self) -> Dim:
        return ceil_div(self.value_size, self.block_width)

    @property
    def work(self) -> Dim:
        return self._item_count * self._item_work

    @property
    def _item_count(self) -> Dim:
        return self.batch_size * self.head_count * self.block_count

    @property
    def _item_work(self) -> Dim:
        return (self.length + 1) * self.key_size * self.block_width * _WORK_PER_STATE_ELEMENT

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        with builder.parallel_for(root.emit_dim(self._item_count), root.emit_dim(self._item_work)) as work_item:
            _BlockEmitter(self, root, work_item).emit()


class _BlockEmitter:
    """Emits one work item. A `token` is a flat index into `[batch, length, head]`."""

    def __init__(self, schedule: LinearAttention, scope: LoopScope, work_item: Val) -> None:
        builder = scope.builder
        width = schedule.block_width
        self._schedule = schedule
        self._scope = scope
        self._builder = builder
        self._value_size = scope.emit_dim(schedule.value_size)
        block_count = scope.emit_dim(schedule.block_count)
        self._state_index = work_item // block_count
        self._first_column = work_item % block_count * width
        self._mask = None
        if schedule.value_size % width != 0:
            column_count = (self._value_size - self._first_column).min(width)
            self._mask = builder.iota(width, INT32) < column_count.to(INT32)
        self._block = builder.allocate_scratch(FLOAT32, schedule.key_size * width)
        self._outputs, self._final_state, self._updates, self._states = (
            None if offset is None else builder.buffers[schedule.result] + scope.emit_dim(offset)
            for offset in schedule.result_offsets
        )

    def emit(self) -> None:
        schedule = self._schedule
        builder = self._builder
        with builder.loop(0, schedule.key_size) as row:
            initial = self._load_columns(builder.buffers[schedule.state], self._state_index * schedule.key_size + row)
            self._get_block_row(row).store(initial)
        length = self._scope.emit_dim(schedule.length)
        head_count = self._scope.emit_dim(schedule.head_count)
        first_token = self._state_index // head_count * length * head_count + self._state_index % head_count
        with builder.loop(0, length) as position:
            self._emit_token(first_token + position * head_count)
        self._store_block(self._final_state, self._state_index)

    def _emit_token(self, token: Val) -> None:
        schedule = self._schedule
        buffers = self._builder.buffers
        key = buffers[schedule.key] + token * schedule.key_size
        queries = buffers[schedule.query] + token * (schedule.group_size * schedule.key_size)
        head_factor = None if schedule.has_decay_per_key else buffers[schedule.decay_factors][token]

        def load_row(row: Val) -> Val:
            return self._get_block_row(row).load(schedule.block_width)

        def load_decayed_row(row: Val) -> Val:
            return load_row(row) * (head_factor or buffers[schedule.decay_factors][token * schedule.key_size + row])

        update = self._load_columns(buffers[schedule.value], token)
        if schedule.beta is not None:
            if head_factor is None:
                (retrieved,) = self._sum_weighted_rows(load_decayed_row, [key])
            else:
                retrieved = self._sum_weighted_rows(load_row, [key])[0] * head_factor
            update = (update - retrieved) * buffers[schedule.beta][token]

        def update_row(row: Val) -> Val:
            updated = update.fma(key[row], load_decayed_row(row))
            self._get_block_row(row).store(updated)
            return updated

        query_rows = [queries + member * schedule.key_size for member in range(schedule.group_size)]
        for member, output in enumerate(self._sum_weighted_rows(update_row, query_rows)):
            self._store_columns(self._outputs, token * schedule.group_size + member, output)
        if self._updates is not None:
            self._store_columns(self._updates, token, update)
        if self._states is not None:
            self._store_block(self._states, token)

    def _sum_weighted_rows(self, emit_row: Callable[[Val], Val], weight_vectors: Sequence[Pointer]) -> list[Val]:
        """For each of `weight_vectors`, the sum over the block's rows of `weights[row] * emit_row(row)`."""
        schedule = self._schedule
        builder = self._builder
        vector_count = len(weight_vectors) * schedule.block_width // schedule.lanes
        unroll_count = math.gcd(schedule.key_size, max(_ACCUMULATOR_COUNT // vector_count, 1))
        zero = builder.constant(0, FLOAT32, schedule.block_width)
        partial_sums = [[builder.variable(zero) for _ in range(unroll_count)] for _ in weight_vectors]
        with builder.loop(0, schedule.key_size, unroll_count) as first_row:
            for index in range(unroll_count):
                row = first_row + index
                elements = emit_row(row)
                for weights, sums in zip(weight_vectors, partial_sums):
                    sums[index].set(elements.fma(weights[row], sums[index].get()))
        return [reduce(operator.add, (partial_sum.get() for partial_sum in sums)) for sums in partial_sums]

    def _get_block_row(self, row: Val) -> Pointer:
        return self._block + row * self._schedule.block_width

    def _load_columns(self, matrix: Pointer, row: Val) -> Val:
        return (matrix + (row * self._value_size + self._first_column)).load(self._schedule.block_width, self._mask)

    def _store_columns(self, matrix: Pointer | None, row: Val, elements: Val) -> None:
        assert matrix is not None
        (matrix + (row * self._value_size + self._first_column)).store(elements, self._mask)

    def _store_block(self, states: Pointer | None, state_index: Val) -> None:
        key_size = self._schedule.key_size
        with self._builder.loop(0, key_size) as row:
            elements = self._get_block_row(row).load(self._schedule.block_width)
            self._store_columns(states, state_index * key_size + row, elements)


def supports_linear_attention(params: LinearAttentionParams) -> bool:
    if not isinstance(params.key_size, int) or not isinstance(params.group_size, int):
        return False
    return 0 < params.key_size <= _MAX_KEY_SIZE and 0 < params.group_size <= _MAX_GROUP_SIZE


def schedule_linear_attention(kernel: ExternKernel, unit: VectorUnit) -> LinearAttention:
    params = kernel.get_params(LinearAttentionParams)
    assert isinstance(params.key_size, int) and isinstance(params.group_size, int)
    query, key, value, state, decay_factors, *optional_inputs = kernel.inputs
    batch_size, length, head_count, value_size = kernel.input_shapes[2]
    result_offsets: list[Dim | None] = []
    offset: Dim = 0
    for shape in params.get_result_shapes(batch_size, length, head_count, value_size):
        result_offsets.append(None if shape is None else offset)
        offset += 0 if shape is None else product(shape)
    return LinearAttention(
        query,
        key,
        value,
        state,
        decay_factors,
        beta=optional_inputs[0] if optional_inputs else None,
        result=kernel.buffer,
        result_offsets=tuple(result_offsets),
        batch_size=batch_size,
        length=length,
        head_count=head_count,
        group_size=params.group_size,
        key_size=params.key_size,
        value_size=value_size,
        has_decay_per_key=kernel.input_shapes[4][3] != 1,
        lanes=unit.get_lane_count(),
        block_width=_select_block_width(params.group_size, params.key_size, value_size, unit),
    )


def _select_block_width(group_size: int, key_size: int, value_size: Dim, unit: VectorUnit) -> int:
    """The widest block that `value_size` fills, that fits in L1, and whose accumulators stay in registers."""
    lanes = unit.get_lane_count()
    vector_count = _MAX_VECTORS_PER_ROW
    while vector_count > 1:
        width = vector_count * lanes
        is_filled = isinstance(value_size, int) and value_size % width == 0
        fits_registers = (group_size + 2) * vector_count < unit.register_count
        if is_filled and fits_registers and key_size * width * FLOAT32.itemsize <= get_target_cache_sizes().l1_bytes:
            break
        vector_count //= 2
    return vector_count * lanes
