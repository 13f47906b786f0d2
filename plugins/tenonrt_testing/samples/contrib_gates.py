"""The gates and hyper-connections of com.microsoft."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, tensor
from tenonrt_testing.samples.contrib_attention import make_unit_tensor
from tenonrt_testing.samples.contrib_fused import make_contrib_sample
from tenonrt_testing.samples.contrib_quantized import draw_array

FLOATS = np.float32, np.float16
STREAMS = make_unit_tensor(2, 3, 4)
FLAT_STREAMS = make_unit_tensor(2, 12)
BRANCH_GATES = [make_unit_tensor(2, 3), make_unit_tensor(2, 3, 1), make_unit_tensor(2, 3, 4)]
HEAD_PARAMETERS = draw_array(np.float32, -2, 2, 4), draw_array(np.float32, -2, 0, 4)


def make_engram_sample(key: Any, *conv_norm_scale: Any) -> Sample:
    operands = [key, tensor(2, 3, 2, 4), tensor(2, 3, 4), tensor(2, 4), tensor(2, 4), *conv_norm_scale]
    return make_contrib_sample("EngramGate", *operands)


SAMPLES = [
    make_contrib_sample("GatedAdd", STREAMS, STREAMS, BRANCH_GATES[1]).over(*FLOATS),
    make_contrib_sample("GatedAdd", STREAMS, STREAMS, tensor(3, 1)).refused("'gate' must have rank 3"),
    make_contrib_sample("GatedAdd", STREAMS, STREAMS, STREAMS, tensor(4, 1)).refused("'gate_weight'"),
    make_contrib_sample("ScaledSiLU", tensor(2, 5), alpha=0.25).over(*FLOATS),
    make_contrib_sample("ScaledSiLU", tensor(2, 5), np.float16(-1.5), alpha=0.25),
    make_contrib_sample("ScaledSiLU", tensor(2, 5), tensor(2)).refused("scale"),
    make_contrib_sample("LinearAttentionGate", tensor(2, 3, 4), *HEAD_PARAMETERS, STREAMS).outputs(2).over(*FLOATS),
    make_contrib_sample("LinearAttentionGate", tensor(2, 3, 4, low=-200, high=200), *HEAD_PARAMETERS),
    make_contrib_sample("LinearAttentionGate", STREAMS, *HEAD_PARAMETERS).outputs(2).refused("needs the input 'b'"),
    make_contrib_sample("LinearAttentionGate", tensor(2, 3, 5), *HEAD_PARAMETERS).refused("'dt_bias'"),
    make_contrib_sample("GatedRMSNorm", FLAT_STREAMS, tensor(4), tensor(2, 12)).over(*FLOATS),
    make_contrib_sample("GatedRMSNorm", STREAMS, tensor(4), STREAMS, activation="sigmoid", epsilon=0.1),
    make_contrib_sample("GatedRMSNorm", STREAMS, tensor(3), STREAMS).refused("a multiple of the size of 'scale'"),
    make_engram_sample(tensor(2, 3, 2, 4), tensor(2, 4)).outputs(2).over(*FLOATS),
    make_engram_sample(tensor(2, 3, 2, 4, low=0, high=0)),
    make_engram_sample(tensor(2, 3, 2, 4)).outputs(2).refused("'conv_norm_scale'"),
    make_engram_sample(tensor(2, 3, 2, 5)).refused("'query'"),
    make_contrib_sample("BranchwiseRMSNorm", STREAMS, epsilon=0.1).over(*FLOATS),
    *(
        make_contrib_sample("BranchwiseRMSNorm", FLAT_STREAMS, scale, num_branches=3)
        for scale in (tensor(12), tensor(3, 4), draw_array(np.float16, -2, 2, 4))
    ),
    make_contrib_sample("BranchwiseRMSNorm", STREAMS, tensor(5)).refused("'scale'"),
    make_contrib_sample("BranchwiseRMSNorm", FLAT_STREAMS, num_branches=5).refused("a multiple of num_branches"),
    *(make_contrib_sample("HyperConnectionPreMix", STREAMS, gate).over(*FLOATS) for gate in BRANCH_GATES),
    make_contrib_sample("HyperConnectionPreMix", FLAT_STREAMS, FLAT_STREAMS, num_branches=3, reduction_scale=0.5),
    make_contrib_sample("HyperConnectionPreMix", STREAMS, tensor(2, 5)).refused("'pre_mix'"),
    *(make_contrib_sample("HyperConnectionPostMix", STREAMS, tensor(2, 4), gate) for gate in BRANCH_GATES),
    make_contrib_sample(
        "HyperConnectionPostMix", FLAT_STREAMS, tensor(2, 4), tensor(2, 3), tensor(2, 3, 3), num_branches=3
    ).over(*FLOATS),
    make_contrib_sample("HyperConnectionPostMix", STREAMS, tensor(2, 3), tensor(2, 3)).refused("'block_output'"),
]
