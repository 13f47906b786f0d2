"""A GEMM has a microkernel for each tile that it can meet, and no other."""

import pytest

from tenonrt.dims import Symbol
from tenonrt_cpu.kernels.gemm.tile_heights import select_height_ranges
from tests.support.compiler import assert_matches_reference, build_model, generate_floats

N = Symbol("n")


@pytest.mark.parametrize("mr", range(1, 15))
def test_the_ranges_cover_every_tile(mr):
    for multiple in range(1, 60):
        ranges = select_height_ranges(mr, multiple * N)
        covered_heights = [height for heights in ranges for height in heights]
        assert covered_heights == sorted(set(covered_heights))
        for row_count in range(multiple, 400, multiple):
            tile_count = -(-row_count // mr)
            tile_heights = {len(range(tile, row_count, tile_count)) for tile in range(tile_count)}
            assert tile_heights.issubset(covered_heights)


@pytest.mark.parametrize(
    ("row_count", "expected_heights"),
    [(None, [1, 2, 4, 5, 6]), (N, [1, 2, 4, 5, 6]), (49 * N + 1, [1, 2, 4, 5, 6]), (49 * N, [5, 6]), (7, [3, 4])],
    ids=str,
)
def test_unreachable_heights_get_no_microkernel(row_count, expected_heights):
    assert [heights[-1] for heights in select_height_ranges(6, row_count)] == expected_heights


@pytest.mark.parametrize("multiple", [3, 7, 49])
def test_rows_that_are_a_multiple_of_a_constant(multiple):
    model = build_model(f"(float[n, {multiple}, 20] x) => (y) {{ y = MatMul(x, w) }}", w=(20, 70))
    assert_matches_reference(model, [{"x": generate_floats(count, multiple, 20)} for count in range(7)])
