"""The target-independent half of a compiler: it lowers a partition to fused loop kernels, for any provider.

`pipeline.lower_partition` runs the stages in order:

    nodes -> `tracing` -> tensor IR -> `passes` -> `fusion` -> `lowering` -> loop IR

`ir` defines both IRs, with their printers and verifiers. `analysis` holds what providers ask about the loop IR.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tenonrt.plugin import add_lazy_exports

if TYPE_CHECKING:
    from tenonrt_loops.compile_errors import report_generator_failures
    from tenonrt_loops.instrumentation import PassInstrumentation, SessionInstrumentation
    from tenonrt_loops.ir.loop_ir import Program
    from tenonrt_loops.passes.low_precision import LowPrecisionSupport
    from tenonrt_loops.pipeline import lower_partition
    from tenonrt_loops.tracing.tracer import find_unsupported_reason

# A cached plan needs some of this package's data classes, but not the compiler.
add_lazy_exports(
    __name__,
    {
        "tenonrt_loops.compile_errors": "report_generator_failures",
        "tenonrt_loops.instrumentation": "PassInstrumentation SessionInstrumentation",
        "tenonrt_loops.ir.loop_ir": "Program",
        "tenonrt_loops.passes.low_precision": "LowPrecisionSupport",
        "tenonrt_loops.pipeline": "lower_partition",
        "tenonrt_loops.tracing.tracer": "find_unsupported_reason",
    },
)

__all__ = [
    "LowPrecisionSupport",
    "PassInstrumentation",
    "Program",
    "SessionInstrumentation",
    "find_unsupported_reason",
    "lower_partition",
    "report_generator_failures",
]
