"""Prepares and exports PyTorch models. Only builders import this module."""

import numpy as np
import torch

from tests.benchmarks.corpus.samples import load_normalized_batch, split_batch
from tests.benchmarks.models import export_model


class CallWrapper(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def randomize_batch_norm(model, run):
    """Sets the running statistics from `run()`, so that random weights keep activations in a normal range.

    The scales are redrawn, because many architectures initialize some to 0, which would hide a branch's errors.
    """
    model.eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.BatchNorm3d):
            torch.nn.init.uniform_(layer.weight, 0.3, 0.7)
            torch.nn.init.uniform_(layer.bias, 0.0, 0.5)
            layer.momentum = 1.0
            layer.train()
    with torch.no_grad():
        run()
    return model.eval()


def export_with_torchscript(path, model, feeds, dynamic_axes, **options):
    """`dynamic_axes` maps input names to dicts from an axis to its name."""
    example = tuple(map(torch.from_numpy, feeds.values()))
    with torch.no_grad():
        torch.onnx.export(
            model.eval(), example, path, input_names=list(feeds), dynamic_axes=dynamic_axes, dynamo=False, **options
        )


def export_with_dynamo(path, model, feeds, dynamic_axes):
    """An axis in `dynamic_axes` must be longer than 1 in `feeds`, or the exporter makes it constant."""
    example = {name: torch.from_numpy(array) for name, array in feeds.items()}
    export_model(path, model, lambda model, *inputs: model(*inputs), example, [dynamic_axes[name] for name in feeds])


def export_image_model(export, path, model, size=224, call=lambda model, images: model(images)):
    """Exports `call(model, images)` with `export` and a dynamic batch size, and returns feed sets of one image."""
    images = load_normalized_batch(size, size)
    wrapper = CallWrapper(model, call)
    randomize_batch_norm(wrapper, lambda: wrapper(torch.from_numpy(images)))
    export(path, wrapper, {"images": images}, {"images": {0: "batch"}})
    return split_batch(images=images)


def export_text_encoder(export, path, model):
    """Exports the last hidden state, and returns one feed set: a batch of two sequences, of which one is padded."""
    ids = np.random.default_rng(0).integers(5, model.config.vocab_size, (2, 48))
    mask = (np.arange(48) < [[48], [31]]).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask}
    wrapper = CallWrapper(model, lambda model, ids, mask: model(input_ids=ids, attention_mask=mask)[0])
    export(path, wrapper, feeds, {name: {0: "batch", 1: "length"} for name in feeds})
    return [feeds]
