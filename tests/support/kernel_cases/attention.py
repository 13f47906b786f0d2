"""Attention."""

import numpy as np

from tests.support.compiler import build_model
from tests.support.kernel_cases.feeds import generate_feeds


def build_attention_case(head_size, value_head_size, mask_shape="b,1,1,k", weights="Identity(soft)"):
    text = f"""(float[b,q,3,{head_size}] x, float[b,k,3,{head_size}] keys,
        float[b,3,k,{value_head_size}] v, float[{mask_shape}] mask)
        => (float[b,q,{3 * value_head_size}] y)
        <int64[3] merged = {{0, 0, {3 * value_head_size}}}, float zero = {{0}}> {{
        a = Transpose <perm=[0,2,1,3]> (x)  t = Transpose <perm=[0,2,3,1]> (keys)
        s = MatMul(a, t)  masked = Add(s, mask)  soft = Softmax(masked)  bad = IsNaN(soft)  p = {weights}
        o = MatMul(p, v)
        back = Transpose <perm=[0,2,1,3]> (o)  y = Reshape(back, merged) }}"""
    runs = []
    for b, q, k in [
        (2, 5, 7),
        (1, 1, 1),
        (1, 37, 401),
        (1, 1, 193),
        (2, 2, 600),
        (1, 300, 140),
        (0, 3, 3),
        (1, 0, 3),
        (1, 3, 0),
    ]:
        mask_dims = [{"b": b, "q": q, "k": k, "1": 1}[dim] for dim in mask_shape.split(",")]
        runs += generate_feeds(
            "x keys v mask", [(b, q, 3, head_size), (b, k, 3, head_size), (b, 3, k, value_head_size), mask_dims]
        )
    runs[2]["mask"][..., :250] = -np.inf  # A whole block of keys is masked before the first unmasked key.
    runs[3]["mask"][...] = -np.inf  # This softmax is NaN.
    runs[4]["mask"][..., :300] = -np.inf
    runs[0]["mask"][0] = np.finfo(np.float32).min  # Here every key has the lowest finite mask.
    return build_model(text), runs


def build_decode_step_case(head_size, group_size=1):
    """The KV caches are outputs, and `group_size` query heads share each of their heads."""
    text = f"""(float[b,3,{group_size},q,{head_size}] x, float[b,3,1,s,{head_size}] k, float[b,3,1,s,{head_size}] v,
        float[b,3,1,p,{head_size}] past_k, float[b,3,1,p,{head_size}] past_v)
        => (float[] y, float[] keys, float[] values) {{
        keys = Concat <axis=3> (past_k, k)  values = Concat <axis=3> (past_v, v)
        t = Transpose <perm=[0,1,2,4,3]> (keys)  scores = MatMul(x, t)  soft = Softmax(scores)
        y = MatMul(soft, values) }}"""
    sizes = [(1, 1, 1, 300), (2, 2, 2, 5), (1, 1, 1, 0), (2, 19, 19, 7), (1, 0, 2, 3), (1, 1, 0, 3), (0, 1, 1, 3)]
    runs = (
        [(b, 3, group_size, q, head_size), *[(b, 3, 1, s, head_size)] * 2, *[(b, 3, 1, p, head_size)] * 2]
        for b, q, s, p in sizes
    )
    return build_model(text), generate_feeds("x k v past_k past_v", *runs)


def build_keys_within_values_case():
    """One cache holds the values, and the keys are a slice of it."""
    text = """(float[b,3,q,16] x, float[b,3,q,32] v, float[b,3,p,32] past) => (float[] y, float[] values)
        <int64[1] start = {0}, int64[1] stop = {16}, int64[1] axis = {3}> {
        values = Concat <axis=2> (past, v)  keys = Slice(values, start, stop, axis)
        t = Transpose <perm=[0,1,3,2]> (keys)  scores = MatMul(x, t)  soft = Softmax(scores)
        y = MatMul(soft, values) }"""
    return build_model(text), generate_feeds("x v past", [(2, 3, 1, 16), (2, 3, 1, 32), (2, 3, 9, 32)])


CASES = {
    "attention": lambda: build_attention_case(32, 32),
    "attention-with-cache": lambda: build_decode_step_case(32),
    "attention-with-shared-cache": lambda: build_decode_step_case(80, 2),
    "attention-with-keys-within-values": build_keys_within_values_case,
    "attention-odd": lambda: build_attention_case(5, 11, "q,k"),
    "attention-without-nans": lambda: build_attention_case(8, 8, weights="Where(bad, zero, soft)"),
}
