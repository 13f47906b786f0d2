"""A user's script: it optimizes, quantizes and evaluates `model.onnx`, and prints a JSON report."""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed
from onnxruntime.transformers.optimizer import optimize_model

FEEDS = [{"x": x} for x in np.random.default_rng(0).normal(size=(4, 2, 8, 32)).astype(np.float32)]


class FeedReader(quantization.CalibrationDataReader):
    def __init__(self):
        self._feeds = iter(FEEDS)

    def get_next(self):
        return next(self._feeds, None)


def write_variants():
    quantization.quant_pre_process("model.onnx", "preprocessed.onnx")
    quantization.quantize_dynamic("model.onnx", "dynamic.onnx", reduce_range=True)
    quantization.quantize_static("model.onnx", "static.onnx", FeedReader(), reduce_range=True)
    quantizer = MatMulNBitsQuantizer(onnx.load("model.onnx"), block_size=16)
    quantizer.process()
    quantizer.model.save_model_to_file("four_bit.onnx")
    optimize_model("model.onnx", "bert", opt_level=1).save_model_to_file("fused.onnx")
    model = onnx.load("model.onnx")
    make_dim_param_fixed(model.graph, "batch", 2)
    onnx.save(model, "fixed.onnx")


def evaluate_model(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    graph = onnx.load(path).graph
    scales = [tensor for tensor in graph.initializer if tensor.name.endswith("_scale")]
    return {
        "operators": Counter(node.op_type for node in graph.node),
        "scales": sorted(onnx.numpy_helper.to_array(tensor).item() for tensor in scales),
        "output": session.run(None, FEEDS[0])[0].tolist(),
    }


def list_native_modules():
    files = [getattr(module, "__file__", None) or "" for name, module in sys.modules.items() if "onnxruntime" in name]
    return [file for file in files if file and not file.endswith(".py")]


if __name__ == "__main__":
    write_variants()
    models = {path.stem: evaluate_model(str(path)) for path in Path().glob("*.onnx")}
    print(json.dumps({"models": models, "native_modules": list_native_modules()}))
