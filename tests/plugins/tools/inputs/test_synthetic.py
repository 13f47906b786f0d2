from pathlib import Path

import numpy as np
import pytest

from tenonrt_tools.config import InputConfig
from tenonrt_tools.inputs import build_feeds
from tests.benchmarks.models import get_model_path
from tests.plugins.tools.cli_runner import run_for_json, write_model


def generate_feeds(inputs, body="", dims=(), shapes=(), **tensors):
    write_model(f"g ({inputs}) => (y) {{ {body} y = Constant<value_int = 0>() }}", **tensors)
    return build_feeds(Path("model.onnx"), InputConfig(dims=dims, shapes=shapes))


def test_a_decoder_gets_valid_token_ids_and_a_mask_that_includes_the_past():
    inputs = """int64[batch, length] ids, int64[batch, "past + length"] attention_mask, bool use_cache,
        int64[batch, length] position_ids, int64[batch, length] token_type_ids, float[batch, 2, past, 8] keys"""
    body = "flat = Flatten(ids)  rows = Gather(table, flat)"
    feeds = generate_feeds(inputs, body, ["length=50", "past=3"], table=np.zeros((5, 2), np.float32))
    assert set(feeds["ids"].flat) == set(range(5))
    assert feeds["attention_mask"].tolist() == [[1] * 53]
    assert feeds["position_ids"].tolist() == [list(range(50))]
    assert not feeds["token_type_ids"].any()
    assert not feeds["use_cache"]
    assert feeds["keys"].shape == (1, 2, 3, 8)


@pytest.mark.parametrize(
    ("declared_type", "expected_shape"),
    [
        ("float[N, 3, H, W]", (1, 3, 224, 224)),
        ("uint8[?, ?, ?, 3]", (1, 224, 224, 3)),
        ("float16[batch_size, num_channels, height, width]", (1, 3, 224, 224)),
        ("float[3, ?, ?]", (3, 224, 224)),
        ("float[N, 3, 48, W]", (1, 3, 48, 224)),
        ("uint8[height, width, 3]", (224, 224, 3)),
        ("float[batch, 3, past_sequence_length, 64]", (1, 3, 16, 64)),
        ("float[?, 1, ?, 64]", (1, 1, 16, 64)),
        ("float[batch, 1, query_length, key_length]", (1, 1, 16, 16)),
        ("float[batch, points, 3]", (1, 16, 3)),
        ("float[seq, batch, 4]", (16, 1, 4)),
        ("float[?, samples]", (1, 16000)),
        ("float[]", (16,)),
        ("float", ()),
    ],
)
def test_dynamic_dims_get_default_sizes(declared_type, expected_shape):
    assert generate_feeds(f"{declared_type} x")["x"].shape == expected_shape


@pytest.mark.parametrize(
    ("declared_type", "body", "expected_shape"),
    [
        ("float[?, ?, ?, ?]", "c = Conv(x, w)", (1, 4, 224, 224)),
        ("float[?, ?, ?]", "a = Neg(x)  b = Unsqueeze(a, axes)  c = Conv(b, w)", (3, 224, 224)),
        ("float[?, ?, ?]", "a = MatMul(x, w)  c = Conv(a, w)", (1, 16, 16)),
        ("float[?, ?, 80]", "b = Unsqueeze(x, axes)  c = Conv(b, w)", (1, 16, 80)),
    ],
)
def test_a_convolution_identifies_an_image(declared_type, body, expected_shape):
    feeds = generate_feeds(f"{declared_type} x", body, w=np.zeros((2, 4, 3, 3), np.float32), axes=np.int64([0]))
    assert feeds["x"].shape == expected_shape


def test_a_total_length_is_the_sum_of_the_past_and_new_lengths():
    inputs = "int64[1, total_length] mask, int64[1, length] ids, float[1, 3, past_length, 8] keys"
    assert generate_feeds(inputs, dims=["length=2"])["mask"].shape == (1, 18)


def test_an_explicit_shape_sets_the_dims_that_other_inputs_share():
    feeds = generate_feeds("int64[batch, n] x, int64[batch] lengths", shapes=["x=2x7"])
    assert feeds["x"].shape == (2, 7)
    assert feeds["lengths"].tolist() == [7, 7]


def test_strings_and_map_keys_come_from_the_encoder_vocabulary():
    body = """a = ai.onnx.ml.OneHotEncoder<cats_strings = ["red", "blue"]>(colour)
        b = ai.onnx.ml.DictVectorizer<string_vocabulary = ["age", "size"]>(row)"""
    inputs = "string[40] colour, map(string, float) row, seq(int32[2]) parts, optional(float) extra"
    feeds = generate_feeds(inputs, body)
    assert set(feeds["colour"]) == {"red", "blue"}
    assert list(feeds["row"]) == ["age", "size"]
    assert [(part.dtype, part.shape) for part in feeds["parts"]] == [(np.int32, (2,))] * 3
    assert "extra" not in feeds


@pytest.mark.full
@pytest.mark.parametrize("name", ["minilm", "resnet18", "gpt2_step", "lightgbm"])
def test_real_models_agree_at_every_node_on_synthetic_feeds(name):
    report = run_for_json(f"compare {get_model_path(name)} --every-value")
    assert report["agree"]
    assert report["outputs"]
