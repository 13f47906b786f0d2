"""Values that pass between a session, CuPy and torch on the GPU."""

import numpy as np
import pytest

from tenonrt import OrtValue
from tests.support.compiler import build_model, generate_floats
from tests.support.simulated_gpu.sessions import create_gpu_session, create_run_options

pytestmark = pytest.mark.usefixtures("any_gpu")
SOURCE = build_model("(float[m,n] x) => (float[m,n] y) { y = Neg(x) }")


def test_cupys_arrays_pass_both_ways_with_no_copy():
    import cupy

    value = OrtValue.from_dlpack(x := cupy.asarray(generate_floats(2, 3)))
    (y,) = create_gpu_session(SOURCE).run_with_ort_values(None, {"x": value})
    assert (value.device_name(), value.data_ptr()) == ("cuda", x.data.ptr)
    assert cupy.from_dlpack(value).data.ptr == x.data.ptr
    np.testing.assert_array_equal(y.numpy(), -generate_floats(2, 3))


def test_a_strided_array_is_a_feed():
    import cupy

    np.testing.assert_array_equal(
        create_gpu_session(SOURCE).run(None, {"x": cupy.asarray(generate_floats(4, 6)).T[::2]})[0],
        -generate_floats(4, 6).T[::2],
    )


def test_device_outputs_are_owned_by_the_caller():
    session = create_gpu_session(SOURCE)
    outputs = []
    binding = session.io_binding()
    binding.bind_output("y", "cuda")
    for seed in range(5):
        binding.bind_cpu_input("x", generate_floats(2, 3, seed=seed))
        session.run_with_iobinding(binding)
        outputs += binding.get_outputs()
    del session, binding
    assert {value.device_name() for value in outputs} == {"cuda"}
    np.testing.assert_array_equal(
        [value.numpy() for value in outputs], [-generate_floats(2, 3, seed=seed) for seed in range(5)]
    )


def test_an_output_may_be_bound_to_its_inputs_memory():
    session = create_gpu_session(build_model("(float[n,n] x) => (float[n,n] y) { y = Transpose(x) }"))
    binding = session.io_binding()
    value = OrtValue.ortvalue_from_numpy(generate_floats(9, 9), "cuda")
    binding.bind_input("x", "cuda", 0, np.float32, [9, 9], value.data_ptr())
    binding.bind_ortvalue_output("y", value)
    for _ in range(5):
        session.run_with_iobinding(binding, create_run_options(gpu_graph_id=3))
    np.testing.assert_array_equal(value.numpy(), generate_floats(9, 9).T)


def test_page_locked_values_are_feeds_and_outputs():
    session = create_gpu_session(SOURCE)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(generate_floats(2, 3), "cuda_pinned"))
    binding.bind_output("y", "cuda_pinned")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "cuda_pinned"
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], -generate_floats(2, 3))


@pytest.mark.full
def test_torch_drives_captured_graphs_on_its_own_stream():
    import torch

    from tenonrt.transformers.io_binding_helper import CudaSession, GpuBindingManager

    if not torch.cuda.is_available():
        pytest.skip("torch needs a real GPU")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        session = create_gpu_session(SOURCE, **CudaSession.get_cuda_provider_options(0, True, stream.cuda_stream))
        manager = GpuBindingManager(session, torch.device("cuda", 0), stream.cuda_stream, max_cuda_graphs=2)
        for rows in [1, 2, 3] * 3:
            x = torch.randn(rows, 4, device="cuda")
            assert torch.from_dlpack(OrtValue.from_dlpack(x)).data_ptr() == x.data_ptr()
            binding = manager.get_binding({"x": x.shape, "y": x.shape}, use_cuda_graph=True)
            assert torch.equal(binding.infer({"x": x})["y"], -x)
