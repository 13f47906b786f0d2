"""The benchmark's neural models run entirely on the device, and NVRTC compiles all their kernels."""

import numpy as np
import pytest

import tenonrt
from tests.benchmarks import other_models  # noqa: F401 (it registers its builders)
from tests.benchmarks.accuracy import measure_float_accuracy
from tests.benchmarks.cases import CASES, make_decode_generator, make_float_generator, make_padded_token_generator
from tests.benchmarks.models import get_model_path
from tests.support.simulated_gpu.sessions import convert_to_16_bits, create_gpu_session

NEURAL_MODELS = sorted({case.model for case in CASES.values() if case.is_neural})


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "minilm" else pytest.mark.full) for name in NEURAL_MODELS]
)
def test_every_kernel_compiles(any_gpu, name):
    create_gpu_session(get_model_path(name))


@pytest.mark.full
@pytest.mark.parametrize(("name", "dtype"), [("minilm", "float16"), ("resnet18", "bfloat16"), ("gpt2_step", "float16")])
def test_every_kernel_compiles_in_16_bits(any_gpu, name, dtype):
    create_gpu_session(convert_to_16_bits(get_model_path(name), dtype))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "feeds"),
    [
        ("minilm", make_padded_token_generator(3, 9)),
        ("resnet18", make_float_generator("x", 1, 3, 224, 224)),
        ("gpt2_step", make_decode_generator(19)),
    ],
)
def test_model_matches_the_cpu_provider(any_gpu, name, feeds):
    feeds, sessions = feeds(np.random.default_rng(0)), (create_gpu_session, tenonrt.InferenceSession)
    actual, expected = ([create_session(get_model_path(name)).run(None, feeds)] for create_session in sessions)
    assert measure_float_accuracy(actual, expected).error_ratio < 1
