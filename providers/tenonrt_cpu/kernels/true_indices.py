"""Lists the indices of the true elements of a mask."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_loops.ir.extern import TrueIndicesParams
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel

_BLOCK_SIZE = 64
"""The elements whose bits fill one int64."""


@dataclass(eq=False, repr=False)
class TrueIndices:
    """It writes at most `count` indices, even if another thread changes a mask that is a feed."""

    mask: Buffer
    result: Buffer
    length: Dim
    count: Dim

    @property
    def work(self) -> Dim:
        return self.length + self.count

    def emit(self, builder: KernelBuilder) -> None:
        with builder.single_chunk():
            root = LoopScope(builder)
            length = root.emit_dim(self.length)
            count = root.emit_dim(self.count)
            mask = builder.buffers[self.mask]
            result = builder.buffers[self.result]
            written_count = builder.variable(0)
            whole_length = length & -_BLOCK_SIZE
            with builder.loop(0, whole_length, _BLOCK_SIZE) as first:
                bits = (mask + first).load(_BLOCK_SIZE).to_bitmask()
                start = written_count.get()
                stop = (start + bits.call_intrinsic("ctpop")).min(count)
                remaining_bits = builder.variable(bits)
                with builder.loop(start, stop) as result_index:
                    result[result_index] = first + remaining_bits.get().count_trailing_zeros()
                    remaining_bits.set(remaining_bits.get() & (remaining_bits.get() - 1))
                written_count.set(stop)
            with builder.loop(whole_length, length) as index, builder.emit_if(written_count.get() < count):
                result[written_count.get()] = index  # It is overwritten unless the element is true.
                written_count.set(written_count.get() + mask[index].to(index.dtype))


def schedule_true_indices(kernel: ExternKernel) -> TrueIndices:
    (mask,) = kernel.inputs
    ((length,),) = kernel.input_shapes
    return TrueIndices(mask, kernel.buffer, length, kernel.get_params(TrueIndicesParams).count)
