"""Mutates feeds: their elements, sizes, types and layouts."""

import numpy as np

from tests.integration.fuzz.values import draw_array, mutate_array

_INVALID_FEEDS = [None, 1, "x", [], [[1], [2, 3]], [None], {}, {1: "a"}, b"\xff", np.float32(1), np.array([None])]


def mutate_feeds(rng, feeds):
    if not feeds:
        return feeds
    if rng.random() < 0.25:
        return _resize_equal_dims(rng, feeds)
    name = rng.choice(list(feeds))
    return feeds | {name: _mutate_feed(rng, feeds[name])}


def _resize_equal_dims(rng, feeds):
    """Equal sizes stay equal, so that most models still take the feeds."""
    arrays = {name: x for name, x in feeds.items() if isinstance(x, np.ndarray)}
    old = rng.choice([size for x in arrays.values() for size in x.shape] or [0])
    new = rng.choice([0, 0, 1, 2, 3, 7, 16, 33, old + 1])
    shapes = {name: [new if size == old else size for size in x.shape] for name, x in arrays.items()}
    return feeds | {name: draw_array(x, shapes[name]) for name, x in arrays.items() if np.prod(shapes[name]) < 1 << 16}


def _mutate_feed(rng, feed):
    if isinstance(feed, list) and feed and rng.random() < 0.7:
        return [*feed[1:], _mutate_feed(rng, feed[0])]
    if not isinstance(feed, np.ndarray) or rng.random() < 0.03:
        return rng.choice(_INVALID_FEEDS)
    return rng.choices([mutate_array, _change_layout, _make_huge_view], [20, 2, 1])[0](rng, feed)


def _change_layout(rng, x):
    if x.dtype.kind not in "fiu" or not x.ndim:
        return x
    unaligned = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    return rng.choice([unaligned, x[..., ::-1], np.array(x, order="F"), x.astype(x.dtype.newbyteorder())])


def _make_huge_view(rng, x):
    """Returns a huge shape that takes no memory: it has strides of 0, or is empty."""
    shape = [1] * max(x.ndim, 1)
    axes = rng.sample(range(len(shape)), min(len(shape), 2))
    shape[axes[0]] = rng.choice([0, 1])
    shape[axes[-1]] = 2 ** rng.choice([49, 58])
    return np.broadcast_to(draw_array(x, ()), shape)
