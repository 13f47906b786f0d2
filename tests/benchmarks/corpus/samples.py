"""Photographs and text for the models' feeds."""

import numpy as np

SENTENCES = [
    "The council approved the new bridge on Tuesday, although residents of the east bank had objected to its cost.",
    "Preheat the oven, whisk two eggs with the sugar until pale, and fold in the flour one spoonful at a time.",
]


def load_photographs(height, width):
    """Returns two of scikit-image's photographs as uint8 arrays of shape (height, width, 3)."""
    from PIL import Image
    from skimage import data

    return [np.array(Image.fromarray(image).resize((width, height))) for image in (data.astronaut(), data.coffee())]


def load_image_batch(height, width):
    """Returns the photographs as float32 values in [0, 1], with shape (2, 3, height, width)."""
    images = np.stack(load_photographs(height, width)).transpose(0, 3, 1, 2)
    return np.ascontiguousarray(images, np.float32) / 255


def load_normalized_batch(height, width):
    return (load_image_batch(height, width) - 0.45) / 0.225


def split_batch(**batches):
    """Returns one feed set for each row of `batches`, with a batch size of 1."""
    return [{name: row[None] for name, row in zip(batches, rows)} for rows in zip(*batches.values())]
