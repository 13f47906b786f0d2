"""Transfers, arenas, streams and values on the device."""

import gc

import numpy as np
import pytest

import tenonrt
from tenonrt import OrtArenaCfg, OrtMemoryInfo, OrtValue
from tests.support.compiler import build_model, generate_floats
from tests.support.simulated_gpu.sessions import CUDA, bind_on_device, create_gpu_session, create_run_options

NEGATE = build_model("(float[n] x) => (float[n] y) { y = Neg(x) }")


def test_shape_arithmetic_costs_no_launch_and_a_run_waits_once(gpu):
    session = create_gpu_session(
        build_model("""(float[a,b,4] x, float[4] z) => (float[] y, float[] n)
            <int64[1] zero = {0}, int64[1] rest = {-1}> {
            s = Shape(x)  first = Gather(s, zero)  flat = Concat <axis=0> (first, rest)
            t = Add(x, z)  y = Reshape(t, flat)  n = Neg(z) }""")
    )
    gpu.events.clear()
    y, negated = session.run(None, {"x": generate_floats(2, 3, 4), "z": generate_floats(4)})
    assert [event_type for event_type, _ in gpu.events if event_type != "malloc"] == [
        *["upload"] * 2,
        "kernel",  # The two independent results share it.
        *["download"] * 2,
        "wait",
    ]
    np.testing.assert_array_equal(y, (generate_floats(2, 3, 4) + generate_floats(4)).reshape(2, 12))
    np.testing.assert_array_equal(negated, -generate_floats(4))


def test_weights_are_on_the_device_once_for_all_plans_and_sessions(gpu, garbage_collected):
    source = build_model("(float[m,64] x) => (float[] p, float[] y) { p = MatMul(x, w)  y = Exp(p) }", w=(64, 50))
    sessions = [create_gpu_session(source), create_gpu_session(source)]
    for session in sessions:
        for names in (None, ["p"], ["y"]):
            session.run(names, {"x": generate_floats(1, 64)})
    gc.collect()
    assert [len(memory) for memory in gpu.allocations.values()].count(64 * 50 * 4) == 1


def test_deleting_a_session_frees_its_memory(gpu):
    source = build_model("(float[n,8,4,4] x) => (float[] y) { y = Conv(x, w) }", w=(8, 8, 3, 3))
    create_gpu_session(source).run(None, {"x": generate_floats(1, 8, 4, 4)})
    gc.collect()
    before = gpu.reserved_bytes
    session = create_gpu_session(source)
    for _ in range(3):
        session.run(None, {"x": generate_floats(1, 8, 4, 4)})
    assert gpu.reserved_bytes > before
    del session
    gc.collect()
    assert gpu.reserved_bytes == before


def test_steady_runs_allocate_nothing(gpu):
    session = create_gpu_session(NEGATE)
    session.run(None, {"x": generate_floats(999)})
    gpu.events.clear()
    for size in (999, 5, 700):
        session.run(None, {"x": generate_floats(size)})
    assert not gpu.count_events("malloc")


@pytest.mark.parametrize(("strategy", "sizes"), [("kSameAsRequested", [4096, 4096]), ("kNextPowerOfTwo", [1 << 20])])
def test_arena_honours_extend_strategy_and_device_id(gpu, strategy, sizes):
    session = create_gpu_session(NEGATE, arena_extend_strategy=strategy, device_id=1)
    gpu.events.clear()
    session.run(None, {"x": generate_floats(1024)})
    assert gpu.get_event_details("malloc") == [(1, size) for size in sizes]
    assert session.get_provider_options()[CUDA]["arena_extend_strategy"] == strategy


def test_shrinkage_frees_the_arena(gpu, garbage_collected):
    session = create_gpu_session(NEGATE)
    before = gpu.reserved_bytes
    session.run(
        None, {"x": generate_floats(9)}, create_run_options(**{"memory.enable_memory_arena_shrinkage": "gpu:0"})
    )
    assert gpu.reserved_bytes == before and gpu.count_events("malloc")


