"""Small language models with random weights, through onnxruntime-genai's model builder."""

import subprocess
import sys
import tempfile

import numpy as np

from tests.benchmarks.corpus.registry import register_model

SIZES = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "vocab_size": 16000,
}
TOKEN_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def run_model_builder(path, model_type, precision, **config_fields):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES, **TOKEN_IDS, **config_fields)
    model = AutoModelForCausalLM.from_config(config)
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(directory)  # The builder copies it.
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", precision]
        command += ["-i", directory, "-o", path.parent, "-c", f"{directory}/cache", "--extra_options", "hf_token=false"]
        subprocess.run(command, check=True)


def generate_feed_sets(length, past_length):
    """Returns four feed sets, because a quantized model's error is averaged over them."""
    rng = np.random.default_rng(0)
    cache_shape = (1, SIZES["num_key_value_heads"], past_length, SIZES["head_dim"])
    feed_sets = []
    for _ in range(4):
        feeds = {
            "input_ids": rng.integers(3, SIZES["vocab_size"], (1, length)),
            "attention_mask": np.ones((1, past_length + length), np.int64),
        }
        for layer in range(SIZES["num_hidden_layers"]):
            for kind in ("key", "value"):
                feeds[f"past_key_values.{layer}.{kind}"] = rng.standard_normal(cache_shape, np.float32)
        feed_sets.append(feeds)
    return feed_sets


@register_model("torch")
def build_qwen3_decode(path):
    run_model_builder(path, "qwen3", "fp32")
    return generate_feed_sets(1, 200)


@register_model("torch", unquantized_model="qwen3_decode")
def build_qwen3_decode_int4(path):
    run_model_builder(path, "qwen3", "int4")
    return generate_feed_sets(1, 200)


@register_model("torch")
def build_gemma2_prefill(path):
    """Every other layer attends to a sliding window, and has a cache of the window's size."""
    window_size = 128
    run_model_builder(path, "gemma2", "fp32", sliding_window=window_size)
    # The prompt fills that cache, because onnxruntime returns uninitialized memory in the unwritten slots.
    feed_sets = generate_feed_sets(window_size, 0)
    empty_cache = np.zeros((1, SIZES["num_key_value_heads"], window_size, SIZES["head_dim"]), np.float32)
    for feeds in feed_sets:
        for layer in range(0, SIZES["num_hidden_layers"], 2):
            feeds[f"past_key_values.{layer}.key"] = empty_cache
            feeds[f"past_key_values.{layer}.value"] = empty_cache
    return feed_sets
