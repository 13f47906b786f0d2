"""Sessions on the CUDA provider, and their comparison with the reference."""

import json
import tempfile
from pathlib import Path

import numpy as np

import tenonrt
from tenonrt_testing import without_fallback
from tests.support.compiler import REFERENCE

CUDA = "CUDAExecutionProvider"
_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5, "float64": 1e-12}


def create_gpu_session(source, session_options=None, **options):
    """Returns a session that, with the default `session_options`, fails unless every node runs on the GPU."""
    return tenonrt.InferenceSession(source, session_options or without_fallback(), [(CUDA, options)])


def record_launches(source, feeds):
    """Returns the name of each launch of one run, from its profile."""
    with tempfile.TemporaryDirectory() as directory:
        options = without_fallback()
        options.enable_profiling = True
        options.profile_file_prefix = f"{directory}/profile"
        session = create_gpu_session(source, options)
        session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    return [event["args"]["kernel"] for event in events if event["cat"] == "Node"]


def convert_to_16_bits(source, dtype):
    """Converts the model's float32 tensors to `dtype`, except for its inputs and outputs."""
    converted = tenonrt.apply_passes(source, ("FloatConversion", {"dtype": dtype})).model
    return tenonrt.to_proto(converted).SerializeToString()


def create_run_options(**entries):
    options = tenonrt.RunOptions()
    for key, value in entries.items():
        options.add_run_config_entry(key, str(value))
    return options


def assert_gpu_matches_reference(source, runs, session=None, precision=None):
    session = session or create_gpu_session(source)
    reference_session = tenonrt.InferenceSession(source, providers=[REFERENCE])
    for feeds in runs:
        for result, expected in zip(session.run(None, feeds), reference_session.run(None, feeds), strict=True):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            tolerance = _TOLERANCES.get(precision or expected.dtype.name)
            if tolerance is None:
                np.testing.assert_array_equal(result, expected)
                continue
            result = result.astype(np.float64)
            expected = expected.astype(np.float64)
            np.testing.assert_allclose(
                result, expected, tolerance, tolerance * abs(expected[np.isfinite(expected)]).max(initial=0)
            )


def bind_on_device(session, x, y=None):
    """Binds the input "x" and the output "y", by default a new device value. Returns the binding and the output."""
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    if y is None:
        y = tenonrt.OrtValue.ortvalue_from_shape_and_type(x.shape(), np.float32, "cuda")
    binding.bind_ortvalue_output("y", y)
    return binding, y
