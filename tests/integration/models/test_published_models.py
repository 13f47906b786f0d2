"""Published models, unedited, against onnxruntime. Each session serves every size, as it would for a user."""

import functools

import numpy as np
import onnxruntime
import pytest

import tenonrt
from tests.benchmarks.accuracy import measure_float_accuracy
from tests.benchmarks.cases import make_float_generator, make_padded_token_generator, make_token_generator
from tests.benchmarks.models import get_model_path


@functools.cache
def get_onnxruntime_session(model_name):
    return onnxruntime.InferenceSession(get_model_path(model_name))


@pytest.fixture(scope="module", params=["CPUExecutionProvider", "ReferenceExecutionProvider"])
def provider(request):
    return request.param


@pytest.fixture(scope="module")
def minilm(provider):
    return tenonrt.InferenceSession(get_model_path("minilm"), providers=[provider])


@pytest.fixture(scope="module")
def resnet50(provider):
    return tenonrt.InferenceSession(get_model_path("resnet50"), providers=[provider])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_matches_onnxruntime(session, model_name, feeds):
    assert (
        measure_float_accuracy([session.run(None, feeds)], [get_onnxruntime_session(model_name).run(None, feeds)]).error
        < 1e-4
    )


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 16), (5, 1), (3, 17), (2, 129), (1, 512)])
def test_minilm(minilm, batch, length, rng):
    assert_matches_onnxruntime(minilm, "minilm", make_token_generator(batch, length)(rng))


@pytest.mark.parametrize(("batch", "length"), [(2, 1), (4, 37), (8, 128)])
def test_minilm_on_padded_rows_with_mixed_token_types_and_a_fully_masked_row(minilm, batch, length, rng):
    assert_matches_onnxruntime(minilm, "minilm", make_padded_token_generator(batch, length)(rng))


@pytest.mark.parametrize(("batch", "length"), [(0, 5), (2, 0), (0, 0)])
def test_minilm_on_empty_input(minilm, batch, length, rng):
    (states,) = minilm.run(None, make_token_generator(batch, length)(rng))
    assert (states.shape, states.dtype) == ((batch, length, 384), np.float32)


def test_minilm_broadcasts_inputs_whose_dims_share_a_name(minilm, rng):
    feeds = make_padded_token_generator(3, 9)(rng)
    feeds["token_type_ids"] = feeds["token_type_ids"][:1]
    assert_matches_onnxruntime(minilm, "minilm", feeds)
    assert_matches_onnxruntime(minilm, "minilm", make_padded_token_generator(3, 9)(rng))


@pytest.mark.parametrize(
    ("name", "index", "size"),
    [("input_ids", 30522, 30522), ("input_ids", -30523, 30522), ("input_ids", 2**40, 30522), ("token_type_ids", 2, 2)],
)
def test_minilm_rejects_out_of_range_id_and_recovers(minilm, name, index, size, rng):
    feeds = make_token_generator(2, 9)(rng)
    feeds[name][1, 4] = index
    with pytest.raises(tenonrt.InvalidArgument, match=rf"Gather '/embeddings/.*index {index} .*size {size}\b"):
        minilm.run(None, feeds)
    assert_matches_onnxruntime(minilm, "minilm", make_token_generator(2, 9)(rng))


def test_minilm_rejects_length_above_max_positions_and_recovers(minilm, rng):
    with pytest.raises(tenonrt.InvalidArgument, match=r"'/embeddings/.*(513.*512|512.*513)"):
        minilm.run(None, make_token_generator(1, 513)(rng))
    assert_matches_onnxruntime(minilm, "minilm", make_token_generator(2, 9)(rng))


@pytest.mark.full
@pytest.mark.parametrize("batch", [1, 2, 5])
def test_resnet50(resnet50, batch, rng):
    assert_matches_onnxruntime(resnet50, "resnet50", make_float_generator("x", batch, 3, 224, 224)(rng))


@pytest.mark.full
def test_resnet50_on_empty_batch(resnet50, rng):
    (logits,) = resnet50.run(None, make_float_generator("x", 0, 3, 224, 224)(rng))
    assert logits.shape == (0, 1000)
