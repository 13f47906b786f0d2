"""The order of the stages from a partition to the loop IR."""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt.dims import get_unbacked_symbols, product
from tenonrt.plugin import Partition
from tenonrt_loops.fusion import FusionPlan
from tenonrt_loops.instrumentation import PassInstrumentation
from tenonrt_loops.ir.extern import ExternPredicate, KeyRangeParams
from tenonrt_loops.ir.loop_ir import Program
from tenonrt_loops.ir.tensor_ir import (
    IN_MEMORY_TYPES,
    Concat,
    ExternCall,
    ResizableStorage,
    StateLoad,
    Tensor,
    View,
    strip_reshapes,
)
from tenonrt_loops.lowering import lower_to_loops
from tenonrt_loops.passes.attention_fusion import fuse_attention
from tenonrt_loops.passes.dead_rows import skip_dead_rows
from tenonrt_loops.passes.low_precision import LowPrecisionSupport, narrow_gemm_operands
from tenonrt_loops.passes.rounding_elimination import eliminate_roundings
from tenonrt_loops.passes.size_checks import add_size_checks
from tenonrt_loops.passes.slice_pushdown import push_down_slices
from tenonrt_loops.tracing.tracer import trace_partition


def lower_partition(
    partition: Partition,
    supports_extern: ExternPredicate | None,
    low_precision: LowPrecisionSupport | None = None,
    *,
    simple: bool = False,
    instrumentation: PassInstrumentation | None = None,
) -> Program:
    """A `simple` program has no fused attention and no narrowed operands, so a plain loop nest can run each kernel."""
    instrumentation = instrumentation or PassInstrumentation()
    outputs = trace_partition(partition, supports_extern)
    instrumentation.record_tensor_ir("traced", outputs)

    outputs = _copy_aliased_outputs(eliminate_roundings(outputs))
    instrumentation.record_tensor_ir("rounding-elimination", outputs)
    add_size_checks(outputs)

    if not simple:
        push_down_slices(outputs)
        instrumentation.record_tensor_ir("slice-pushdown", outputs)
        fuse_attention(outputs)
        instrumentation.record_tensor_ir("attention-fusion", outputs)
        narrow_gemm_operands(outputs, low_precision or LowPrecisionSupport())
        instrumentation.record_tensor_ir("low-precision", outputs)
        if supports_extern and supports_extern(KeyRangeParams()) and skip_dead_rows(outputs):
            instrumentation.record_tensor_ir("dead-rows", outputs)

    program = lower_to_loops(FusionPlan(outputs))
    instrumentation.record_loop_ir("lowered", program)
    return program


def _copy_aliased_outputs(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Gives each output its own buffer: an input, a constant or a repeated output is copied by an identity view."""
    unaliased: dict[Tensor, None] = {}
    output_storages: set[Tensor] = set()
    for output in outputs:
        source = strip_reshapes(output)
        if isinstance(source, StateLoad) and _has_fixed_size(source) and source.storage not in output_storages:
            output_storages.add(source.storage)
            unaliased[source] = None  # The branches or iterations write straight to the output.
            continue
        if isinstance(source, Concat | ExternCall):
            output = source  # It is materialized anyway, and a row-major buffer of it is the reshaped output.
        if isinstance(output, IN_MEMORY_TYPES) or output in unaliased:
            output = View(output.shape, output.dtype, (output,), map_index=lambda index: index)
        unaliased[output] = None
    return list(unaliased)


def _has_fixed_size(load: StateLoad) -> bool:
    """Whether `load` reads all of a storage whose size is known before the run."""
    storage = load.storage
    is_whole = not isinstance(storage, ResizableStorage) and product(load.shape) == product(storage.shape)
    return is_whole and not get_unbacked_symbols(*load.shape)
