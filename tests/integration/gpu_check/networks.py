"""The models of the check, with random weights, so nothing is downloaded. `small` selects tiny ones for dry runs."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import tenonrt
from tests.benchmarks.models import calibrate_batch_norm, export_batched, export_decode_step, export_model
from tests.integration.gpu_check.llama import TINY, LlamaShape, write_llama

LENGTH = 128
PAST = 256
BERT = "BERT-base"
RESNET = "ResNet-50"
GPT2 = "GPT-2 step"
LLAMA = "Llama, 2 layers"
LLAMA_1B = "Llama 1B"
INT4 = "int4"
"""As a precision: 4-bit weights with float16 activations."""


class TorchNetwork(NamedTuple):
    build: Callable
    export: Callable
    create_feeds: Callable
    """Takes the batch size and `small`. The feeds are in the order of the torch module's arguments."""


def _build_encoder(small):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 1}
    return BertModel(BertConfig(**sizes if small else {}), add_pooling_layer=False).eval()


def _create_tokens(batch_size, small):
    length = 16 if small else LENGTH
    ids = np.random.default_rng(0).integers(1000, 20000, (batch_size, length))
    token_counts = np.linspace(length - 1, length // 2, batch_size)[:, None]
    return {"input_ids": ids, "attention_mask": (np.arange(length) < token_counts).astype(np.int64)}


def _export_encoder(path, model):
    import torch

    example = {name: torch.from_numpy(feed) for name, feed in _create_tokens(2, True).items()}
    export_model(path, model, lambda model, *inputs: model(*inputs)[0], example, [{0: "batch", 1: "length"}] * 2)


def _build_resnet(small):
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}
    return calibrate_batch_norm(ResNetForImageClassification(ResNetConfig(num_labels=1000, **sizes if small else {})))


def _create_images(batch_size, small):
    return {"x": np.random.default_rng(0).standard_normal((batch_size, 3, 224, 224), np.float32)}


def _build_gpt2(small):
    from transformers import GPT2Config, GPT2LMHeadModel

    heads = 1 if small else 12
    config = GPT2Config(n_layer=1 if small else 6, n_head=heads, n_embd=64 * heads, attn_implementation="eager")
    return GPT2LMHeadModel(config).eval()


def _create_gpt2_step(batch_size, small):
    generator = np.random.default_rng(0)
    shape = (1, 1 if small else 12, PAST, 64)
    past = {f"past_{index}": generator.standard_normal(shape, np.float32) for index in range(2 if small else 12)}
    return {"input_ids": np.array([[464]]), **past}


TORCH_NETWORKS = {
    BERT: TorchNetwork(_build_encoder, _export_encoder, _create_tokens),
    RESNET: TorchNetwork(_build_resnet, export_batched, _create_images),
    GPT2: TorchNetwork(_build_gpt2, export_decode_step, _create_gpt2_step),
}


def get_llama_shape(name, small):
    if small:
        return TINY
    return LlamaShape() if name == LLAMA_1B else dataclasses.replace(LlamaShape(), layer_count=2, vocabulary_size=32000)


def get_activation_dtype(precision):
    return np.dtype("float16" if precision == INT4 else precision)


def create_feeds(name, batch_size, precision, small):
    feeds = TORCH_NETWORKS[name].create_feeds(batch_size, small)
    return {key: feed.astype(precision) if feed.dtype.kind == "f" else feed for key, feed in feeds.items()}


def get_model_path(directory, name, precision, small):
    """Writes the model unless `directory` has it. Processes that need the same model wait for the first."""
    from filelock import FileLock

    path = directory / f"{name}-{precision}{'-small' if small else ''}.onnx"
    if name not in TORCH_NETWORKS:
        bits = 4 if precision == INT4 else None
        write = partial(write_llama, path, get_llama_shape(name, small), get_activation_dtype(precision), bits)
    elif precision == "float32":
        write = partial(_export_network, path, name, small)
    else:
        write = partial(_convert_to_float16, get_model_path(directory, name, "float32", small), path)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            write()
    return path


def _export_network(path, name, small):
    import torch

    torch.manual_seed(0)
    TORCH_NETWORKS[name].export(path, TORCH_NETWORKS[name].build(small))


def _convert_to_float16(source, path):
    converted = tenonrt.apply_passes(
        tenonrt.optimize_model(source).model, ("FloatConversion", {"keep_io_types": False})
    )
    tenonrt.save_model(converted.model, path)
