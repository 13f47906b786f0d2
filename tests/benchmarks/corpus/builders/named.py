"""Detectors with non-maximum suppression in the graph, Hugging Face's EfficientNet, and Kokoro."""

import json
import os
import shutil
from pathlib import Path

import numpy as np

from tests.benchmarks.corpus.registry import register_model
from tests.benchmarks.corpus.samples import load_image_batch, split_batch


def export_torchvision_detector(path, model, height, width, output_names):
    import torch

    from tests.benchmarks.corpus.torch_export import CallWrapper, export_with_torchscript, randomize_batch_norm

    def detect(model, image):
        (detections,) = model([image])
        return tuple(detections[name] for name in output_names)

    images = load_image_batch(height, width)
    randomize_batch_norm(model, lambda: model(list(torch.from_numpy(images))))
    feed_sets = [{"image": image} for image in images]
    dynamic_axes = {name: {0: "detections"} for name in output_names}
    export_with_torchscript(path, CallWrapper(model, detect), feed_sets[0], dynamic_axes, output_names=output_names)
    return feed_sets


@register_model("torch", split_detections=list)
def build_ssdlite(path):
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    model = ssdlite320_mobilenet_v3_large(weights_backbone=None)
    # As in a trained detector, most anchors are background, and few pass the score threshold.
    for block in model.head.classification_head.module_list:
        block[-1].weight.data *= 8
        block[-1].bias.data.view(-1, 91)[:, 0] = 12
    return export_torchvision_detector(path, model, 320, 320, ["boxes", "scores", "labels"])


def spread_class_scores(model):
    """With the initial weights, every class has a score of 1/91, which is under the score threshold."""
    model.roi_heads.box_predictor.cls_score.weight.data *= 12


@register_model("torch", split_detections=list)
def build_faster_rcnn(path):
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

    model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None)
    spread_class_scores(model)
    return export_torchvision_detector(path, model, 320, 416, ["boxes", "scores", "labels"])


@register_model("torch", split_detections=list)
def build_mask_rcnn(path):
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    limits = {"rpn_pre_nms_top_n_test": 300, "rpn_post_nms_top_n_test": 100, "box_detections_per_img": 6}
    model = maskrcnn_resnet50_fpn(weights_backbone=None, min_size=160, max_size=224, **limits)
    spread_class_scores(model)
    return export_torchvision_detector(path, model, 160, 224, ["boxes", "scores", "labels", "masks"])


def split_yolo_detections(outputs):
    """A row has a box, a score and a class. Rows of zeros pad the output."""
    rows = outputs[0][0]
    rows = rows[rows[:, 4] > 0]
    return [rows[:, :4], rows[:, 4], rows[:, 5]]


@register_model("torch", split_detections=split_yolo_detections)
def build_yolo11_nms(path):
    # Otherwise Ultralytics reports usage, installs packages, and writes settings to the home directory.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(path.parent))
    import torch
    from ultralytics import YOLO

    from tests.benchmarks.corpus.torch_export import randomize_batch_norm

    yolo = YOLO("yolo11n.yaml")
    images = load_image_batch(640, 640)
    randomize_batch_norm(yolo.model, lambda: yolo.model(torch.from_numpy(images)))
    # The initial biases put every score far under the threshold.
    for block in yolo.model.model[-1].cv3:
        block[-1].weight.data *= 4
        block[-1].bias.data[:] = -5
    yolo.model.pt_path = str(path.with_suffix(".pt"))
    yolo.export(format="onnx", nms=True, simplify=False)
    return split_batch(images=images)


@register_model("torch")
def build_efficientnet(path):
    """EfficientNet-B0. Its last AveragePool has a 1280 x 1280 kernel over a 7 x 7 input."""
    from transformers import EfficientNetConfig, EfficientNetForImageClassification

    from tests.benchmarks.corpus.torch_export import export_image_model, export_with_torchscript

    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
    model = EfficientNetForImageClassification(EfficientNetConfig(num_labels=1000, **sizes))
    return export_image_model(export_with_torchscript, path, model, call=lambda model, images: model(images).logits)


@register_model("torch")
def build_kokoro(path):
    """The repository's voice files are not needed: the style vector is random."""
    from huggingface_hub import hf_hub_download

    repository = "onnx-community/Kokoro-82M-v1.0-ONNX"
    shutil.copy(hf_hub_download(repository, "onnx/model.onnx"), path)
    vocabulary = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_text())["model"]["vocab"]
    token_ids = [0, *(vocabulary[phoneme] for phoneme in "həlˈoʊ"), 0]
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return [{"input_ids": np.array([token_ids]), "style": style, "speed": np.float32([1])}]


@register_model("torch")
def build_kokoro_fed_spectrum(path):
    """Kokoro with the spectrum of its harmonic source as an input, which has the value that onnxruntime computes.

    That spectrum's phase is an arctangent of rounding errors, so onnxruntime's optimization levels disagree on it too.
    """
    import onnx

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    (feeds,) = build_kokoro(path)
    model = onnx.load(path)
    graph = model.graph
    spectrum = next(node.input[0] for node in graph.node if node.name.endswith("noise_convs.0/Conv"))
    graph.output.add(name=spectrum)
    (feeds["spectrum"],) = onnxruntime.InferenceSession(model.SerializeToString()).run([spectrum], feeds)
    del graph.output[-1]
    graph.input.append(onnx.helper.make_tensor_value_info("spectrum", onnx.TensorProto.FLOAT, [1, 22, "frames"]))
    for node in graph.node:
        node.input[:] = ["spectrum" if name == spectrum else name for name in node.input]
    onnx.save(model, path)
    return [feeds]
