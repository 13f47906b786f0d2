"""The index arithmetic of reshapes."""

import random

import numpy as np
import pytest

from tenonrt.dims import Symbol, substitute
from tenonrt_loops.ir.indexing import compute_dense_strides, compute_offset, map_reshape_index


def generate_shape(rng, factors):
    """A random shape whose element count is the product of `factors`."""
    shape = [1] * rng.randint(1, 4)
    for factor in factors:
        shape[rng.randrange(len(shape))] *= factor
    return tuple(shape)


@pytest.mark.parametrize("seed", range(60))
def test_a_reshape_matches_numpy_and_leaves_no_division_in_the_offset(seed):
    rng = random.Random(seed)
    symbol_values = {Symbol("n"): 3, Symbol("m"): 2}
    old_shape = generate_shape(rng, [2, 2, 3, *symbol_values])
    new_shape = generate_shape(rng, [2, 2, 3, *symbol_values])
    new_index = tuple(0 if size == 1 else Symbol(f"i{axis}", size) for axis, size in enumerate(new_shape))
    old_index = map_reshape_index(new_index, old_shape, new_shape)
    old_offset = compute_offset(old_index, compute_dense_strides(old_shape))
    assert old_offset == compute_offset(new_index, compute_dense_strides(new_shape))

    old_sizes = [substitute(size, symbol_values) for size in old_shape]
    new_sizes = [substitute(size, symbol_values) for size in new_shape]
    for flat_index, coordinates in enumerate(np.ndindex(*new_sizes)):
        values = symbol_values | {loop: coordinate for loop, coordinate in zip(new_index, coordinates) if loop != 0}
        actual = tuple(substitute(coordinate, values) for coordinate in old_index)
        assert actual == np.unravel_index(flat_index, old_sizes)
