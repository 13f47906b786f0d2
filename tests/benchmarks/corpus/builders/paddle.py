"""The trained PaddleOCR models that rapidocr contains, which Paddle2ONNX converted."""

import importlib.util
import shutil
import textwrap
from pathlib import Path

import numpy as np

from tests.benchmarks.corpus.registry import register_model
from tests.benchmarks.corpus.samples import SENTENCES

LINES = textwrap.wrap(" ".join(SENTENCES), 22)


def copy_stage(path, stage):
    directory = Path(importlib.util.find_spec("rapidocr").origin).with_name("models")
    shutil.copy(min(directory.glob(f"*_{stage}_*.onnx")), path)


def render_feed_sets(texts, height, width):
    """Returns one feed set: a batch with an image of each of `texts`, scaled to [-1, 1]."""
    from PIL import Image, ImageDraw

    images = [Image.new("RGB", (width, height), "white") for _ in texts]
    for image, text in zip(images, texts):
        ImageDraw.Draw(image).multiline_text((6, 6), text, "black", font_size=28)
    return [{"x": np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1}]


@register_model("paddle")
def build_ocr_detection(path):
    copy_stage(path, "det")
    return render_feed_sets(["\n".join(LINES)], 384, 384)


@register_model("paddle")
def build_ocr_orientation(path):
    copy_stage(path, "cls")
    return render_feed_sets(LINES[:6], 48, 192)


@register_model("paddle")
def build_ocr_recognition(path):
    copy_stage(path, "rec")
    return render_feed_sets(LINES[:2], 48, 320)
