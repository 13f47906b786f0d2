"""FlashAttention: 16-bit attention on tensor cores, with an online softmax.

A warp processes a tile of 16 queries against 16 keys at a time. The queries are all rows that share keys, so grouped
heads load each key and value once. With too few queries to saturate the GPU, the warps of a block split the keys and
merge through shared memory. In decoding, several blocks also split them, and a second kernel merges their partials.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol, ceil_div
from tenonrt_cuda.codegen import mma, softmax
from tenonrt_cuda.codegen.expressions import format_cast, format_literal
from tenonrt_cuda.codegen.mma import (
    FRAGMENT_ROW_OFFSETS,
    TILE_COLUMNS,
    TILE_ROWS,
    WARPS_PER_BLOCK,
    emit_clamp,
    emit_fragment_rows,
    emit_mma,
    load_vector,
)
from tenonrt_cuda.codegen.scope import CodegenScope
from tenonrt_cuda.codegen.thread_groups import compute_grid
from tenonrt_cuda.codegen.writer import WARP_SIZE, Grid, KernelWriter
from tenonrt_cuda.ir.values import BOOL, FLOAT32, INT64
from tenonrt_loops.analysis.attention import find_mask, get_attention, get_score_gemm
from tenonrt_loops.ir.indexing import get_extent, get_size_hint
from tenonrt_loops.ir.loop_ir import Buffer, Kernel, Load, Value

TILE_KEYS = 16
MAX_HEAD_SIZE = 128
"""For a larger head, the accumulators and operands no longer fit in a thread's registers."""
STATISTICS_SIZE = 8
"""A row of partial results ends with its maximum score and its denominator, padded to a vector."""
_NEGATIVE_INFINITY = format_literal(-math.inf, FLOAT32)


