"""Builds and caches the benchmark's models. Each builder imports its own libraries, so a cached model needs none."""

import os
import shutil
from pathlib import Path

import numpy as np

MODEL_DIRECTORY = Path(os.environ.get("WORKLOAD_MODELS", Path.home() / ".cache/tenonrt-workloads"))
BUILDERS = {}


def get_model_path(name):
    """Builds the model first if it is not cached."""
    path = MODEL_DIRECTORY / f"{name}.onnx"
    if not path.exists():
        MODEL_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = MODEL_DIRECTORY / f"{name}.{os.getpid()}.partial.onnx"
        BUILDERS[name](temporary_path)
        temporary_path.rename(path)
    return path


def register_builder(function):
    """Decorates `build_NAME(path)`, which writes the model NAME."""
    BUILDERS[function.__name__.removeprefix("build_")] = function
    return function


def download_minilm(file_name, path):
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", file_name), path)


@register_builder
def build_minilm(path):
    download_minilm("onnx/model.onnx", path)


@register_builder
def build_minilm_int8(path):
    download_minilm("onnx/model_quantized.onnx", path)


def export_model(path, model, call, example_inputs, dynamic_axes):
    """Exports `call(model, *inputs)`. `example_inputs` maps names to tensors, and `dynamic_axes` has a dict each."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return call(self.model, *inputs)

    with torch.no_grad():
        torch.onnx.export(
            Wrapper().eval(),
            tuple(example_inputs.values()),
            path,
            input_names=list(example_inputs),
            dynamic_shapes=(tuple(dynamic_axes),),
            external_data=False,
            verbose=False,
        )


def export_batched(path, model, shape=(3, 224, 224)):
    import torch

    export_model(path, model, lambda model, x: model(x)[0], {"x": torch.randn(2, *shape)}, [{0: "batch"}])


def calibrate_batch_norm(model):
    """Sets the running statistics from one batch, so that random weights keep activations in a normal range."""
    import torch

    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model.eval()


@register_builder
def build_resnet50(path):
    from transformers import AutoModelForImageClassification

    export_batched(path, AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"))


@register_builder
def build_resnet18(path):
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    export_batched(path, calibrate_batch_norm(ResNetForImageClassification(config)))


@register_builder
def build_mobilenetv2(path):
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config(num_labels=1000, tf_padding=False)
    export_batched(path, calibrate_batch_norm(MobileNetV2ForImageClassification(config)))


@register_builder
def build_whisper_encoder(path):
    from transformers import AutoModel

    export_batched(path, AutoModel.from_pretrained("openai/whisper-tiny").encoder, (80, 3000))


def export_decode_step(path, model):
    import torch
    from transformers import DynamicCache

    def run_decode_step(model, ids, *past):
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        outputs = model(ids, past_key_values=cache, use_cache=True)
        present = [tensor for layer in outputs.past_key_values.layers for tensor in (layer.keys, layer.values)]
        return (outputs.logits, *present)

    config = model.config
    past = {f"past_{index}": torch.randn(1, config.n_head, 7, 64) for index in range(2 * config.n_layer)}
    example_inputs = {"input_ids": torch.randint(1000, (1, 3)), **past}
    dynamic_axes = [{1: "seq"}] + [{2: "past"}] * len(past)
    export_model(path, model, run_decode_step, example_inputs, dynamic_axes)


@register_builder
def build_gpt2_step(path):
    from transformers import AutoModelForCausalLM

    export_decode_step(path, AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager"))


def decompose_gemm(node):
    """The 4-bit quantizer matches only MatMul, so an untransposed Gemm becomes a MatMul and an Add."""
    from onnx.helper import make_node

    is_transposed = any(attribute.name.startswith("trans") and attribute.i for attribute in node.attribute)
    if node.op_type != "Gemm" or is_transposed:
        return [node]
    matmul_name = f"{node.output[0]}_product"
    return [
        make_node("MatMul", node.input[:2], [matmul_name], matmul_name),
        make_node("Add", [matmul_name, node.input[2]], node.output),
    ]


@register_builder
def build_gpt2_step_q4(path):
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(get_model_path("gpt2_step"))
    graph = model.graph
    nodes = [replacement for node in graph.node for replacement in decompose_gemm(node)]
    graph.CopyFrom(onnx.helper.make_graph(nodes, "q4", graph.input, graph.output, graph.initializer))
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


@register_builder
def build_lstm(path):
    import torch

    model = torch.nn.LSTM(64, 128, num_layers=2).eval()
    example = (torch.randn(50, 1, 64),)
    torch.onnx.export(model, example, path, input_names=["x"], dynamic_axes={"x": {0: "seq"}}, dynamo=False)


def generate_tabular_data():
    from sklearn.datasets import make_classification

    rows, labels = make_classification(20000, 30, n_informative=15, random_state=0)
    return rows.astype(np.float32), labels


@register_builder
def build_mlp(path):
    from skl2onnx import to_onnx
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rows, labels = generate_tabular_data()
    model = make_pipeline(StandardScaler(), MLPClassifier((64, 32), max_iter=20, random_state=0)).fit(rows, labels)
    path.write_bytes(to_onnx(model, rows[:1], options={"zipmap": False}).SerializeToString())


@register_builder
def build_lightgbm(path):
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    model = LGBMClassifier(n_estimators=500, num_leaves=31, verbose=-1, random_state=0).fit(*generate_tabular_data())
    converted = convert_lightgbm(model, initial_types=[("X", FloatTensorType([None, 30]))], zipmap=False)
    path.write_bytes(converted.SerializeToString())
