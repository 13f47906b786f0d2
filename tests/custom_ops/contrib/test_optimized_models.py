"""Models that onnxruntime's optimizers have produced."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.benchmarks.accuracy import measure_float_accuracy, measure_quantized_accuracy
from tests.benchmarks.cases import CASES, make_padded_token_generator, make_token_generator
from tests.benchmarks.fused_minilm import FUSED_MODEL
from tests.benchmarks.measurement import EXACT_INT8
from tests.benchmarks.models import get_model_path
from tests.support.compiler import create_compiled_session, list_scheduled_kernels


def count_contrib_nodes(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node if node.domain == "com.microsoft")


def create_oracle(path, **settings):
    options = onnxruntime.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    for entry in EXACT_INT8:
        options.add_session_config_entry(*entry)
    return onnxruntime.InferenceSession(path, options)


def test_fused_minilm_matches_the_unfused_model():
    fused_path = get_model_path(FUSED_MODEL)
    expected_nodes = {"EmbedLayerNormalization": 1, "Attention": 6, "SkipLayerNormalization": 12, "BiasGelu": 6}
    assert count_contrib_nodes(fused_path) == expected_nodes
    rng = np.random.default_rng(0)
    session = create_compiled_session(fused_path)
    unfused = create_oracle(get_model_path("minilm"))
    padded = make_padded_token_generator(5, 37)(rng)
    # The fused model masks keys with a finite value, which has no effect in a fully masked row.
    runs = [
        make_token_generator(1, 1)(rng),
        make_token_generator(2, 129)(rng),
        {name: feed[:4] for name, feed in padded.items()},
    ]
    actual = [session.run(None, feeds) for feeds in runs]
    expected = [unfused.run(None, feeds) for feeds in runs]
    assert measure_float_accuracy(actual, expected).error_ratio < 1
    expected_padded = create_oracle(fused_path).run(None, padded)
    assert measure_float_accuracy([session.run(None, padded)], [expected_padded]).error_ratio < 1
    assert session.run(None, make_token_generator(0, 5)(rng))[0].shape == (0, 5, 384)


def test_fused_minilm_compiles_to_no_more_kernels():
    feeds = make_token_generator(2, 9)(np.random.default_rng(0))
    fused, plain = (
        Counter(kernel_name for kernel_name, _ in list_scheduled_kernels(get_model_path(name), feeds))
        for name in (FUSED_MODEL, "minilm")
    )
    plain["TiledGemm"] += 3 * plain.pop("SiblingGemms")  # One step has the GEMMs for queries, keys and values.
    assert fused.total() <= plain.total()
    assert fused["Attention"] == plain["Attention"] == 6
    assert fused["TiledGemm"] <= plain["TiledGemm"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "expected_op_type"),
    [
        ("mobilenetv2-1", "FusedConv"),
        ("minilm-1x16", "FusedMatMul"),
        ("minilm_int8-1x16", "DynamicQuantizeMatMul"),
        ("detector-1", "QuickGelu"),
        ("segformer-1", "SkipLayerNormalization"),
    ],
)
def test_a_model_saved_at_the_extended_level(name, expected_op_type, tmp_path):
    case = CASES[name]
    path = tmp_path / "extended.onnx"
    rng = np.random.default_rng(0)
    level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    oracle = create_oracle(
        get_model_path(case.model), graph_optimization_level=level, optimized_model_filepath=str(path)
    )
    assert expected_op_type in count_contrib_nodes(path)
    sessions = [create_compiled_session(path), oracle]
    if case.unquantized_model:
        sessions.append(create_oracle(get_model_path(case.unquantized_model)))
    runs = [case.generate_feeds(rng) for _ in range(4 if case.unquantized_model else 1)]
    outputs = [[session.run(None, feeds) for feeds in runs] for session in sessions]
    measure_accuracy = measure_quantized_accuracy if case.unquantized_model else measure_float_accuracy
    assert measure_accuracy(*outputs).error_ratio < 1
