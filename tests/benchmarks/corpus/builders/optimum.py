"""Models from the hub, through optimum's exporter, optimizer and quantizer."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.corpus.registry import MODELS, load_feed_sets, register_model
from tests.benchmarks.corpus.samples import SENTENCES, load_normalized_batch, split_batch


def export_with_optimum(path, model, file_name="model.onnx", **options):
    from optimum.exporters.onnx import onnx_export_from_model

    with tempfile.TemporaryDirectory() as directory:
        onnx_export_from_model(model.eval(), directory, do_validation=False, **options)
        shutil.move(Path(directory, file_name), path)


def export_pretrained_encoder(path, model_class, repository, **options):
    """Returns one feed set for each sentence."""
    from transformers import AutoTokenizer

    export_with_optimum(path, model_class.from_pretrained(repository), **options)
    tokenizer = AutoTokenizer.from_pretrained(repository)
    return [dict(tokenizer([sentence], return_tensors="np", return_token_type_ids=False)) for sentence in SENTENCES]


@register_model("optimum")
def build_mpnet(path):
    from transformers import AutoModel

    return export_pretrained_encoder(path, AutoModel, "sentence-transformers/all-mpnet-base-v2")


@register_model("optimum")
def build_distilbert(path):
    """Question answering, after optimum's O2 optimizations, which use contrib operators."""
    from transformers import AutoModelForQuestionAnswering

    repository = "distilbert/distilbert-base-cased-distilled-squad"
    return export_pretrained_encoder(path, AutoModelForQuestionAnswering, repository, optimize="O2")


@register_model("optimum", unquantized_model="mpnet")
def build_mpnet_int8(path):
    from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer

    source = MODELS["mpnet"]
    config = AutoQuantizationConfig.avx512_vnni(is_static=False)
    with tempfile.TemporaryDirectory() as directory:
        ORTQuantizer(source.path).quantize(config, directory)
        shutil.move(Path(directory, "model_quantized.onnx"), path)
    return load_feed_sets(source.directory)


@register_model("optimum")
def build_detr(path):
    from transformers import AutoModelForObjectDetection

    model = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50", use_pretrained_backbone=False)
    export_with_optimum(path, model)
    return split_batch(pixel_values=load_normalized_batch(224, 288))


@register_model("optimum")
def build_marian_decoder(path):
    """One step of a translation model's merged decoder, in which an If selects the branch that has a cache."""
    from optimum.exporters.onnx.model_configs import MarianOnnxConfig
    from transformers import MarianConfig, MarianMTModel

    # The attribute is a functools.partial, which Python 3.14 binds as a method.
    MarianOnnxConfig.NORMALIZED_CONFIG_CLASS = staticmethod(MarianOnnxConfig.NORMALIZED_CONFIG_CLASS)
    layer_count = 3
    sizes = {"d_model": 512, "decoder_ffn_dim": 2048, "decoder_attention_heads": 8, "decoder_layers": layer_count}
    tokens = {"vocab_size": 16000, "pad_token_id": 1, "decoder_start_token_id": 1}
    model = MarianMTModel(MarianConfig(encoder_layers=1, encoder_attention_heads=8, **sizes, **tokens))
    export_with_optimum(path, model, "decoder_model_merged.onnx", task="text2text-generation-with-past")
    rng = np.random.default_rng(0)
    feeds = {
        "input_ids": np.array([[417]]),
        "encoder_attention_mask": np.ones((1, 30), np.int64),
        "encoder_hidden_states": rng.standard_normal((1, 30, 512), np.float32),
        "use_cache_branch": np.array([True]),
    }
    cache_lengths = {"decoder.key": 12, "decoder.value": 12, "encoder.key": 30, "encoder.value": 30}
    for layer in range(layer_count):
        for kind, length in cache_lengths.items():
            feeds[f"past_key_values.{layer}.{kind}"] = rng.standard_normal((1, 8, length, 64), np.float32)
    return [feeds]
