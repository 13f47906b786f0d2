"""The activations, products and normalizations that onnxruntime's optimizers fuse."""

from itertools import product
from typing import Any

import numpy as np

from tenonrt_testing import Sample, tensor

IDS = np.array([[1, 5, 0], [6, 6, 2]], np.int32)
SEGMENTS = np.array([[0, 1, 1], [0, 0, 1]], np.int32)
MASK = np.array([[1, 1, 1], [1, 1, 0]], np.int32)
IMAGE = tensor(2, 4, 5, 6)
FILTERS = tensor(6, 4, 3, 3, low=-1, high=1)
TOKENS = tensor(2, 3, 8)
VECTOR = tensor(8)
CONV_ACTIVATIONS = {"Relu": None, "Tanh": None, "Sigmoid": None, "LeakyRelu": [0.2], "Clip": [-1.0, 2.0]}
CONV_ACTIVATIONS |= {"HardSigmoid": [0.1, 0.4], "HardSwish": None}
GEMM_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}


def make_contrib_sample(op_type: str, *operands: Any, **attributes: Any) -> Sample:
    """A sample of com.microsoft. An attribute that is None is left out."""
    present = {name: value for name, value in attributes.items() if value is not None}
    return Sample(f"com.microsoft::{op_type}", *operands, **present)


def make_embedding_sample(ids: Any = IDS, segments: Any = SEGMENTS, *optional_inputs: Any, **attributes: Any) -> Sample:
    tables = tensor(7, 8), tensor(4, 8), None if segments is None else tensor(2, 8)
    return make_contrib_sample(
        "EmbedLayerNormalization", ids, segments, *tables, VECTOR, VECTOR, *optional_inputs, **attributes
    )


