"""Each invalid input raises an error that names its cause, and the session still works afterwards."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tenonrt
from tests.support.compiler import build_model, generate_floats
from tests.support.simulated_gpu.sessions import (
    CUDA,
    assert_gpu_matches_reference,
    create_gpu_session,
    create_run_options,
)

GATHER_MODEL = build_model("(float[n,4] x, int64[k] at) => (float[] y) { g = Gather(x, at)  y = Neg(g) }")
VALID_FEEDS = {"x": generate_floats(3, 4), "at": np.array([2, -3])}
BROADCAST_MODEL = build_model("(float[m,1] x, float[n] z) => (float[m,n] y) { y = Add(x, z) }")


def create_broadcast_feeds(count):
    return {"x": generate_floats(count, 1), "z": generate_floats(count)}


@pytest.mark.parametrize(("rows", "index"), [(3, 3), (3, -4), (3, 1 << 62), (0, 0)])
def test_an_index_out_of_range(any_gpu, rows, index):
    session = create_gpu_session(GATHER_MODEL)
    for _ in range(4):  # The last two are replayed.
        with pytest.raises(
            tenonrt.InvalidArgument, match=f"Gather 'n0': index {index} is outside axis 0 of size {rows}"
        ):
            session.run(None, {"x": generate_floats(rows, 4), "at": np.array([index, index])})
        assert_gpu_matches_reference(GATHER_MODEL, [VALID_FEEDS], session)


def test_an_index_out_of_range_in_the_cupy_fallback(any_gpu):
    source = build_model("(float[n] x, int64[k] at, float[k] new) => (float[n] y) { y = ScatterElements(x, at, new) }")
    session = create_gpu_session(source)
    feeds = {"x": generate_floats(3), "new": generate_floats(1)}
    with pytest.raises(tenonrt.InvalidArgument, match="ScatterElements 'n0': index 3 is outside axis 0 of size 3"):
        session.run(None, feeds | {"at": np.array([3])})
    assert_gpu_matches_reference(source, [feeds | {"at": np.array([-1])}], session)


def test_undefined_integer_division(any_gpu):
    session = create_gpu_session(build_model("(int32[n] a, int32[n] b) => (int32[n] y) { y = Div(a, b) }"))
    for a, b in [(7, 0), (-(1 << 31), -1)]:
        with pytest.raises(tenonrt.InvalidArgument, match=f"Div 'n0': the integer division {a} / {b} has no result"):
            session.run(None, {"a": np.int32([a]), "b": np.int32([b])})
    assert session.run(None, {"a": np.int32([-7]), "b": np.int32([2])})[0] == -3


def test_failed_check_of_async_run_is_raised_on_the_same_thread(any_gpu):
    session = create_gpu_session(GATHER_MODEL)
    binding = session.io_binding()
    binding.bind_cpu_input("x", VALID_FEEDS["x"])
    binding.bind_cpu_input("at", np.array([9]))
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding, create_run_options(disable_synchronize_execution_providers=1))
    with ThreadPoolExecutor() as pool:
        pool.submit(assert_gpu_matches_reference, GATHER_MODEL, [VALID_FEEDS], session).result()
    with pytest.raises(tenonrt.InvalidArgument, match="index 9"):
        binding.synchronize_outputs()
    assert_gpu_matches_reference(GATHER_MODEL, [VALID_FEEDS], session)


@pytest.mark.parametrize(
    ("options", "count", "cause"),
    [({}, 1 << 20, "memory on CUDA device 0"), ({"gpu_mem_limit": 1 << 20}, 1 << 10, "max_mem is 1048576")],
)
def test_running_out_of_device_memory(any_gpu, options, count, cause):
    session = create_gpu_session(BROADCAST_MODEL, **options)
    with pytest.raises(tenonrt.Fail, match=f"not enough memory.*{cause}"):
        session.run(None, create_broadcast_feeds(count))
    assert_gpu_matches_reference(BROADCAST_MODEL, [create_broadcast_feeds(100)], session)


def test_weights_that_do_not_fit(gpu, garbage_collected):
    source = build_model("(float[m,512] x) => (float[] y) { y = MatMul(x, w) }", w=(512, 511))
    create_gpu_session(BROADCAST_MODEL)
    gpu.capacity = gpu.reserved_bytes + 1000
    with pytest.raises(tenonrt.EPFail, match=r"Cannot allocate \d+ bytes of memory on CUDA device 0"):
        create_gpu_session(source)
    gpu.capacity = 1 << 30
    assert_gpu_matches_reference(source, [{"x": generate_floats(1, 512)}])


def test_a_changed_shape_under_a_fixed_graph_id(any_gpu):
    session = create_gpu_session(BROADCAST_MODEL, enable_cuda_graph=1)
    first = session.run(None, create_broadcast_feeds(2), create_run_options(gpu_graph_id=7))
    with pytest.raises(tenonrt.InvalidArgument, match=r"gpu_graph_id 7 .*\[\[2, 1\], \[2\]\].*\[\[3, 1\], \[3\]\]"):
        session.run(None, create_broadcast_feeds(3), create_run_options(gpu_graph_id=7))
    with pytest.raises(tenonrt.InvalidArgument, match="gpu_graph_id must be a nonnegative integer"):
        session.run(None, create_broadcast_feeds(2), create_run_options(gpu_graph_id="-2"))
    np.testing.assert_array_equal(
        session.run(None, create_broadcast_feeds(2), create_run_options(gpu_graph_id=7)), first
    )
    assert_gpu_matches_reference(BROADCAST_MODEL, [create_broadcast_feeds(3)], session)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device_id", 99),
        ("device_id", -1),
        ("device_id", "first"),
        ("gpu_mem_limit", "2GB"),
        ("arena_extend_strategy", "kDouble"),
        ("user_compute_stream", "0x10"),
        ("enable_cuda_graph", "yes"),
        ("use_tf32", 2),
    ],
)
def test_a_bad_option(any_gpu, name, value):
    session = create_gpu_session(GATHER_MODEL, cudnn_conv_algo_search="HEURISTIC")
    with pytest.raises(tenonrt.InvalidArgument, match=f"{name}.*{value}"):
        session.set_providers([(CUDA, {name: value}), "CPUExecutionProvider"])
    assert_gpu_matches_reference(GATHER_MODEL, [VALID_FEEDS], session)


def test_a_value_that_the_device_cannot_hold(any_gpu):
    with pytest.raises(tenonrt.InvalidArgument, match="no CUDA device with device_id 99"):
        tenonrt.OrtValue.ortvalue_from_numpy(generate_floats(1), "cuda", 99)
    with pytest.raises(tenonrt.InvalidArgument, match=r"cannot hold tensor\(float8e5m2\)"):
        tenonrt.OrtValue.ortvalue_from_shape_and_type([2], onnx.TensorProto.FLOAT8E5M2, "cuda")


def test_terminate_stops_a_run_between_launches(gpu):
    source = build_model("(float[m,8] x) => (float[m,8] y) { p = MatMul(x, w)  y = Exp(p) }", w=(8, 8))
    session = create_gpu_session(source)
    options = tenonrt.RunOptions()
    gpu.events.clear()
    gpu.is_unsupported = lambda operation: setattr(options, "terminate", True)
    with pytest.raises(tenonrt.Fail, match="terminate"):
        session.run(None, {"x": generate_floats(47, 8)}, options)
    assert not gpu.count_events("kernel")
    assert_gpu_matches_reference(source, [{"x": generate_floats(47, 8)}], session)
