"""The use counts that tell a fusion pass whether a buffer is private to the kernels that it fuses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel


def count_buffer_uses(kernels: Iterable[Kernel | ExternKernel], outputs: Iterable[Buffer] = ()) -> Counter[Buffer]:
    """Each of `kernels` that reads or writes a buffer is one use of it, and so is each occurrence in `outputs`."""
    use_counts = Counter(outputs)
    for kernel in kernels:
        use_counts.update({kernel.buffer, *kernel.get_read_buffers()})
    return use_counts
