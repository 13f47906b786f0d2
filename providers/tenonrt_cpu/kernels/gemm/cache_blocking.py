"""The block sizes that keep a GEMM's operands in cache."""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt.dims import Symbol
from tenonrt_cpu.cache_sizes import get_target_cache_sizes
from tenonrt_cpu.kernels.gemm.microkernel import RegisterTile
from tenonrt_loops.ir.indexing import get_extent, get_size_hint, get_trip_count
from tenonrt_loops.ir.loop_ir import Load

_MIN_K_BLOCK_TERMS = 128
"""A shorter block would not amortize the loads and stores of its sums."""
_L2_K_BLOCK_TERMS = 192
"""For panels so wide that no such block fits in L1."""
_MIN_MC_TILES = 8
_MAX_MC_TILES = 32
_MAX_KC_CANDIDATES = 256
_MAX_SINGLE_BLOCK_RATIO = 1.125  # A slightly larger block costs less than a second pass over the sums.


def compute_max_k_block_terms(b_row_bytes: int) -> int:
    """The most terms of a k block, if one row of a panel of B has `b_row_bytes`."""
    block_bytes = get_target_cache_sizes().l1_bytes * 3 // 4  # A `kc` × `nr` block of B stays in L1.
    term_count = block_bytes // b_row_bytes
    return term_count if term_count >= _MIN_K_BLOCK_TERMS else _L2_K_BLOCK_TERMS


def compute_mc_tiles(a_tile_bytes: int) -> int:
    """The row tiles in a block of A, if each reads `a_tile_bytes`."""
    block_bytes = get_target_cache_sizes().l2_bytes * 3 // 8  # An `mc` × `k` block of A stays in L2.
    return min(max(block_bytes // max(a_tile_bytes, 1), _MIN_MC_TILES), _MAX_MC_TILES)


def compute_max_resident_bytes() -> int:
    """The largest matrix that is likely to be still in L2 when it is next used."""
    return get_target_cache_sizes().l2_bytes // 2


def select_k_blocking(k_loops: Sequence[Symbol], max_block_terms: int) -> tuple[int, int]:
    """The position in `k_loops` of the loop to divide, and its `kc`. A `kc` that divides its extent is preferred."""
    term_count = get_trip_count(k_loops)
    if isinstance(term_count, int) and max_block_terms < term_count <= max_block_terms * _MAX_SINGLE_BLOCK_RATIO:
        max_block_terms = term_count
    position = len(k_loops) - 1
    max_kc = max_block_terms
    extent = get_extent(k_loops[position])
    while position > 0 and isinstance(extent, int) and extent <= max_kc:
        max_kc //= extent
        position -= 1
        extent = get_extent(k_loops[position])
    if not isinstance(extent, int):
        return position, max_kc
    min_block_count = -(-extent // max_kc)
    candidates = range(min_block_count, 2 * min_block_count)[:_MAX_KC_CANDIDATES]
    block_count = next((count for count in candidates if extent % count == 0), min_block_count)
    return position, -(-extent // block_count)


def select_mc_tiles(a: Load, row_loops: Sequence[Symbol], k_loops: Sequence[Symbol], tile: RegisterTile) -> int:
    """The rows of a convolution overlap, so a row's footprint is at most its share of A's buffer."""
    row_count = get_size_hint(get_trip_count(row_loops))
    buffer_share = get_size_hint(a.buffer.size) // max(row_count * tile.k_group, 1)
    row_footprint = min(get_size_hint(get_trip_count(k_loops)), buffer_share)
    tile_bytes = row_footprint * tile.dtype.itemsize * tile.mr
    return compute_mc_tiles(tile_bytes)
