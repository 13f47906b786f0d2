"""Writes `.ort` files with either runtime."""

import onnx
import onnxruntime

import tenonrt
from tests.support.compiler import build_options
from tests.support.models import parse_model

ONNXRUNTIME_LEVELS = onnxruntime.GraphOptimizationLevel


def to_model_source(model):
    model = parse_model(model) if isinstance(model, str) else model
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)


def write_with_onnxruntime(model, path, level=ONNXRUNTIME_LEVELS.ORT_ENABLE_EXTENDED):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(to_model_source(model), options)
    return path


def write_with_save_model(model, path):
    tenonrt.save_model(tenonrt.load_model(to_model_source(model)), path)
    return path


def write_with_session(model, path):
    tenonrt.InferenceSession(
        to_model_source(model), build_options(optimized_model_filepath=path), ["ReferenceExecutionProvider"]
    )
    return path