def get_depth_vector_size(depth: int) -> int:
    """Returns the number of consecutive query or key elements in one load. Four threads cover a row."""
    return math.gcd(depth // 4, 8)


def get_channel_vector_size(channel_count: int) -> int:
    """Returns the number of consecutive value elements in one load. Eight threads cover a row."""
    return math.gcd(channel_count // TILE_COLUMNS, 8)


@dataclass
class FlashAttention:
    """The score GEMM's operands must be the queries and the keys, in that order.

    With `partials`, of shape [head, query, split, channel + STATISTICS_SIZE], `kernel.buffer` is not written.
    """

    kernel: Kernel
    head: Symbol
    query: Symbol
    channel: Symbol
    key: Symbol
    depth: Symbol
    skips_masked_keys: bool
    warps_per_tile: int = 1
    split_count: int = 1
    partials: Buffer | None = None

    def get_tile_count(self) -> Dim:
        return get_extent(self.head) * ceil_div(get_extent(self.query), TILE_ROWS)

    def get_extents(self) -> list[Dim]:
        return [self.get_tile_count() * self.split_count]

    def choose_grid(self, extents: Sequence[int]) -> Grid:
        return compute_grid(extents[0], self.warps_per_tile * WARP_SIZE)

    def emit(self, writer: KernelWriter) -> None:
        root_scope = CodegenScope(writer)
        thread = mma.emit_thread_position(writer)
        work_item_count = root_scope.emit_dim(self.get_extents()[0])
        head_size = max(get_size_hint(get_extent(self.depth)), get_size_hint(get_extent(self.channel)))
        if head_size <= MAX_HEAD_SIZE // 2:
            writer.min_resident_blocks = 2
        writer.emit_line("wait_for_previous_kernel();")
        with writer.emit_grid_stride_loop(work_item_count, WARPS_PER_BLOCK // self.warps_per_tile) as first_work_item:
            work_item = writer.declare_variable(INT64, f"{first_work_item} + {thread.warp} / {self.warps_per_tile}")
            tile = _QueryTile(self, root_scope, thread, emit_clamp(writer, work_item, work_item_count))
            first_key = f"({tile.split} * {self.warps_per_tile} + {thread.warp} % {self.warps_per_tile}) * {TILE_KEYS}"
            key_step = TILE_KEYS * self.warps_per_tile * self.split_count
            with writer.emit_loop(first_key, tile.key_count, key_step) as key:
                tile.accumulate_key_tile(key)
            tile.merge_and_store(f"{work_item} < {work_item_count}")


class _QueryTile:
    """One warp's online softmax state. Each thread holds 2 of the 16 queries, and 4 keys of each key tile."""

    def __init__(
        self, schedule: FlashAttention, root_scope: CodegenScope, thread: mma.ThreadPosition, work_item: str
    ) -> None:
        writer = root_scope.writer
        self.writer = writer
        self.schedule = schedule
        self.thread = thread
        self.attention = get_attention(schedule.kernel)
        self.score_gemm = get_score_gemm(self.attention)
        queries = self.score_gemm.operands[0]
        self.dtype = queries.dtype
        self.key_count = root_scope.emit_dim(get_extent(schedule.key))
        self.query_count = root_scope.emit_dim(get_extent(schedule.query))
        self.channel_count = get_size_hint(get_extent(schedule.channel))
        self.vector_size = get_channel_vector_size(self.channel_count)

        tiles_per_head = root_scope.emit_dim(ceil_div(get_extent(schedule.query), TILE_ROWS))
        tile = f"{work_item} / {schedule.split_count}"
        self.split = writer.declare_variable(INT64, f"{work_item} % {schedule.split_count}")
        self.head = writer.declare_variable(INT64, f"{tile} / {tiles_per_head}")
        self.first_query = writer.declare_variable(INT64, f"{tile} % {tiles_per_head} * {TILE_ROWS}")
        self.scope = root_scope.create_child({schedule.head: self.head}).hoist_divisions(schedule.kernel)
        rows = emit_fragment_rows(writer, thread, self.first_query, self.query_count)
        self.query_scopes = [
            self.scope.create_child({schedule.query: row}).hoist_divisions(schedule.kernel) for row in rows
        ]
        self.query_registers = [self._load_row(scope, queries) for scope in self.query_scopes]
        self.running_maxima = [writer.declare_variable(FLOAT32, _NEGATIVE_INFINITY) for _ in rows]
        self.denominators = [writer.declare_variable(FLOAT32, "0") for _ in rows]
        self.accumulators = [writer.declare_array(FLOAT32, 4) for _ in range(self.channel_count // TILE_COLUMNS)]

    def accumulate_key_tile(self, first_key: str) -> None:
        writer = self.writer
        key_loop = self.schedule.key
        indices = [f"{first_key} + 2 * {self.thread.quad_lane} + {offset}" for offset in (0, 1, 8, 9)]
        keys = [emit_clamp(writer, index, self.key_count) for index in indices]
        in_bounds = [writer.declare_variable(BOOL, f"{index} < {self.key_count}") for index in indices]
        # `score_scopes` and `is_visible` are indexed by the thread's query, and then by its key.
        score_scopes = [[scope.create_child({key_loop: key}) for key in keys] for scope in self.query_scopes]
        is_visible = [in_bounds, in_bounds]
        load_conditions = in_bounds
        mask = find_mask(self.attention) if self.schedule.skips_masked_keys else None
        if mask:
            is_visible = [_emit_visibility(mask, scopes, in_bounds) for scopes in score_scopes]
            load_conditions = self._skip_masked_tile(is_visible)

        score_fragments = [writer.declare_array(FLOAT32, 4) for _ in range(2)]
        key_rows = emit_fragment_rows(writer, self.thread, first_key, self.key_count)
        key_scopes = [self.scope.create_child({key_loop: row}) for row in key_rows]
        key_registers = [self._load_row(scope, self.score_gemm.operands[1]) for scope in key_scopes]
        values = [self._load_values(key, condition) for key, condition in zip(keys, load_conditions)]
        for fragment, registers in zip(score_fragments, key_registers):
            emit_mma(writer, self.dtype, fragment, self.query_registers[0], self.query_registers[1], registers)

        weights = []
        for row in range(2):
            scores = self._emit_scores(row, score_fragments, score_scopes[row], is_visible[row])
            weights.append(self._update_softmax(row, scores))
        for accumulator, channel_values in zip(self.accumulators, zip(*values)):
            emit_mma(writer, self.dtype, accumulator, weights[0], weights[1], _pack_pairs(channel_values))

    def _emit_scores(
        self, row: int, fragments: Sequence[str], scopes: Sequence[CodegenScope], is_visible: Sequence[str]
    ) -> list[str]:
        """Applies the scale and the mask to the score GEMM's results for the thread's query `row`."""
        scores = []
        for column, scope in enumerate(scopes):
            dot = f"{fragments[column // 2]}[{2 * row + column % 2}]"
            score = scope.create_child({self.score_gemm: dot}).emit_value(self.attention.operands[0])
            scores.append(
                self.writer.declare_variable(FLOAT32, f"{is_visible[column]} ? {score} : {_NEGATIVE_INFINITY}")
            )
        return scores

    def _skip_masked_tile(self, is_visible: Sequence[Sequence[str]]) -> list[str]:
        """Skips a fully masked key tile. Returns, for each of the thread's keys, whether any query attends to it."""
        writer = self.writer
        flags = (f"({top} || {bottom}) << {index}" for index, (top, bottom) in enumerate(zip(*is_visible)))
        bits = writer.declare_c_variable("unsigned", f"({' | '.join(flags)}) << 4 * {self.thread.quad_lane}")
        for lane_mask in (1, 2, 4, 8, 16):
            writer.emit_line(f"{bits} |= __shfl_xor_sync(0xffffffff, {bits}, {lane_mask});")
        writer.emit_line(f"if (!{bits}) continue;")
        return [f"({bits} >> (4 * {self.thread.quad_lane} + {index}) & 1)" for index in range(4)]

    def _load_row(self, scope: CodegenScope, operand: Value) -> list[str]:
        assert isinstance(operand, Load)
        depth = get_size_hint(get_extent(self.schedule.depth))
        size = get_depth_vector_size(depth)
        registers = []
        for start in range(0, depth, 4 * size):
            address = scope.create_child(
                {self.schedule.depth: f"({start} + {self.thread.quad_lane} * {size})"}
            ).get_address(operand)
            registers += load_vector(self.writer, "unsigned", size // 2, address)
        return registers

    def _load_values(self, key: str, condition: str) -> list[str]:
        """Returns one element for each accumulator. Column `quad` of a vector's j-th accumulator is its channel j."""
        operand = self.attention.operands[1]
        size = self.vector_size
        assert isinstance(operand, Load)
        elements = []
        for start in range(0, self.channel_count, TILE_COLUMNS * size):
            scope = self.scope.create_child(
                {self.schedule.key: key, self.schedule.channel: f"({start} + {self.thread.quad} * {size})"}
            )
            elements += load_vector(self.writer, "unsigned short", size, scope.get_address(operand), condition)
        return elements

    def _update_softmax(self, row: int, scores: Sequence[str]) -> list[str]:
        """Updates the online softmax of query `row`. Returns the four weights, packed in two registers."""
        writer = self.writer
        running_max = self.running_maxima[row]
        denominator = self.denominators[row]
        new_max = writer.declare_variable(FLOAT32, running_max)
        for score in scores:
            softmax.emit_score_check(writer, FLOAT32, score, denominator)
            writer.emit_line(f"{new_max} = fmaxf({new_max}, {score});")
        for lane_mask in (1, 2):
            writer.emit_line(f"{new_max} = fmaxf({new_max}, __shfl_xor_sync(0xffffffff, {new_max}, {lane_mask}));")
        shift = self._emit_shift(new_max)
        rescale = writer.declare_variable(FLOAT32, f"__expf({running_max} - {shift})")
        weights = [writer.declare_variable(FLOAT32, f"__expf({score} - {shift})") for score in scores]
        writer.emit_line(f"{running_max} = {new_max};")
        writer.emit_line(f"{denominator} = fmaf({denominator}, {rescale}, {' + '.join(weights)});")
        for accumulator in self.accumulators:
            writer.emit_line(f"{accumulator}[{2 * row}] *= {rescale}; {accumulator}[{2 * row + 1}] *= {rescale};")
        rounded_weights = [format_cast(weight, FLOAT32, self.dtype) for weight in weights]
        return [writer.declare_c_variable("unsigned", pair) for pair in _pack_pairs(rounded_weights)]

    def _emit_shift(self, maximum: str) -> str:
        """Emits the value to subtract from scores: 0 if all are masked, so that their weights are 0 and not NaN."""
        return self.writer.declare_variable(FLOAT32, f"{maximum} == {_NEGATIVE_INFINITY} ? 0 : {maximum}")

    def merge_and_store(self, in_bounds: str) -> None:
        """Sums the accumulators of the tile's warps through shared memory, one range of channels at a time."""
        writer = self.writer
        warp_count = self.schedule.warps_per_tile
        thread_count = warp_count * WARP_SIZE
        first_warp = writer.declare_variable(INT64, f"{self.thread.warp} / {warp_count} * {warp_count}")
        statistics, rescales = self._merge_statistics(first_warp)
        width = TILE_COLUMNS * self.vector_size
        pitch = width + 1  # An odd pitch avoids bank conflicts.
        staging = writer.declare_array(FLOAT32, WARPS_PER_BLOCK * TILE_ROWS * pitch, shared=True)
        for first_channel in range(0, self.channel_count, width):
            if first_channel:
                writer.emit_line("__syncthreads();")
            self._stage_accumulators(staging, pitch, first_channel, rescales)
            writer.emit_line("__syncthreads();")
            with writer.emit_loop(f"threadIdx.x % {thread_count}", TILE_ROWS * width, thread_count) as index:
                row = writer.declare_variable(INT64, f"{first_warp} * {TILE_ROWS} + {index} / {width}")
                query = writer.declare_variable(INT64, f"{self.first_query} + {index} / {width}")
                warp_sums = [
                    f"{staging}[({row} + {warp * TILE_ROWS}) * {pitch} + {index} % {width}]"
                    for warp in range(warp_count)
                ]
                with writer.emit_block(f"if ({in_bounds} && {query} < {self.query_count})"):
                    weighted_sum = writer.declare_variable(FLOAT32, " + ".join(warp_sums))
                    channel = writer.declare_variable(INT64, f"{first_channel} + {index} % {width}")
                    maximum = f"{statistics}[2 * {row}]"
                    denominator = f"{statistics}[2 * {row} + 1]"
                    self._store_element(query, channel, weighted_sum, maximum, denominator)

    def _stage_accumulators(self, staging: str, pitch: int, first_channel: int, rescales: Sequence[str]) -> None:
        """Writes the rescaled accumulators of one range of channels to the shared array `staging`."""
        thread = self.thread
        first_accumulator = first_channel // TILE_COLUMNS
        for element in range(self.vector_size):
            accumulator = self.accumulators[first_accumulator + element]
            for index in range(4):
                row = f"{thread.warp} * {TILE_ROWS} + {thread.quad} + {index // 2 * 8}"
                channel = f"(2 * {thread.quad_lane} + {index % 2}) * {self.vector_size} + {element}"
                value = f"{accumulator}[{index}] * {rescales[index // 2]}"
                self.writer.emit_line(f"{staging}[({row}) * {pitch} + {channel}] = {value};")

    def _merge_statistics(self, first_warp: str) -> tuple[str, list[str]]:
        """Returns the shared array of each row's (maximum, denominator), and the rescales of the thread's two rows."""
        writer = self.writer
        thread = self.thread
        per_warp = writer.declare_array(FLOAT32, 2 * WARPS_PER_BLOCK * TILE_ROWS, shared=True)
        merged = writer.declare_array(FLOAT32, 2 * WARPS_PER_BLOCK * TILE_ROWS, shared=True)

        def declare_slot(warp: str, row_offset: int) -> str:
            return writer.declare_variable(INT64, f"2 * ({warp} * {TILE_ROWS} + {thread.quad} + {row_offset})")

        def store_statistics(array: str, slot: str, maximum: str, denominator: str) -> None:
            stores = f"{array}[{slot}] = {maximum}; {array}[{slot} + 1] = {denominator};"
            writer.emit_line(f"if ({thread.quad_lane} == 0) {{ {stores} }}")

        slots = [declare_slot(thread.warp, row_offset) for row_offset in FRAGMENT_ROW_OFFSETS]
        for slot, warp_max, denominator in zip(slots, self.running_maxima, self.denominators):
            for lane_mask in (1, 2):
                writer.emit_line(f"{denominator} += __shfl_xor_sync(0xffffffff, {denominator}, {lane_mask});")
            store_statistics(per_warp, slot, warp_max, denominator)
        # This barrier also ends the previous tile's reads of all shared arrays except `per_warp`.
        writer.emit_line("__syncthreads();")
        rescales = []
        for row_offset, slot, warp_max in zip(FRAGMENT_ROW_OFFSETS, slots, self.running_maxima):
            first_slot = declare_slot(first_warp, row_offset)
            warp_slots = [f"{first_slot} + {2 * warp * TILE_ROWS}" for warp in range(self.schedule.warps_per_tile)]
            maximum = writer.declare_variable(FLOAT32, _NEGATIVE_INFINITY)
            for warp_slot in warp_slots:
                writer.emit_line(f"{maximum} = fmaxf({maximum}, {per_warp}[{warp_slot}]);")
            shift = self._emit_shift(maximum)
            addends = [f"{per_warp}[{index} + 1] * __expf({per_warp}[{index}] - {shift})" for index in warp_slots]
            store_statistics(merged, slot, maximum, " + ".join(addends))
            rescales.append(writer.declare_variable(FLOAT32, f"__expf({warp_max} - {shift})"))
        return merged, rescales

    def _store_element(self, query: str, channel: str, weighted_sum: str, maximum: str, denominator: str) -> None:
        writer = self.writer
        schedule = self.schedule
        if schedule.partials is None:
            result = softmax.emit_normalization(writer, self.attention, self.key_count, weighted_sum, denominator)
            scope = self.scope.create_child({schedule.query: query, schedule.channel: channel, self.attention: result})
            scope.emit_store(schedule.kernel)
            return
        row_index = f"({self.head} * {self.query_count} + {query}) * {schedule.split_count} + {self.split}"
        row_size = self.channel_count + STATISTICS_SIZE
        row = writer.declare_c_variable("float*", f"{writer.buffers[schedule.partials]} + ({row_index}) * {row_size}")
        writer.emit_line(f"{row}[{channel}] = {weighted_sum};")
        statistic = f"{channel} ? {denominator} : {maximum}"
        writer.emit_line(f"if ({channel} < 2) {row}[{self.channel_count} + {channel}] = {statistic};")


def _pack_pairs(elements: Sequence[str]) -> list[str]:
    return [f"((unsigned){low} | (unsigned){high} << 16)" for low, high in zip(elements[::2], elements[1::2])]


def _emit_visibility(mask: Value, scopes: Sequence[CodegenScope], in_bounds: Sequence[str]) -> list[str]:
    """Returns, for each key, the condition that it is in bounds and not masked."""
    return [
        f"({condition} && {scope.emit_value(mask)} != {_NEGATIVE_INFINITY})"
        for condition, scope in zip(in_bounds, scopes)
    ]
