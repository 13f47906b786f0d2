"""Both of PyTorch's exporters. Each model is exported at one size and run at others."""

import functools
import tempfile
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="`make test-exporters` installs PyTorch")

from tests.integration.exporters.assertions import assert_matches_source_library, parametrize_providers  # noqa: E402
from tests.integration.exporters.torch_architectures import ARCHITECTURES, DYNAMO  # noqa: E402

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]
EXPORTED_SIZE = (2, 8)
RUN_SIZES = [(3, 11), (1, 5), (2, 8)]


def randomize_weights(model, example):
    """Initial weights include zeros and ones, which would hide a dropped bias, scale or statistic."""
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.train()
        else:
            layer.training = False
    model(*example)
    return model.eval()


def export_model(model, exporter, example, other):
    """Axes on which `example` and `other` differ are dynamic."""
    names = [f"input_{index}" for index in range(len(example))]
    axes = {
        name: [axis for axis in range(example_input.ndim) if example_input.shape[axis] != other_input.shape[axis]]
        for name, example_input, other_input in zip(names, example, other)
    }
    if exporter == DYNAMO:
        shapes = torch.export.ShapesCollection()
        for value, dynamic_axes in zip(example, axes.values()):
            shapes[value] = dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC)
        options = {"dynamic_shapes": shapes.dynamic_shapes(model, example), "external_data": False, "verbose": False}
    else:
        options = {"dynamic_axes": axes, "dynamo": False}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        torch.onnx.export(model, example, path, input_names=names, **options)
        return path.read_bytes()


def to_arrays(tensors):
    return [tensor.numpy() for tensor in (tensors if isinstance(tensors, tuple) else [tensors])]


@functools.cache
@torch.no_grad()
def export_architecture(name, exporter):
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    example, *runs = (architecture.make_inputs(*size) for size in (EXPORTED_SIZE, *RUN_SIZES))
    model = randomize_weights(architecture.build_network(), architecture.make_inputs(8, 11))
    cases = [(to_arrays(inputs), to_arrays(model(*inputs))) for inputs in runs]
    return export_model(model, exporter, example, runs[0]), cases


@parametrize_providers
@pytest.mark.parametrize(
    ("name", "exporter"),
    [(name, exporter) for name, architecture in ARCHITECTURES.items() for exporter in architecture.exporters],
)
def test_exported_network_matches_pytorch(name, exporter, provider):
    model, cases = export_architecture(name, exporter)
    assert_matches_source_library(model, provider, cases)
