"""The source text of one CUDA kernel, and its calling convention.

A kernel's arguments, each of 64 bits, are its buffers, its sizes, an ID for each runtime check, a block count and a
group size for each schedule, and `status`. A negative buffer, size or status is indirect: its value is stored at the
negated address. One CUDA graph can therefore serve runs that differ in those arguments. Weights are never indirect.

`group_size` consecutive threads share one row; it is a power of two. The first check that fails records its ID and two
operands through `status`, and the kernel continues with a safe value.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from tenonrt.dims import Dim
from tenonrt.plugin import DType
from tenonrt_cuda.codegen.expressions import format_vector_type, get_c_type
from tenonrt_cuda.codegen.intrinsics import PRELUDE, PTX_WRAPPERS
from tenonrt_loops.analysis.kernel_key import KernelKey
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel

ENTRY_POINT = "tenonrt_kernel"
BLOCK_SIZE = 256
WARP_SIZE = 32

CACHE_LINE_BYTES = 128
VECTOR_BYTES = 16
"""The size of the widest load. Every buffer argument is aligned to it."""


class Grid(NamedTuple):
    block_count: int
    group_size: int = 1


class KernelSchedule(Protocol):
    """A code generator for one loop IR kernel. The code is correct for any grid with at least one block."""

    @property
    def kernel(self) -> Kernel | ExternKernel: ...

    def get_extents(self) -> list[Dim]:
        """Returns the dims whose values `choose_grid` receives."""

    def choose_grid(self, extents: Sequence[int]) -> Grid:
        """Returns zero blocks for empty work. The result may depend only on `extents` and the `KernelKey`."""

    def emit(self, writer: KernelWriter) -> None: ...


def get_prefetch_line_count(buffer: Buffer) -> int | None:
    """Returns the number of cache lines to prefetch: None unless `buffer` is a weight, and 0 for a large weight."""
    if buffer.weight is None:
        return None
    assert isinstance(buffer.size, int)
    line_count = -(-buffer.size * buffer.dtype.itemsize // CACHE_LINE_BYTES)
    return line_count if line_count <= BLOCK_SIZE else 0


def generate_source(schedules: Sequence[KernelSchedule], kernel_key: KernelKey) -> str:
    """`schedules` must be independent. They share one launch, in which each has its own range of blocks."""
    writer = KernelWriter(kernel_key, len(schedules))
    writer.emit_line("i64 block_index = blockIdx.x;")
    for index, schedule in enumerate(schedules):
        with writer.emit_block(f"if (block_index < block_count{index})" if len(schedules) > 1 else ""):
            writer.emit_line(f"const i64 block_count = block_count{index}, launch_group_size = group_size{index};")
            schedule.emit(writer)
            writer.emit_line("return;")
        writer.emit_line(f"block_index -= block_count{index};")
    return writer.get_source()


class KernelWriter:
    """Accumulates a kernel's lines. `buffers`, `sizes` and `checks` give the C name of each parameter."""

    def __init__(self, kernel_key: KernelKey, schedule_count: int) -> None:
        self.buffers = {buffer: f"buffer{index}" for buffer, index in kernel_key.buffers.items()}
        self.sizes = {symbol: f"size{index}" for symbol, index in kernel_key.sizes.items()}
        self.checks = {check: f"check{index}" for check, index in kernel_key.checks.items()}
        self.min_resident_blocks = 0
        """Blocks per multiprocessor, which sets a thread's register budget. With 0 the compiler chooses."""
        self._lines: list[str] = []
        self._indent_level = 1
        self._names = (f"v{index}" for index in itertools.count())
        self._parameters = [self._declare_buffer(buffer, name) for buffer, name in self.buffers.items()]
        self._parameters += [f"i64 {name}" for name in (*self.sizes.values(), *self.checks.values())]
        self._parameters += [f"i64 block_count{index}, i64 group_size{index}" for index in range(schedule_count)]
        for name in self.sizes.values():
            self.emit_line(f"{name} = resolve_argument({name});")
        self.emit_line("i64* status = (i64*)to_pointer(resolve_argument(status_argument));")

    def _declare_buffer(self, buffer: Buffer, name: str) -> str:
        """Returns the parameter. Only weights are `__restrict__`: such loads may precede `wait_for_previous_kernel`."""
        element_type = get_c_type(buffer.dtype)
        line_count = get_prefetch_line_count(buffer)
        if line_count is None:
            self.emit_line(f"{element_type}* {name} = ({element_type}*)to_pointer(resolve_argument({name}_argument));")
            return f"i64 {name}_argument"
        if line_count:
            address = f"(const char*){name} + threadIdx.x * {CACHE_LINE_BYTES}"
            self.emit_line(f"if (blockIdx.x == 0 && threadIdx.x < {line_count}) prefetch({address});")
        return f"const {element_type}* __restrict__ {name}"

    def get_source(self) -> str:
        parameters = ", ".join([*self._parameters, "i64 status_argument"])
        bounds = f"__launch_bounds__({BLOCK_SIZE}, {self.min_resident_blocks})"
        header = f'extern "C" __global__ void {bounds} {ENTRY_POINT}({parameters}) {{'
        return "\n".join([PTX_WRAPPERS, PRELUDE, header, *self._lines, "}", ""])

    def emit_line(self, text: str) -> None:
        self._lines.append("  " * self._indent_level + text)

    def declare_c_variable(self, type_name: str, expression: str) -> str:
        """Declares a variable that is initialized with `expression`, and returns its name."""
        name = next(self._names)
        self.emit_line(f"{type_name} {name} = {expression};")
        return name

    def declare_variable(self, dtype: DType, expression: str) -> str:
        return self.declare_c_variable(get_c_type(dtype), expression)

    def declare_array(self, dtype: DType, count: int, *, shared: bool = False) -> str:
        """Declares a zeroed thread-local array, or an uninitialized array in shared memory, and returns its name."""
        name = next(self._names)
        declaration = f"{get_c_type(dtype)} {name}[{count}]"
        self.emit_line(f"__shared__ {declaration};" if shared else f"{declaration} = {{}};")
        return name

    def emit_vector_load(self, element_type: str, lane_count: Dim, address: str, condition: str) -> str:
        """Declares a vector that is loaded from `address` if `condition` holds, and is zero otherwise."""
        vector_type = format_vector_type(element_type, lane_count)
        vector = self.declare_c_variable(vector_type, "{}")
        self.emit_line(f"if ({condition}) {vector} = *(const {vector_type}*){address};")
        return vector

    @contextmanager
    def emit_block(self, header: str) -> Iterator[None]:
        self.emit_line(f"{header} {{")
        self._indent_level += 1
        yield
        self._indent_level -= 1
        self.emit_line("}")

    @contextmanager
    def emit_grid_stride_loop(self, count: str, per_block: str | int = 1) -> Iterator[str]:
        """Loops over this block's share of `count`, usually once, so unrolling would only add a division."""
        self.emit_line("#pragma unroll 1")
        with self.emit_loop(f"block_index * ({per_block})", count, f"block_count * ({per_block})") as first:
            yield first

    @contextmanager
    def emit_loop(
        self, start: str | int, stop: str | int, step: str | int = 1, *, unrolled: bool = False, index: str = ""
    ) -> Iterator[str]:
        index = index or next(self._names)
        if unrolled:
            self.emit_line("#pragma unroll")
        with self.emit_block(f"for (i64 {index} = {start}; {index} < {stop}; {index} += {step})"):
            yield index
