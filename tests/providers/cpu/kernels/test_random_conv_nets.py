"""Random convolutional networks with shared and concatenated tensors, which mix the layouts and the generators."""

import random

import numpy as np
import pytest

from tests.support.compiler import assert_matches_reference, build_model, generate_floats


class RandomConvNet:
    """Every value has the input's height and width, so any two can be concatenated.

    A layer method takes the name of its input and that input's channel count.
    """

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.nodes = []
        self.weights = {}
        self.channel_counts = {"x": self.rng.choice([3, 8, 20])}

    def add_weight(self, array):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(array)
        return name

    def add_node(self, text, channel_count):
        name = f"v{len(self.nodes)}"
        self.nodes.append(f"{name} = {text}")
        self.channel_counts[name] = channel_count
        return name

    def add_conv(self, x, channel_count):
        kernel_shape = self.rng.choices([1, 3, 3, 5], k=2)
        dilations = self.rng.choices([1, 1, 1, 2], k=2)
        pads = [size // 2 * dilation for size, dilation in zip(kernel_shape, dilations)]
        group = self.rng.choice([1, 1, channel_count])
        filter_count = channel_count if group > 1 else self.rng.choice([8, 12, 24, 32, 37])
        fan_in = channel_count // group * np.prod(kernel_shape)
        weights = generate_floats(filter_count, channel_count // group, *kernel_shape) / np.float32(np.sqrt(fan_in))
        attributes = f"dilations={dilations}, pads={pads * 2}, group={group}"
        self.add_node(f"Conv <{attributes}> ({x}, {self.add_weight(weights)})", filter_count)

    def add_pool(self, x, channel_count):
        kernel_shape = self.rng.choices([1, 3], k=2)
        op_type = self.rng.choice(["MaxPool", "AveragePool"])
        pads = [size // 2 for size in kernel_shape]
        self.add_node(f"{op_type} <kernel_shape={kernel_shape}, pads={pads * 2}> ({x})", channel_count)

    def add_concat(self, x, channel_count):
        others = self.rng.choices(list(self.channel_counts), k=self.rng.randint(1, 2))
        total_count = channel_count + sum(map(self.channel_counts.get, others))
        self.add_node(f"Concat <axis=1> ({', '.join([*others, x])})", total_count)

    def add_residual(self, x, channel_count):
        candidates = [name for name, count in self.channel_counts.items() if count == channel_count]
        self.add_node(f"Add({x}, {self.rng.choice(candidates)})", channel_count)

    def add_activation(self, x, channel_count):
        activation = self.rng.choice(["Relu", "Gelu", "Tanh", "Softmax <axis=1>", "Softmax"])
        self.add_node(f"{activation} ({x})", channel_count)

    def add_group_norm(self, x, channel_count):
        group_count = self.rng.choice([count for count in range(1, channel_count + 1) if channel_count % count == 0])
        scale = self.add_weight(generate_floats(channel_count))
        attributes = f"num_groups={group_count}, epsilon=0.1"
        self.add_node(f"GroupNormalization <{attributes}> ({x}, {scale}, {scale})", channel_count)

    def add_upsample_and_pool(self, x, channel_count):
        weights = self.add_weight(generate_floats(channel_count, 9, 4, 2) / channel_count)
        upsampled = self.add_node(f"ConvTranspose <strides=[2,2], pads=[1,0,1,0]> ({x}, {weights})", 9)
        del self.channel_counts[upsampled]
        self.add_node(f"MaxPool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]> ({upsampled})", 9)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(4, 60))])
def test_a_random_network_matches_the_reference(seed):
    net = RandomConvNet(seed)
    rng = net.rng
    layer_types = [
        *[net.add_conv] * 3,
        net.add_pool,
        net.add_concat,
        net.add_residual,
        net.add_activation,
        net.add_group_norm,
        net.add_upsample_and_pool,
    ]
    for add_layer in rng.choices(layer_types, k=7):
        add_layer(*rng.choice(list(net.channel_counts.items())[-2:]))
    output_names = list(net.channel_counts)[1:][-rng.randint(1, 2) :]
    outputs = ", ".join(f"float[] {name}" for name in output_names)
    height, width = (rng.choice([3, 9, 16, 35]) for _ in range(2))
    is_static = rng.random() < 0.5
    channel_count = net.channel_counts["x"]
    declared = f"float[n,{channel_count},{height},{width}] x" if is_static else f"float[n,{channel_count},h,w] x"
    source = build_model(f"({declared}) => ({outputs}) {{ {' '.join(net.nodes)} }}", 21, **net.weights)
    shapes = [(2, height, width), (1, height, width) if is_static else (1, 2, 1)]
    assert_matches_reference(source, [{"x": generate_floats(n, channel_count, h, w)} for n, h, w in shapes])
