"""A stable argsort: a radix sort, from the least significant digit."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT64, UINT8, Val
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel

_DIGIT_BITS = 8
_RADIX = 1 << _DIGIT_BITS
_MAX_DIGIT_COUNT = 64 // _DIGIT_BITS
_WORK_PER_KEY = 100


@dataclass(eq=False, repr=False)
class Argsort:
    """It sorts `key - minimum`, so that keys in a small range take few passes."""

    keys: Buffer
    result: Buffer
    spare_order: Buffer
    """The passes alternate between this and `result`."""
    digits: Buffer
    """Those of one pass, so that each key is read once even if another thread changes a feed."""
    length: Dim

    @property
    def work(self) -> Dim:
        return _WORK_PER_KEY * self.length

    def emit(self, builder: KernelBuilder) -> None:
        with builder.single_chunk():
            length = LoopScope(builder).emit_dim(self.length)
            with builder.emit_if(length.eq(0)):
                builder.emit_return(0)
            minimum, pass_count = self._emit_key_range(builder, length)
            result_address = builder.buffers[self.result].to_address()
            spare_address = builder.buffers[self.spare_order].to_address()

            def get_order(remaining_pass_count: Val) -> Pointer:
                return Pointer.from_address(
                    (remaining_pass_count & 1).eq(0).select(result_address, spare_address), INT64
                )

            identity = get_order(pass_count)
            with builder.loop(0, length) as index:
                identity[index] = index
            with builder.loop(0, pass_count) as pass_index:
                source = get_order(pass_count - pass_index)
                target = get_order(pass_count - pass_index - 1)
                self._emit_pass(builder, source, target, length, minimum, pass_index * _DIGIT_BITS)

    def _emit_key_range(self, builder: KernelBuilder, length: Val) -> tuple[Val, Val]:
        """The smallest key, and the digits in its difference from the largest."""
        keys = builder.buffers[self.keys]
        minimum = builder.variable(keys[0])
        maximum = builder.variable(keys[0])
        with builder.loop(1, length) as index:
            minimum.set(minimum.get().min(keys[index]))
            maximum.set(maximum.get().max(keys[index]))
        key_range = maximum.get() - minimum.get()  # If it wraps around to a negative number, every digit is needed.
        digit_count = builder.constant(0)
        for digit in range(_MAX_DIGIT_COUNT):
            digit_count += (key_range >> digit * _DIGIT_BITS).ne(0).to(INT64)
        return minimum.get(), digit_count

    def _emit_pass(
        self, builder: KernelBuilder, source: Pointer, target: Pointer, length: Val, minimum: Val, shift: Val
    ) -> None:
        """A counting sort of the indices in `source`, by the digit at bit `shift`."""
        keys = builder.buffers[self.keys]
        digits = builder.buffers[self.digits]
        offsets = builder.allocate_scratch(INT64, _RADIX)
        with builder.loop(0, _RADIX) as digit:
            offsets[digit] = 0
        with builder.loop(0, length) as index:
            digit = ((keys[source[index]] - minimum) >> shift) & (_RADIX - 1)
            digits[index] = digit
            offsets[digit] += 1
        next_offset = builder.variable(0)
        with builder.loop(0, _RADIX) as digit:
            key_count = offsets[digit]
            offsets[digit] = next_offset.get()
            next_offset.set(next_offset.get() + key_count)
        with builder.loop(0, length) as index:
            digit = digits[index].to(INT64)
            offset = offsets[digit]
            target[offset] = source[index]
            offsets[digit] = offset + 1


def schedule_argsort(kernel: ExternKernel) -> Argsort:
    (keys,) = kernel.inputs
    ((length,),) = kernel.input_shapes
    return Argsort(keys, kernel.buffer, Buffer(INT64, length), Buffer(UINT8, length), length)