@pytest.mark.parametrize(("name", "allocation_count"), [("Cuda", 2), ("CudaPinned", 1)])
def test_sessions_share_a_registered_arena(gpu, name, allocation_count):
    info = OrtMemoryInfo(name)
    options = tenonrt.SessionOptions()
    tenonrt.create_and_register_allocator_v2(CUDA, info, {}, OrtArenaCfg(0, -1, -1, -1))
    arena = tenonrt.get_registered_allocator(info)
    options.add_session_config_entry("session.use_env_allocators", "1")
    sessions = [create_gpu_session(NEGATE, options), create_gpu_session(NEGATE, options), create_gpu_session(NEGATE)]
    tenonrt.unregister_allocator(info)
    for session in sessions:
        np.testing.assert_array_equal(session.run(None, {"x": generate_floats(9)})[0], -generate_floats(9))
    statistics = arena.statistics()
    assert (statistics.allocations, statistics.extensions, statistics.in_use) == (2 * allocation_count, 1, 0)


def test_bound_run_has_no_transfers_and_synchronizes_unless_disabled(gpu):
    session = create_gpu_session(NEGATE)
    binding, y = bind_on_device(session, OrtValue.ortvalue_from_numpy(generate_floats(9), "cuda"))
    gpu.events.clear()
    session.run_with_iobinding(binding)
    session.run_with_iobinding(binding, create_run_options(disable_synchronize_execution_providers=1, gpu_graph_id=-1))
    assert [event_type for event_type, _ in gpu.events] == ["kernel", "wait", "kernel"]
    np.testing.assert_array_equal(y.numpy(), -generate_floats(9))


def test_a_cache_that_is_bound_as_past_and_present_is_not_copied(gpu):
    text = "(float[1,64,8] x, float[1,1,8] new, int64[1] at) => (float[1,64,8] y) { y = TensorScatter(x, new, at) }"
    session = create_gpu_session(build_model(text, opset=24))
    expected = generate_floats(1, 64, 8)
    cache = OrtValue.ortvalue_from_numpy(expected, "cuda")
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", cache)
    binding.bind_ortvalue_output("y", cache)
    for step in range(3):
        expected[:, step] = new = generate_floats(1, 1, 8, seed=step)
        binding.bind_cpu_input("new", new)
        binding.bind_cpu_input("at", np.array([step]))
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(cache.numpy(), expected)
    assert not gpu.count_events("copy") and not gpu.library_calls
    binding.bind_cpu_input("at", np.array([64]))
    with pytest.raises(RuntimeError, match="index 64"):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(cache.numpy(), expected)


def test_unsynchronized_uploads_use_bounded_staging_memory(gpu):
    value = OrtValue.ortvalue_from_numpy(generate_floats(4), "cuda")
    x = generate_floats(4)
    for step in range(600):
        x[...] = step
        value.update_inplace(x)
    x[...] = -1
    assert 1 <= gpu.count_events("wait") <= 3
    assert value.numpy().tolist() == [599] * 4


def test_a_users_stream_runs_the_kernels_in_order_with_its_own_work(gpu):
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True)
    observed = []
    session = create_gpu_session(NEGATE, user_compute_stream=stream.ptr)
    x = OrtValue.ortvalue_from_numpy(generate_floats(3), "cuda")
    binding, y = bind_on_device(session, x)
    binding.synchronize_inputs()
    host_views = [cupy.from_dlpack(value).host_view for value in (x, y)]
    for step in range(4):
        gpu.submit(stream.ptr, "user", None, lambda step=step: host_views[0].fill(step))
        session.run_with_iobinding(binding, create_run_options(disable_synchronize_execution_providers=1))
        gpu.submit(stream.ptr, "user", None, lambda: observed.append(host_views[1][0]))
    stream.synchronize()
    assert observed == [0, -1, -2, -3]
    assert set(gpu.get_event_details("kernel")) == set(gpu.get_event_details("graph")) == {stream.ptr}
    np.testing.assert_array_equal(session.run(None, {"x": generate_floats(5)})[0], -generate_floats(5))
