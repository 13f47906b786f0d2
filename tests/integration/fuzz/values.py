"""Boundary values: numbers, strings and arrays."""

import math

import numpy as np

HUGE = [2**49 + 1, 2**61, 2**62, 2**63 - 1, -(2**62), -(2**63)]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 1e-40, 1e18, -1e18, 3e38, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "NONE", "\0", "é\U0001f600", "%s{0}{", "'\"\\\n", "../x", "a" * 300, "-1", "(", "...ij->"]
DTYPES = [np.dtype(name) for name in "float32 float64 float16 int64 int32 int8 uint8 uint64 bool object".split()]


def draw_integer(rng, near=0):
    """Large feasible sizes are rare, because they are only slow."""
    kinds = [near - 1, near + 1, -near, 2 * near, rng.randint(-3, 9), 0, -1, 257, rng.choice(HUGE), 2**31, 2**32]
    return max(-(2**63), min(rng.choices(kinds, [20, 20, 5, 5, 25, 15, 10, 2, 20, 1, 1])[0], 2**63 - 1))


def insert_boundary_value(rng, x):
    """One element is changed, or sometimes all."""
    x = np.array(x)
    if x.size:
        index = slice(None) if rng.random() < 0.2 else rng.randrange(x.size)
        x.reshape(-1)[index] = _draw_element(rng, x.dtype, x.flat[0])
    return x


def _draw_element(rng, dtype, near):
    if dtype.hasobject:
        return rng.choice(TEXTS)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return max(limits.min, min(draw_integer(rng, int(near)), limits.max))
    return np.float32(rng.choice(FLOATS)).astype(dtype)


def resize_axis(rng, x):
    shape = list(x.shape) or [1]
    axis = rng.randrange(len(shape))
    shape[axis] = rng.choice([0, 1, 2, 17, shape[axis] + 1, max(shape[axis] - 1, 0), 2 * shape[axis]])
    return draw_array(x, shape)


def change_rank(rng, x):
    return draw_array(x, rng.choice([x.shape[1:], x.shape[:-1], (1, *x.shape), (*x.shape, 2), (x.size,), ()]))


def change_dtype(rng, x):
    dtype = rng.choice(DTYPES)
    if dtype.hasobject or x.dtype.hasobject or x.dtype.kind == "c":
        return np.full(x.shape, "1" if dtype.hasobject else 1, dtype)
    return x.astype(dtype)


def draw_array(x, shape):
    return np.resize(x, shape) if x.size else np.full(shape, "" if x.dtype.hasobject else 0, x.dtype)


def mutate_array(rng, x):
    return rng.choices([insert_boundary_value, resize_axis, change_rank, change_dtype], [10, 6, 2, 1])[0](rng, x)
