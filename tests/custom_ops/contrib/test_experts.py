"""Mixture-of-experts layers on a dynamic token count, and the router's outputs that a sample cannot request."""

import numpy as np
import pytest

import tenonrt
from tenonrt_testing import without_fallback
from tenonrt_testing.comparison import assert_matches
from tenonrt_testing.oracles import run_onnxruntime
from tenonrt_testing.samples.contrib_experts import (
    EXPERT_COUNT,
    HIDDEN_SIZE,
    SWIGLU,
    make_moe_sample,
    make_qmoe_sample,
    make_router_sample,
)
from tenonrt_testing.variants import generate_variants

LAYERS = {"MoE": make_moe_sample([1], **SWIGLU), "QMoE": make_qmoe_sample([1], block_size=32, **SWIGLU)}
UNSELECTED_EXPERT = 2


def build_layer_model(op_type):
    """The weights are initializers, and all floats of `UNSELECTED_EXPERT` are NaN."""
    (variant,) = generate_variants(LAYERS[op_type])
    weight_indices = [index for index, value in enumerate(variant.inputs) if index > 1 and value is not None]
    for index in weight_indices:
        if variant.inputs[index].dtype == np.float32:
            variant.inputs[index][UNSELECTED_EXPERT] = np.nan
    model = variant.build_model(constants=weight_indices)
    for graph_input in model.graph.input:
        graph_input.type.tensor_type.shape.dim[0].dim_param = "tokens"
    return model


def generate_feeds(token_count):
    rng = np.random.default_rng(token_count)
    logits = rng.normal(size=(token_count, EXPERT_COUNT)).astype(np.float32)
    logits[:, UNSELECTED_EXPERT] = -10
    return {"x0": rng.uniform(-1, 1, (token_count, HIDDEN_SIZE)).astype(np.float32), "x1": logits}


@pytest.mark.parametrize("op_type", [pytest.param("MoE", marks=pytest.mark.full), "QMoE"])
def test_compiled_layer_serves_every_token_count_and_ignores_unselected_experts(op_type):
    model = build_layer_model(op_type)
    session = tenonrt.InferenceSession(model.SerializeToString(), without_fallback(), ["CPUExecutionProvider"])
    for token_count in (1, 7, 8, 9, 100, 2):
        feeds = generate_feeds(token_count)
        outputs = session.run(None, feeds)
        assert np.isfinite(outputs[0]).all()
        assert_matches(outputs, run_onnxruntime(model, feeds))
    assert session.run(None, generate_feeds(0))[0].shape == (0, HIDDEN_SIZE)


@pytest.mark.parametrize("has_projection", [False, True])
def test_router_outputs_all_scores(has_projection):
    rng = np.random.default_rng(0)
    logits = rng.uniform(-1, 1, (3, 256 if has_projection else 12)).astype(np.float32)
    projection = rng.uniform(-0.1, 0.1, (12, 256)).astype(np.float32) if has_projection else None
    (variant,) = generate_variants(make_router_sample(logits, projection, top_k=2).outputs(3))
    model = variant.build_model()
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    feeds = variant.build_feeds()
    assert_matches(tenonrt.InferenceSession(model.SerializeToString()).run(None, feeds), run_onnxruntime(model, feeds))
