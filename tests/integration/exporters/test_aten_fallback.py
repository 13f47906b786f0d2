"""An export that keeps one of PyTorch's ATen operators."""

import io
from typing import Literal

import numpy as np
import pytest

import tenonrt
from tenonrt.plugin import operator

torch = pytest.importorskip("torch", reason="`make test-exporters` installs PyTorch")
pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]


class Network(torch.nn.Linear):
    def forward(self, x):
        return torch.special.i0(super().forward(x)).sqrt()


def bessel_i0(xp, x, *, operator: Literal["i0"] = "i0", overload_name: str = ""):
    return np.i0(x)


@pytest.mark.parametrize("export_type_name", ["ONNX_ATEN_FALLBACK", "ONNX_FALLTHROUGH"])
def test_aten_node_runs_once_its_operator_is_registered(export_type_name):
    torch.manual_seed(0)
    network = Network(4, 3)
    x = torch.randn(2, 4)
    file = io.BytesIO()
    export_type = getattr(torch.onnx.OperatorExportTypes, export_type_name)
    torch.onnx.export(network, (x,), file, input_names=["x"], dynamo=False, operator_export_type=export_type)
    with pytest.raises(tenonrt.NotImplemented, match="aten"):
        tenonrt.InferenceSession(file.getvalue())
    options = tenonrt.SessionOptions()
    options.register_custom_ops_library(operator("ATen", domain="org.pytorch.aten")(bessel_i0))
    options.register_custom_ops_library(operator("i0", domain="org.pytorch.aten")(bessel_i0))
    (y,) = tenonrt.InferenceSession(file.getvalue(), options).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(y, network(x).detach().numpy(), rtol=1e-5, strict=True)
