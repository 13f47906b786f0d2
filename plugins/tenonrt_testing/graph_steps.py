"""The steps of a random graph. Each adds a few nodes that consume `x`, or returns None if it does not apply.

Every step is a continuous function, so that a rounding difference stays small.
"""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from tenonrt_testing.graph_builder import GraphBuilder, Tensor, count_elements, is_static, make_static_dim

ONE = make_static_dim(1)


def add_unary(builder: GraphBuilder, x: Tensor) -> Tensor:
    op_types = ["Abs", "Erf", "HardSigmoid", "Identity", "LeakyRelu", "Neg", "Relu", "Sigmoid", "Softplus", "Tanh"]
    return x._replace(name=builder.add_node(builder.random.choice(op_types), x.name), bound=x.bound + 1)


def add_binary(builder: GraphBuilder, x: Tensor) -> Tensor:
    shape = [size if builder.random.random() < 0.7 else ONE for size in x.shape]
    other = builder.choose_operand(
        shape[builder.random.randint(0, len(shape)) if builder.random.random() < 0.4 else 0 :]
    )
    a, b = builder.random.sample([x.name, other.name], 2)
    op_type = builder.random.choice(["Add", "Add", "Div", "Max", "Min", "Mul", "Sub", "Where"])
    if op_type == "Div":
        b = builder.add_node("Add", builder.add_node("Abs", b), builder.add_constant(1, np.float32))
    name = (
        builder.add_node(op_type, builder.add_node("Greater", a, b), a, b)
        if op_type == "Where"
        else builder.add_node(op_type, a, b)
    )
    return Tensor(name, x.shape, x.bound * other.bound if op_type == "Mul" else x.bound + other.bound)


def add_identity_pattern(builder: GraphBuilder, x: Tensor) -> Tensor:
    if builder.random.random() < 0.5:
        return x._replace(name=builder.add_node("Mul", x.name, builder.add_constant(1, np.float32)))
    widened = builder.add_node("Cast", x.name, to=TensorProto.DOUBLE)
    return x._replace(name=builder.add_node("Cast", widened, to=TensorProto.FLOAT))


def add_transpose(builder: GraphBuilder, x: Tensor) -> Tensor:
    permutation = builder.random.sample(range(len(x.shape)), len(x.shape))
    return Tensor(
        builder.add_node("Transpose", x.name, perm=permutation), tuple(x.shape[axis] for axis in permutation), x.bound
    )


