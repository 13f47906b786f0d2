"""The model and the held-out digits of `tenonrt demo`. `train.py` generates both files, and credits the data."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MODEL_PATH = Path(__file__).with_name("digits.onnx")
HELD_OUT_PATH = Path(__file__).with_name("held_out.npz")
MAX_PIXEL_VALUE = 16


def to_images(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Converts `pixels` of shape [batch, 8, 8] to the model's input, of shape [batch, 1, 8, 8] and range [0, 1]."""
    return (pixels[:, None] / MAX_PIXEL_VALUE).astype(np.float32)
