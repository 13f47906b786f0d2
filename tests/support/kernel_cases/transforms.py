"""Fourier transforms of every radix, and determinants."""

from functools import partial

import numpy as np

from tests.support.compiler import build_model, generate_floats


def build_dft_case(length, component_count, attributes):
    source = build_model(f"""(float[n,{length},{component_count}] x) => (float[] y) {{ y = DFT {attributes} (x) }}""")
    return source, [{"x": generate_floats(row_count, length, component_count)} for row_count in (37, 1, 0)]


def build_stft_case():
    source = build_model(
        "(float[b,t,1] x) => (float[] y) { y = STFT (x, step, window) }", step=np.array(7), window=generate_floats(40)
    )
    return source, [{"x": generate_floats(*shape, 1)} for shape in [(3, 131), (1, 40), (0, 50)]]


def build_determinant_case(size):
    """A `size` of None is a dynamic dim."""
    source = build_model(f"(float[b,{size or 'n'},{size or 'n'}] x) => (float[] y) {{ y = Det (x) }}")
    shapes = [(count, size or default, size or default) for count, default in [(5, 19), (3, 1), (0, 2), (2, 0)]]
    feeds = [generate_floats(*shape) for shape in shapes]
    feeds[0][1, :, 0] = 0
    return source, [{"x": x} for x in feeds]


CASES = {
    "dft": partial(build_dft_case, 3 * 7 * 4 * 2, 2, ""),
    "dft-onesided": partial(build_dft_case, 3 * 5 * 5, 1, "<onesided=1>"),
    "dft-inverse-onesided": partial(build_dft_case, 17, 2, "<inverse=1, onesided=1>"),
    "stft": build_stft_case,
    "determinant": partial(build_determinant_case, 3),
    "determinant-dynamic": partial(build_determinant_case, None),
}
