"""Each session has its own stream, and dependent work on different streams is still ordered."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tenonrt
from tenonrt import OrtValue
from tests.support.compiler import build_model, generate_floats
from tests.support.simulated_gpu.sessions import bind_on_device, create_gpu_session, create_run_options

NEGATE = build_model("(float[n] x) => (float[n] y) { y = Neg(x) }")


def test_a_run_does_not_wait_for_another_sessions_work(gpu):
    first = create_gpu_session(NEGATE)
    second = create_gpu_session(NEGATE)
    for session in (first, second):
        session.run(None, {"x": generate_floats(3)})
    first_stream = gpu.get_event_details("kernel")[0]
    finished = []
    gpu.submit(first_stream, "long kernel", None, lambda: finished.append(True))
    second.run(None, {"x": generate_floats(3)})
    assert not finished and len({0, *gpu.get_event_details("kernel")}) == 3


def test_cupys_work_on_a_bound_buffer_comes_before_a_run(any_gpu):
    import cupy

    session = create_gpu_session(NEGATE)
    x = OrtValue.ortvalue_from_numpy(generate_floats(1 << 12), "cuda")
    binding, y = bind_on_device(session, x)
    for step in range(5):
        cupy.from_dlpack(x)[...] = step
        session.run_with_iobinding(binding)
        x.update_inplace(-y.numpy() + 1)
        session.run_with_iobinding(binding)
        assert (y.numpy() == -step - 1).all()


def test_async_output_feeds_another_session(any_gpu):
    first = create_gpu_session(NEGATE)
    second = create_gpu_session(NEGATE)
    x = OrtValue.ortvalue_from_numpy(generate_floats(999), "cuda")
    first_binding, intermediate = bind_on_device(first, x)
    second_binding, y = bind_on_device(second, intermediate)
    for seed in range(4):
        x.update_inplace(generate_floats(999, seed=seed))
        first.run_with_iobinding(first_binding, create_run_options(disable_synchronize_execution_providers=1))
        second.run_with_iobinding(second_binding)
        np.testing.assert_array_equal(y.numpy(), generate_floats(999, seed=seed))


def test_an_update_of_one_sessions_result_reaches_another_session(any_gpu):
    first = create_gpu_session(NEGATE)
    second = create_gpu_session(NEGATE)
    producer_binding = first.io_binding()
    producer_binding.bind_cpu_input("x", generate_floats(9))
    producer_binding.bind_output("y", "cuda")
    first.run_with_iobinding(producer_binding)
    (value,) = producer_binding.get_outputs()
    binding, y = bind_on_device(second, value)
    value.update_inplace(generate_floats(9, seed=1))
    second.run_with_iobinding(binding)
    np.testing.assert_array_equal(y.numpy(), -generate_floats(9, seed=1))


def test_threads_load_capture_and_run_sessions_concurrently(any_gpu):
    def load_and_run(seed):
        weights = generate_floats(16, 16, seed=seed)
        session = create_gpu_session(
            build_model("(float[m,16] x) => (float[m,16] y) { p = MatMul(x, w)  y = Tanh(p) }", w=weights)
        )
        for step in range(12):
            x = generate_floats(5 + step % 2, 16, seed=step)
            np.testing.assert_allclose(session.run(None, {"x": x})[0], np.tanh(x @ weights), atol=1e-5)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(load_and_run, range(6)))


def test_a_binding_that_replays_its_graph_sees_new_elements_and_errors(any_gpu):
    session = create_gpu_session(build_model("(float[n] x, int64[1] at) => (float[1] y) { y = Gather(x, at) }"))
    x, at = (OrtValue.ortvalue_from_numpy(array, "cuda") for array in (generate_floats(9), np.array([0])))
    binding, y = bind_on_device(session, x, OrtValue.ortvalue_from_numpy(generate_floats(1), "cuda"))
    binding.bind_ortvalue_input("at", at)

    def check_index(index):
        at.update_inplace(np.array([index]))
        session.run_with_iobinding(binding)
        assert y.numpy() == generate_floats(9)[index]

    for index in range(5):
        check_index(index)
    assert binding.bound_run.replay
    with pytest.raises(RuntimeError, match="index 9"):
        check_index(9)
    session.run(None, {"x": generate_floats(4), "at": np.array([1])})  # The same graph, with other arguments.
    check_index(8)
    with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="index 10"):
        pool.submit(check_index, 10).result()
    check_index(7)
    session.set_providers(["CUDAExecutionProvider"])
    check_index(6)


def test_a_binding_does_not_replay_a_transfer_or_a_specialized_value(any_gpu):
    text = "(float[n] x, int64[1] start, int64[1] end) => (float[] y) { s = Slice(x, start, end)  y = Neg(s) }"
    session = create_gpu_session(build_model(text), tenonrt.SessionOptions())
    x = generate_floats(9)
    bounds = [OrtValue.ortvalue_from_numpy(np.array([0]), "cuda") for _ in range(2)]
    binding, y = bind_on_device(
        session, OrtValue.ortvalue_from_numpy(x, "cuda"), OrtValue.ortvalue_from_numpy(generate_floats(2), "cuda")
    )
    for name, value in zip(("start", "end"), bounds):
        binding.bind_ortvalue_input(name, value)
    for start in (0, 0, 0, 0, 3):
        for value, index in zip(bounds, (start, start + 2)):
            value.update_inplace(np.array([index]))
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(y.numpy(), -x[start : start + 2])

    session = create_gpu_session(NEGATE)
    binding, y = bind_on_device(session, OrtValue.ortvalue_from_numpy(x))
    for step in range(5):
        x[...] = step
        session.run_with_iobinding(binding)
        assert (y.numpy() == -step).all()


def test_buffers_at_any_offset_are_feeds_and_outputs(any_gpu):
    session = create_gpu_session(build_model("(float[8] x) => (float[8] y) { y = Neg(x) }"))
    expected = generate_floats(20)
    memory = OrtValue.ortvalue_from_numpy(expected, "cuda")
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [8], memory.data_ptr() + 4)
    binding.bind_output("y", "cuda", 0, np.float32, [8], memory.data_ptr() + 44)
    for _ in range(4):
        session.run_with_iobinding(binding)
    expected[11:19] = -expected[1:9]
    np.testing.assert_array_equal(memory.numpy(), expected)
