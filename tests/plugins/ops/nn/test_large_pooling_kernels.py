"""Pooling with a kernel that is larger than its input."""

import numpy as np
import pytest

from tests.support.compiler import CPU, REFERENCE, build_no_fallback_options
from tests.support.models import assert_matches_onnxruntime, assert_same, create_session, generate_normal_floats

WINDOWS = {
    "ceil": "kernel_shape=[20,12], strides=[20,12], ceil_mode=1",
    "same": 'kernel_shape=[21,30], strides=[1,3], auto_pad="SAME_UPPER"',
    "padded": "kernel_shape=[15,9], pads=[12,4,9,8], strides=[2,5]",
    "dilated": "kernel_shape=[9,10], dilations=[2,3], pads=[8,9,8,9], strides=[1,2]",
}
NODES = {
    "max": "y, i = MaxPool <{}> (x)",
    "average": "y = AveragePool <{}> (x)  i = Shape(y)",
    "average-with-padding": "y = AveragePool <count_include_pad=1, {}> (x)  i = Shape(y)",
    "lp": "y = LpPool <{}> (x)  i = Shape(y)",
}


@pytest.mark.parametrize("provider", [REFERENCE, CPU])
@pytest.mark.parametrize("dims", ["7,11", pytest.param("h,w", marks=pytest.mark.full)])
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    "node", ["max", "average", *(pytest.param(name, marks=pytest.mark.full) for name in list(NODES)[2:])]
)
def test_it_matches_onnxruntime(node, window, dims, provider):
    model = f"g (float[2,3,{dims}] x) => (y, i) {{ {NODES[node].format(WINDOWS[window])} }}"
    shapes = [(7, 11)] if dims == "7,11" else [(7, 11), (40, 36), (3, 12), (7, 40)]
    feeds = [{"x": generate_normal_floats(2, 3, *shape)} for shape in shapes]
    assert_matches_onnxruntime(model, *feeds, providers=[provider], settings=build_no_fallback_options())


@pytest.mark.parametrize("provider", [REFERENCE, CPU])
@pytest.mark.parametrize("dims", ["7,7", "h,w"])
def test_memory_does_not_depend_on_the_kernel_size(dims, provider):
    """Padded to this kernel, the input would take 2.5 TB."""
    node = "y = AveragePool <kernel_shape=[100000,100000], strides=[100000,100000], ceil_mode=1> (x)"
    session = create_session(f"g (float[1,64,{dims}] x) => (y) {{ {node} }}", [provider], build_no_fallback_options())
    x = generate_normal_floats(1, 64, 7, 7)
    assert_same(session.run(None, {"x": x}), [np.mean(x, (2, 3), keepdims=True)])
