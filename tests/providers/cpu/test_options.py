"""The session's options, as the CPU provider honours them."""

import threading
import time

import numpy as np
import pytest

import tenonrt
from tenonrt.plugin import Weight
from tenonrt_cpu.abi import MAILBOX_IS_ASLEEP
from tenonrt_cpu.runtime import executable, thread_pool
from tenonrt_cpu.target import GRAIN_SIZE
from tests.support.compiler import CPU, REFERENCE, build_model, build_options, generate_floats
from tests.support.kernel_cases import CASES

HALVE = build_model("(float[n] x) => (float[n] y) { y = Mul(x, w) }", w=np.array(0.5, np.float32))
LARGE_SIZE = 256 * GRAIN_SIZE
LAYERS = build_model(
    """(float[n,64] x) => (float[n,64] y) {
        a = MatMul(x, w) b = MatMul(a, w) c = MatMul(b, w) d = MatMul(c, w) y = MatMul(d, w) }""",
    w=generate_floats(64, 64) / 5,
)


def create_cpu_session(source, entries=(), **fields):
    return tenonrt.InferenceSession(source, build_options(entries, **fields), [CPU])


def assert_correct_results(session, source, feeds):
    expected = tenonrt.InferenceSession(source, providers=[REFERENCE]).run(None, feeds)
    for result, expected_output in zip(session.run(None, feeds), expected, strict=True):
        scale = (
            np.abs(expected_output[np.isfinite(expected_output)].astype(float)).max(initial=0)
            if expected_output.dtype.kind == "f"
            else 0
        )
        np.testing.assert_allclose(result, expected_output, rtol=1e-5, atol=1e-5 * scale)


@pytest.fixture
def pool(monkeypatch):
    pool = thread_pool.ThreadPool(3)
    monkeypatch.setattr(executable, "get_shared_pool", lambda threads: pool)
    return pool


@pytest.mark.parametrize("size", [4, LARGE_SIZE])
def test_denormals_are_flushed_only_in_the_session_that_asks(pool, size):
    flushing = create_cpu_session(HALVE, {"session.set_denormal_as_zero": "1"})
    plain = create_cpu_session(HALVE)
    x = np.full(size, 1e-39, np.float32)
    for _ in range(3):
        assert not flushing.run(None, {"x": x})[0].any()
        assert plain.run(None, {"x": x})[0].all() and (x[:4] / 2).all()


@pytest.mark.parametrize("allowed", ["0", "1"])
def test_workers_spin_after_a_run_only_if_allowed(pool, monkeypatch, allowed):
    monkeypatch.setattr(thread_pool, "_SPIN_NANOSECONDS", 60 * 10**9)

    def wait_for_sleep(timeout):
        deadline = time.monotonic() + timeout
        while not pool._workers[0]._mailbox[MAILBOX_IS_ASLEEP] and time.monotonic() < deadline:
            time.sleep(0.001)
        return bool(pool._workers[0]._mailbox[MAILBOX_IS_ASLEEP])

    feeds = {"x": generate_floats(LARGE_SIZE)}
    create_cpu_session(HALVE, {"session.intra_op.allow_spinning": allowed}, intra_op_num_threads=2).run(None, feeds)
    assert wait_for_sleep(0.1 if allowed == "1" else 30) == (allowed == "0")
    create_cpu_session(HALVE, {"session.intra_op.allow_spinning": "0"}, intra_op_num_threads=2).run(None, feeds)
    assert wait_for_sleep(30)


def test_sessions_without_per_session_threads_share_the_global_pool(monkeypatch):
    monkeypatch.setattr(tenonrt._config.thread_pools, "_global_sizes", {})
    with pytest.raises(tenonrt.InvalidArgument, match="intra_op_num_threads"):
        tenonrt.set_global_thread_pool_sizes(1.5)
    tenonrt.set_global_thread_pool_sizes(7)
    before = set(threading.enumerate())
    for _ in range(2):
        create_cpu_session(HALVE, use_per_session_threads=False, intra_op_num_threads=1).run(
            None, {"x": generate_floats(LARGE_SIZE)}
        )
    assert len(set(threading.enumerate()) - before) == 6


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_prepacking_can_be_disabled(monkeypatch, disabled):
    packed = []
    pack = Weight.packed
    monkeypatch.setattr(Weight, "packed", lambda *arguments: packed.append(1) or pack(*arguments))
    assert_correct_results(
        create_cpu_session(LAYERS, {"session.disable_prepacking": disabled}), LAYERS, {"x": generate_floats(9, 64)}
    )
    assert bool(packed) == (disabled == "0")


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_kernels_are_correct_without_memory_reuse_or_prepacking(case):
    source, runs = CASES[case]()
    fields = {"enable_mem_reuse": False, "enable_mem_pattern": False, "execution_mode": 1}
    assert_correct_results(create_cpu_session(source, {"session.disable_prepacking": "1"}, **fields), source, runs[0])


@pytest.mark.parametrize(
    ("fields", "tensor_counts"),
    [({}, [2]), ({"enable_mem_reuse": False}, [4]), ({"enable_mem_pattern": False}, [1, 1])],
)
def test_memory_options_determine_the_workspace_allocations(monkeypatch, fields, tensor_counts):
    session = create_cpu_session(LAYERS, **fields)
    x = generate_floats(4096, 64)
    sizes = []
    allocator = session.get_allocator()
    take = allocator.take
    monkeypatch.setattr(allocator, "take", lambda size: sizes.append(size) or take(size))
    assert_correct_results(session, LAYERS, {"x": x})
    assert sizes == [count * x.nbytes for count in tensor_counts]


def test_compiled_branches_run_in_parallel_mode():
    body = "a = MatMul(x, w) b = Relu(a) c = MatMul(x, v) y = Add(b, c)"
    source = build_model(f"(float[n,64] x) => (float[n,64] y) {{ {body} }}", w=(64, 64), v=(64, 64))
    assert_correct_results(create_cpu_session(source, execution_mode=1), source, {"x": generate_floats(500, 64)})


@pytest.mark.parametrize("threads", [1, 3])
def test_terminate_ends_a_kernel_that_would_take_hours(pool, threads):
    body = "s = Mul(a, b) t = Sin(s) y = ReduceMax <keepdims = 0> (t, axes)"
    source = build_model(f"(float[n,1] a, float[1,m] b) => (float[n] y) {{ {body} }}", axes=np.array([1]))
    session = create_cpu_session(source, intra_op_num_threads=threads)
    run_options = tenonrt.RunOptions()
    feeds = {"a": generate_floats(1 << 22, 1), "b": generate_floats(1, 1 << 20)}
    threading.Timer(0.2, setattr, [run_options, "terminate", True]).start()
    with pytest.raises(tenonrt.Fail, match="terminate flag"):
        session.run(None, feeds, run_options)
    assert_correct_results(session, source, {"a": generate_floats(3, 1), "b": generate_floats(1, 4)})


def test_a_terminated_small_run_raises():
    session = create_cpu_session(HALVE)
    feeds = {"x": generate_floats(2)}
    session.run(None, feeds)
    with pytest.raises(tenonrt.Fail, match="terminate flag"):
        session.run(None, feeds, tenonrt.RunOptions(terminate=True))