SAMPLES = [
    make_contrib_sample("Gelu", TOKENS),
    make_contrib_sample("Gelu", tensor()),
    make_contrib_sample("Gelu", IDS).refused("must be one of"),
    make_contrib_sample("Gelu", TOKENS).outputs(2).refused("gives at most 1"),
    *(make_contrib_sample(name, x, VECTOR) for name in ("BiasGelu", "FastGelu") for x in (TOKENS, VECTOR)),
    *(make_contrib_sample(name, TOKENS, tensor(1)).refused("input 'bias'") for name in ("BiasGelu", "FastGelu")),
    make_contrib_sample("BiasGelu", TOKENS).refused("'bias' is required"),
    make_contrib_sample("FastGelu", TOKENS),
    *(make_contrib_sample("QuickGelu", TOKENS, alpha=alpha) for alpha in (None, 1.0, -0.5)),
    *(
        make_contrib_sample("FusedConv", IMAGE, FILTERS, tensor(6), activation=name, activation_params=parameters)
        for name, parameters in CONV_ACTIVATIONS.items()
    ),
    make_contrib_sample(
        "FusedConv", IMAGE, FILTERS, None, tensor(2, 6, 3, 3), activation="Relu", pads=[1] * 4, strides=[2, 2]
    ),
    make_contrib_sample(
        "FusedConv", IMAGE, tensor(6, 2, 2, 2), tensor(6), tensor(2, 6, 3, 5), group=2, dilations=[2, 1]
    ),
    make_contrib_sample(
        "FusedConv", tensor(1, 2, 7), tensor(3, 2, 2), activation="Relu", auto_pad="SAME_LOWER", kernel_shape=[2]
    ),
    make_contrib_sample("FusedConv", IMAGE, FILTERS, activation="Cosine").refused("'activation' is 'Cosine'"),
    make_contrib_sample("FusedConv", IMAGE, FILTERS, activation="Clip", activation_params=[0.0]).refused("min and max"),
    make_contrib_sample("FusedConv", IMAGE, FILTERS, None, tensor(6)).refused("input 'z'"),
    *(
        make_contrib_sample("FusedGemm", tensor(3, 4), tensor(4, 5), tensor(5), activation=name, **attributes)
        for name, keys in GEMM_ACTIVATIONS.items()
        for attributes in [{f"activation_{key}": value for key, value in zip(keys, (0.3, 0.6))}]
    ),
    make_contrib_sample("FusedGemm", tensor(4, 3), tensor(5, 4), activation="Relu", transA=1, transB=1, alpha=0.5),
    make_contrib_sample("FusedGemm", tensor(3, 4), tensor(4, 5), tensor(3, 1), activation="Tanh", alpha=0.1, beta=-0.5),
    make_contrib_sample("FusedGemm", tensor(3, 4), tensor(4, 5), activation="Elu").refused("a value for alpha"),
    make_contrib_sample("FusedMatMul", tensor(2, 3, 4), tensor(5, 4), transB=1, alpha=0.25).over("f4", "f8"),
    *(
        make_contrib_sample("FusedMatMul", *[tensor(3, 3, 3, 3)] * 2, transA=a, transB=b, transBatchA=c, transBatchB=d)
        for a, b, c, d in product([0, 1], repeat=4)
    ),
    make_contrib_sample("FusedMatMul", tensor(3, 2, 4), tensor(5, 2, 4), transB=1, transBatchA=1, transBatchB=1),
    make_contrib_sample("FusedMatMul", tensor(4), tensor(2, 5, 4), transA=1, transB=1),
    make_contrib_sample("FusedMatMul", tensor(4, 3), tensor(4), transA=1, transB=1).gives(
        lambda a, b: a.T @ b, because="it is MatMul after a Transpose, and onnxruntime misreads this case"
    ),
    make_contrib_sample("FusedMatMul", tensor(3, 4), tensor(4, 5), transB=1).refused("inner sizes"),
    make_contrib_sample("FusedMatMul", tensor(3, 4), tensor(4, 5), transBatchA=1).refused(
        "each rank must be at least 3"
    ),
    make_contrib_sample("SparseToDenseMatMul", tensor(4, 3), tensor(5, 4), transA=1, transB=1, alpha=2.0)
    .over("f4", "f8", "i4", "i8", "u4", "u8")
    .gives(lambda a, b: 2 * a.T @ b.T, because="it is a product, and onnxruntime takes only a sparse feed"),
    make_contrib_sample("SparseToDenseMatMul", tensor(3, 4), tensor(5, 4)).refused("inner sizes"),
    make_contrib_sample(
        "NhwcMaxPool", tensor(2, 5, 6, 3, high=99), kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1]
    ).over("u1", "i1"),
    make_contrib_sample(
        "NhwcMaxPool", tensor(1, 8, 3, high=99), kernel_shape=[2], strides=[2], dilations=[2], ceil_mode=1
    ).over("u1"),
    make_contrib_sample("NhwcMaxPool", tensor(1, 8, 3), kernel_shape=[2, 2]).over("u1").refused("must have rank 4"),
    make_contrib_sample("TransposeMatMul", tensor(2, 4, 3), tensor(4, 5), transA=1, alpha=2.0),
    *(
        sample
        for name, beta in [("SkipLayerNormalization", [VECTOR]), ("SkipSimplifiedLayerNormalization", [])]
        for sample in [
            make_contrib_sample(name, TOKENS, TOKENS, VECTOR),
            make_contrib_sample(name, TOKENS, TOKENS, VECTOR, *beta, VECTOR, epsilon=0.5).outputs(4),
            make_contrib_sample(name, TOKENS, tensor(1, 3, 8), VECTOR, *beta),
            make_contrib_sample(name, TOKENS, tensor(3, 8), VECTOR, *beta),
            make_contrib_sample(name, tensor(3, 8), tensor(3, 8), VECTOR, *beta),
            make_contrib_sample(name, TOKENS, tensor(2, 1, 8), VECTOR).refused("input 'skip'"),
            make_contrib_sample(name, TOKENS, TOKENS, tensor(1)).refused("input 'gamma'"),
            make_contrib_sample(name, VECTOR, VECTOR, VECTOR).refused("rank 2 or 3"),
        ]
    ),
    Sample("SimplifiedLayerNormalization", TOKENS, VECTOR).opsets(17),
    Sample("SimplifiedLayerNormalization", TOKENS, tensor(3, 8), axis=1, epsilon=0.5).opsets(14).outputs(2),
    Sample("SimplifiedLayerNormalization", TOKENS, tensor(3)).opsets(17).refused("does not broadcast"),
    make_embedding_sample(IDS, SEGMENTS, MASK).outputs(3),
    make_embedding_sample(IDS, None, epsilon=0.5).outputs(2),
    make_embedding_sample(IDS, SEGMENTS, None, SEGMENTS * 3, mask_index_type=0),
    make_embedding_sample(IDS, None, MASK[:, ::-1] * SEGMENTS, SEGMENTS[:1] * 2, mask_index_type=1).outputs(2),
    make_embedding_sample(IDS + 1).refused("index 7 is outside"),
    make_embedding_sample(np.zeros((1, 5), np.int32), None).refused("number of position embeddings"),
    make_embedding_sample(IDS, SEGMENTS[:1]).refused("input 'segment_ids'"),
    make_embedding_sample(IDS, SEGMENTS, MASK[0]).refused("input 'mask'"),
]
