"""Trains the demo's model and saves its held-out digits: `python -m tenonrt_tools.demo.train`, with the `full` extra.

The data is scikit-learn's bundled copy of the test set of "Optical Recognition of Handwritten Digits", by E. Alpaydin
and C. Kaynak, from the UCI Machine Learning Repository: 1,797 images of 8×8 pixels.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from tenonrt_tools.demo import HELD_OUT_PATH, MODEL_PATH, to_images


def build_stage(in_channels: int, out_channels: int) -> list[Any]:
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(), nn.MaxPool2d(2)]


def train_network(pixels: NDArray[Any], labels: NDArray[Any]) -> Any:
    torch.manual_seed(0)
    images = torch.from_numpy(to_images(pixels))
    targets = torch.from_numpy(labels)
    network = nn.Sequential(*build_stage(1, 16), *build_stage(16, 32), nn.Flatten(), nn.Linear(32 * 2 * 2, 10))
    optimizer = torch.optim.AdamW(network.parameters(), lr=2e-3)
    for _ in range(20):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), targets[batch]).backward()
            optimizer.step()
    return network.append(nn.Softmax(dim=1)).eval()


def main() -> None:
    digits = load_digits()
    pixels, test_pixels, labels, test_labels = train_test_split(
        digits.images.astype(np.uint8), digits.target, test_size=100, stratify=digits.target, random_state=0
    )
    network = train_network(pixels, labels)
    test_images = torch.from_numpy(to_images(test_pixels))
    correct_count = np.count_nonzero(network(test_images).argmax(1).numpy() == test_labels)
    print(f"{correct_count} of {len(test_labels)} held-out digits correct")
    np.savez_compressed(HELD_OUT_PATH, pixels=test_pixels, labels=test_labels)
    torch.onnx.export(
        network,
        (test_images,),
        MODEL_PATH,
        input_names=["images"],
        output_names=["probabilities"],
        dynamic_axes={"images": {0: "batch"}, "probabilities": {0: "batch"}},
        do_constant_folding=False,  # Leaves BatchNormalization for the runtime to fold.
        dynamo=False,
    )


if __name__ == "__main__":
    main()
