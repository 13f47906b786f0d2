"""The workspace regions of temporaries, and their offsets."""

from tenonrt.dims import Symbol
from tenonrt_loops.analysis.memory_planning import assign_regions, list_byte_sizes
from tenonrt_loops.ir.dtypes import FLOAT32
from tenonrt_loops.ir.loop_ir import Buffer
from tenonrt_loops.workspace import WorkspacePlan, compute_region_offsets


def test_only_temporaries_that_are_never_live_together_share_a_region():
    n = Symbol("n")
    first, second, third = (Buffer(FLOAT32, size) for size in (n, 10, 100))
    regions = assign_regions([[first], [first, second], [second, third]])
    assert regions == [[first, third], [second]]
    plan = WorkspacePlan(list(map(list_byte_sizes, regions)))
    assert plan.compute_region_sizes({n: 3}) == [400, 40]
    assert plan.compute_region_sizes({n: 300}) == [1200, 40]


def test_offsets_are_aligned_and_end_with_the_total_size():
    assert compute_region_offsets([1, 0, 64, 65], 64) == [0, 64, 64, 128, 256]
