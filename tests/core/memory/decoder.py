"""One attention layer whose keys and values live in caches of a fixed capacity."""

import numpy as np

from tests.support.models import generate_normal_floats, parse_model

HEADS = 2
WIDTH = 16
_GRAPH = """g (float[b, 2, 1, 16] x, int64[b] at, float[b, 2, room, 16] past_k, float[b, 2, room, 16] past_v)
    => (float[b, 2, 1, 16] y, float[b, 2, room, 16] present_k, float[b, 2, room, 16] present_v)
    <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[3] axes = {1, 2, 3}, float low = {-1e30}> {
    k = MatMul(x, wk)  v = MatMul(x, wv)
    present_k = TensorScatter(past_k, k, at)  present_v = TensorScatter(past_v, v, at)
    shape = Shape(past_k)  room = Gather(shape, two)  places = Range(zero, room, one)
    last = Unsqueeze(at, axes)  seen = LessOrEqual(places, last)
    keys = Transpose<perm = [0, 1, 3, 2]>(present_k)  scores = MatMul(x, keys)  masked = Where(seen, scores, low)
    weights = Softmax(masked)  mixed = MatMul(weights, present_v)  y = Tanh(mixed) }"""
_WK, _WV = generate_normal_floats(2, WIDTH, WIDTH) / 4
MODEL = parse_model(_GRAPH, opset=24, wk=_WK, wv=_WV)
SHARING = {"past_k": "present_k", "past_v": "present_v"}


def compute_expected_steps(x, count):
    """Each step's result, with caches that grow."""
    history = []
    for _ in range(count):
        history.append(x)
        past = np.concatenate(history, axis=2)
        weights = np.exp(x @ (past @ _WK).swapaxes(2, 3))
        x = np.tanh(weights / weights.sum(-1, keepdims=True) @ (past @ _WV))
        yield x
