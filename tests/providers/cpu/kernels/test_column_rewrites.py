import numpy as np
import onnx
import onnxruntime
import pytest

import tenonrt
from tenonrt_cpu.kernels.staging import Staging


@pytest.mark.parametrize("channel_count", [3, 8])
def test_statistics_of_few_channels_are_not_broadcast_over_the_rows(channel_count, monkeypatch):
    """Merging the row and channel loops would repeat each reduction for every row, in a buffer of rows x rows."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]> g (float[2, 600, {channel_count}] x) => (float[2, 600, c] y) {{
            shape = Constant<value_ints = [{channel_count}]>()
            scale = ConstantOfShape<value = float[1] {{1.5}}>(shape)
            channels_first = Transpose<perm = [0, 2, 1]>(x)
            normalized = InstanceNormalization(channels_first, scale, scale)
            y = Transpose<perm = [0, 2, 1]>(normalized) }}""").SerializeToString()
    staged_sizes = []
    add_kernel = Staging.add_kernel

    def record_kernel(staging, kernel):
        staged_sizes.append(kernel.buffer.size)
        add_kernel(staging, kernel)

    monkeypatch.setattr(Staging, "add_kernel", record_kernel)
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 600, channel_count), np.float32)}
    (actual,) = tenonrt.InferenceSession(model).run(None, feeds)
    (expected,) = onnxruntime.InferenceSession(model).run(None, feeds)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert max(staged_sizes, default=0) <= feeds["x"].size
