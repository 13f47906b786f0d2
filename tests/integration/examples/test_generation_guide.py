"""The decode loop of docs/generation.md, against onnxruntime with a growing cache."""

import re

import numpy as np
import onnxruntime

from tests.support.compiler import build_model, create_compiled_session
from tests.support.plugin_installation import DOCS

PAST_NAMES = ["past_key_values.0.key", "past_key_values.0.value"]
DECODER = """(int64[B, S] input_ids, int64[B, T] attention_mask,
    float[B, 2, P, 16] "past_key_values.0.key", float[B, 2, P, 16] "past_key_values.0.value")
    => (float[B, S, 50] logits, float[B, 2, T, 16] "present.0.key", float[B, 2, T, 16] "present.0.value") {
    one = Constant<value_ints = [1]>()
    counts = ReduceSum(attention_mask, one)  lasts = Sub(counts, one)  seqlens = Cast<to = 6>(lasts)
    length = Shape<start = 1>(attention_mask)  total = Cast<to = 6>(length)
    qkv = Gather(table, input_ids)
    mixed, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2, do_rotary = 1, scale = 2.0>
        (qkv, "", "", "past_key_values.0.key", "past_key_values.0.value", seqlens, total, cos, sin)
    logits = MatMul(mixed, head) }"""


def test_the_decode_loop_gives_the_tokens_of_onnxruntime():
    source = build_model(DECODER, table=(50, 128), head=(64, 50), cos=(64, 8), sin=(64, 8))
    (code,) = re.findall(r"^```python\n(.*?)^```$", (DOCS / "generation.md").read_text(), re.MULTILINE | re.DOTALL)
    guide = {}
    exec(code, guide)
    prompt = [3, 14, 15, 9]

    oracle = onnxruntime.InferenceSession(source)
    pasts = [np.zeros((1, 2, 0, 16), np.float32)] * 2
    expected = []
    for length in range(len(prompt), len(prompt) + 12):
        feeds = {"input_ids": np.int64([expected[-1:] or prompt]), "attention_mask": np.ones((1, length), np.int64)}
        logits, *pasts = oracle.run(None, feeds | dict(zip(PAST_NAMES, pasts)))
        expected.append(int(logits[0, -1].argmax()))

    assert len(set(expected)) > 3
    assert list(guide["generate_tokens"](create_compiled_session(source), prompt, 12, 16)) == expected
