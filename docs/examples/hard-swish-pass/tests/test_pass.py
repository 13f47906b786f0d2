import pytest

from tenonrt_testing import pass_checks

GATE = "g = HardSigmoid <alpha = 0.16666667, beta = 0.5> (x)"
MODELS = [
    f"plain (float[n, 4] x) => (y) {{ {GATE}  y = Mul(x, g) }}",
    f"swapped (float[n] x) => (y) {{ {GATE}  h = Mul(g, x)  y = Neg(h) }}",
]
NEAR_MISSES = [
    "default_slope (float[n] x) => (y) { g = HardSigmoid(x)  y = Mul(x, g) }",
    f"other_offset (float[n] x) => (y) {{ {GATE.replace('0.5', '0.4')}  y = Mul(x, g) }}",
    f"other_factor (float[n] x, float[n] z) => (y) {{ {GATE}  y = Mul(z, g) }}",
    f"gate_in_use (float[n] x) => (y, g) {{ {GATE}  y = Mul(x, g) }}",
    f'<ir_version: 8, opset_import: ["": 13]> too_old (float[n] x) => (y) {{ {GATE}  y = Mul(x, g) }}',
]


@pytest.mark.parametrize("check", pass_checks("HardSwishFusion", MODELS, NEAR_MISSES), ids=str)
def test_pass(check):
    check()