def add_reshape(builder: GraphBuilder, x: Tensor) -> Tensor:
    """Merges an axis with the next one, or splits it."""
    axis = builder.random.randrange(len(x.shape))
    sizes = [builder.add_dim_tensor(x, other) for other in range(len(x.shape))]
    size = x.shape[axis]
    shape = list(x.shape)
    if axis + 1 < len(shape) and builder.random.random() < 0.5:
        sizes[axis : axis + 2] = [builder.add_node("Mul", *sizes[axis : axis + 2])]
        shape[axis : axis + 2] = [count_elements(shape[axis : axis + 2])]
    else:
        factor = next(factor for factor in (3, 2, 1) if all(value % factor == 0 for value in size))
        sizes[axis : axis + 1] = [
            builder.add_node("Div", sizes[axis], builder.add_constant([factor])),
            builder.add_constant([factor]),
        ]
        shape[axis : axis + 1] = [tuple(value // factor for value in size), make_static_dim(factor)]
    name = builder.add_node("Reshape", x.name, builder.add_node("Concat", *sizes, axis=0), allowzero=1)
    return Tensor(name, tuple(shape), x.bound)


def add_unit_axis_op(builder: GraphBuilder, x: Tensor) -> Tensor:
    """Squeezes, expands or inserts an axis of size 1."""
    axis = builder.choose_axis(x)
    if x.shape[axis] != ONE:
        name = builder.add_node("Unsqueeze", x.name, builder.add_constant([axis % len(x.shape)]))
        return Tensor(name, x.replace_axis(axis, ONE, x.shape[axis]), x.bound)
    if builder.random.random() < 0.5:
        return Tensor(builder.add_node("Squeeze", x.name, builder.add_constant([axis])), x.replace_axis(axis), x.bound)
    sizes = [1] * len(x.shape)
    sizes[axis] = 3
    return Tensor(
        builder.add_node("Expand", x.name, builder.add_constant(sizes)),
        x.replace_axis(axis, make_static_dim(3)),
        x.bound,
    )


def add_slice(builder: GraphBuilder, x: Tensor) -> Tensor:
    max_index = 2**63 - 1
    axis = builder.choose_axis(x)
    bounds = builder.random.choice(
        [(0, max_index, 1), (1, max_index, 1), (0, -1, 1), (1, 6, 2), (-3, max_index, 1), (-1, -max_index, -1)]
    )
    start, end, step = (builder.add_constant([bound]) for bound in bounds)
    size = tuple(len(range(value)[slice(*bounds)]) for value in x.shape[axis])
    return Tensor(
        builder.add_node("Slice", x.name, start, end, builder.add_constant([axis]), step),
        x.replace_axis(axis, size),
        x.bound,
    )


def add_concat(builder: GraphBuilder, x: Tensor) -> Tensor:
    axis = builder.choose_axis(x)
    other = builder.choose_operand(
        x.replace_axis(axis, builder.random.choice([x.shape[axis], ONE, make_static_dim(3)]))
    )
    name = builder.add_node("Concat", *builder.random.sample([x.name, other.name], 2), axis=axis)
    size = tuple(a + b for a, b in zip(x.shape[axis], other.shape[axis]))
    return Tensor(name, x.replace_axis(axis, size), max(x.bound, other.bound))


def add_gather(builder: GraphBuilder, x: Tensor) -> Tensor | None:
    axis = builder.choose_axis(x)
    shape = builder.random.choice([(), (1,), (4,), (2, 3)])
    min_size = min(x.shape[axis])
    if min_size == 0:
        return None
    name = builder.add_node(
        "Gather", x.name, builder.add_constant(builder.element_rng.integers(-min_size, min_size, shape)), axis=axis
    )
    return Tensor(name, x.replace_axis(axis, *map(make_static_dim, shape)), x.bound)


def add_pad(builder: GraphBuilder, x: Tensor) -> Tensor:
    axis = builder.choose_axis(x)
    before = builder.random.randint(0, 2)
    after = builder.random.randint(0, 2)
    mode = builder.random.choice(["constant", "edge", "reflect"]) if min(x.shape[axis]) > 2 else "constant"
    fill = builder.add_constant(builder.random.choice([0, 0.5]), np.float32)
    name = builder.add_node(
        "Pad", x.name, builder.add_constant([before, after]), fill, builder.add_constant([axis]), mode=mode
    )
    return Tensor(name, x.replace_axis(axis, tuple(value + before + after for value in x.shape[axis])), x.bound + 0.5)


def add_reduction(builder: GraphBuilder, x: Tensor) -> Tensor:
    axes = builder.random.sample(range(len(x.shape)), builder.random.randint(1, min(2, len(x.shape))))
    reduced_count = count_elements([x.shape[axis] for axis in axes])
    keepdims = builder.random.randint(0, 1)
    op_type = builder.random.choice(["Max", "Mean", "Min", "Sum"]) if min(reduced_count) else "Sum"
    name = builder.add_node(f"Reduce{op_type}", x.name, builder.add_constant(axes), keepdims=keepdims)
    if op_type == "Sum":
        name = builder.add_node("Div", name, builder.add_constant(max(*reduced_count, 1) ** 0.5, np.float32))
    shape = [ONE if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
    return Tensor(name, tuple(shape), 2 * x.bound)


def add_softmax(builder: GraphBuilder, x: Tensor) -> Tensor:
    op_type = builder.random.choice(["Softmax", "Softmax", "LogSoftmax"])
    return Tensor(
        builder.add_node(op_type, x.name, axis=builder.choose_axis(x)),
        x.shape,
        1 if op_type == "Softmax" else 2 * x.bound + 5,
    )


def add_matmul(builder: GraphBuilder, x: Tensor) -> Tensor | None:
    if len(x.shape) < 2 or max(x.shape[-1]) > 64:
        return None
    columns = builder.random.choice([x.shape[-2], ONE, make_static_dim(5), make_static_dim(16), make_static_dim(35)])
    other = builder.choose_operand([*(x.shape[:-2] if builder.random.random() < 0.3 else ()), x.shape[-1], columns])
    name = builder.add_node("MatMul", x.name, other.name)
    if is_static(columns) and builder.random.random() < 0.5:
        name = builder.add_node("Add", name, builder.add_weights(columns[0]))
    return Tensor(name, x.replace_axis(-1, columns), x.bound * other.bound * max(x.shape[-1]) ** 0.5 + 1)


def add_conv_or_pool(builder: GraphBuilder, x: Tensor) -> Tensor | None:
    """A convolution or a pooling, perhaps after a Pad or before a BatchNormalization."""
    if len(x.shape) not in (3, 4) or not is_static(x.shape[1]) or min(count_elements(x.shape[1:])) == 0:
        return None
    choose = builder.random.choice
    channels = x.shape[1][0]
    name = x.name
    kernel = [choose(range(1, min(3, *size) + 1)) for size in x.shape[2:]]
    strides = [choose([1, 1, 2]) for _ in kernel]
    pads = [choose(range(size)) for size in kernel * 2]
    sizes = [
        tuple((value + before + after - width) // stride + 1 for value in size)
        for size, before, after, width, stride in zip(x.shape[2:], pads, pads[len(kernel) :], kernel, strides)
    ]
    op_type = choose(["Conv", "Conv", "MaxPool", "AveragePool"])
    if op_type != "Conv":
        name = builder.add_node(op_type, name, kernel_shape=kernel, strides=strides, pads=pads)
        return Tensor(name, (*x.shape[:2], *sizes), x.bound)
    if builder.random.random() < 0.3:
        name = builder.add_node(
            "Pad", name, builder.add_constant([0, 0, *pads[: len(kernel)], 0, 0, *pads[len(kernel) :]])
        )
        pads = [0] * len(pads)
    group = choose([1, 1, channels])
    output_channels = group * choose([1, 2] if group > 1 else [1, 4, 17])
    group_channels = channels // group
    filters = builder.add_weights(
        output_channels, group_channels, *kernel, scale=float(group_channels * np.prod(kernel)) ** -0.5
    )
    bias = [builder.add_weights(output_channels)] if builder.random.random() < 0.5 else []
    name = builder.add_node("Conv", name, filters, *bias, strides=strides, pads=pads, group=group)
    if builder.random.random() < 0.4:
        variance = builder.add_constant(builder.element_rng.uniform(1, 2, output_channels), np.float32)
        name = builder.add_node(
            "BatchNormalization", name, *(builder.add_weights(output_channels) for _ in range(3)), variance
        )
    return Tensor(name, (x.shape[0], make_static_dim(output_channels), *sizes), 2 * x.bound + 3)


ANY_RANK_STEPS: list[Callable[[GraphBuilder, Tensor], Tensor | None]] = [
    add_unary,
    add_binary,
    add_binary,
    add_identity_pattern,
]
NONSCALAR_STEPS: list[Callable[[GraphBuilder, Tensor], Tensor | None]] = [
    *(add_transpose, add_reshape, add_unit_axis_op, add_slice, add_concat, add_gather, add_pad),
    *(add_reduction, add_softmax, add_matmul, add_matmul, add_conv_or_pool, add_conv_or_pool),
]
