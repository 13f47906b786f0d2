"""Models that together reach every kernel generator, each with feeds of odd sizes, of size 1 and of size 0."""

from tests.support.kernel_cases import (
    attention,
    control_flow,
    conv,
    forests,
    gemm,
    loop_nests,
    quantized,
    regions,
    transforms,
)

CASES = {
    **gemm.CASES,
    **attention.CASES,
    **quantized.CASES,
    **conv.CASES,
    **control_flow.CASES,
    **forests.CASES,
    **loop_nests.CASES,
    **regions.CASES,
    **transforms.CASES,
}
