"""Sessions on their own arenas, and on those of the registry."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tenonrt
from tenonrt import OrtAllocatorType, OrtArenaCfg, OrtMemoryInfo, OrtMemType
from tenonrt._memory.arena import MAX_IDLE_RUNS
from tenonrt.plugin import HOST, Unpooled
from tests.support.compiler import build_options
from tests.support.memory_usage import get_resident_bytes
from tests.support.models import create_session, generate_normal_floats, parse_model

MIB = 1 << 20
CPU = OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)
FIRST = generate_normal_floats(1, 256)
SECOND = generate_normal_floats(256, 16)
GRAPH = "g (float[n, 1] x) => (y) { a = MatMul(x, first)  b = Relu(a)  y = MatMul(b, second) }"
# Only the reference provider supports Multinomial, so it separates two partitions.
SPLIT = "g (float[n, 1] x) => (y) { a = MatMul(x, first)  b = Multinomial(a)  y = Neg(b) }"


def create_matmul_session(shared=True, graph=GRAPH, **fields):
    settings = build_options({"session.use_env_allocators": str(int(shared))}, **fields)
    return create_session(parse_model(graph, first=FIRST, second=SECOND), ["CPUExecutionProvider"], settings)


def run_with_workspace(target, kibibytes, run_options=None):
    """A run that needs about that much working memory."""
    x = generate_normal_floats(kibibytes, 1)
    np.testing.assert_allclose(
        target.run(None, {"x": x}, run_options)[0][-1], (x[-1] @ FIRST).clip(0) @ SECOND, atol=1e-3
    )


def test_eight_sessions_in_turn_reserve_what_one_does():
    sequential = create_matmul_session()
    run_with_workspace(sequential, 5000)
    tenonrt.create_and_register_allocator(CPU, OrtArenaCfg(0, -1, -1, -1))
    for each in [create_matmul_session() for _ in range(8)] * 2:
        run_with_workspace(each, 5000)
    one = sequential.get_allocator().statistics()
    eight = tenonrt.get_registered_allocator(CPU).statistics()
    assert one.reserved > 4 * MIB and eight.allocations == 16 * one.allocations
    assert eight.reserved < 1.5 * one.reserved and eight.in_use == 0


def test_max_mem_binds_only_the_sessions_that_opt_in():
    tenonrt.create_and_register_allocator_v2("CPUExecutionProvider", CPU, {}, OrtArenaCfg({"max_mem": 2 * MIB}))
    bounded = create_matmul_session()
    with pytest.raises(tenonrt.Fail, match=f"not enough memory.*max_mem is {2 * MIB}"):
        run_with_workspace(bounded, 5000)
    run_with_workspace(bounded, 1500)
    run_with_workspace(create_matmul_session(shared=False), 5000)


def test_values_between_partitions_are_working_memory_and_results_are_not():
    tenonrt.create_and_register_allocator(CPU, OrtArenaCfg({"max_mem": 2 * MIB}))
    split = create_matmul_session(graph=SPLIT)
    assert split.run(None, {"x": generate_normal_floats(1000, 1)})[0].shape == (1000, 1)
    statistics = split.get_allocator().statistics()
    assert statistics.peak >= 1000 << 10 and statistics.in_use == 0
    with pytest.raises(tenonrt.Fail, match="max_mem"):
        split.run(None, {"x": generate_normal_floats(3000, 1)})


def test_live_sessions_keep_an_allocator_that_is_replaced_or_removed():
    sessions = []
    for _ in range(2):
        tenonrt.create_and_register_allocator(CPU, None)
        sessions.append(create_matmul_session())
        assert sessions[-1].get_allocator(CPU) is tenonrt.get_registered_allocator(CPU)
    tenonrt.unregister_allocator(CPU)
    sessions.append(create_matmul_session())
    for each in sessions:
        run_with_workspace(each, 2000)
    assert [each.get_allocator().statistics().allocations for each in sessions] == [1, 1, 1]


def test_a_plugins_own_allocator_serves_sessions():
    class Counting:
        def __init__(self):
            self.events = []

        def take(self, size):
            self.events.append(size >> 20)
            return HOST.allocate(size)

        def give_back(self, block):
            self.events.append(-(block.size >> 20))

    tenonrt.register_allocator(CPU, counting := Counting())
    run_with_workspace(create_matmul_session(), 3072)
    assert counting.events == [3, -3]


def test_without_an_arena_nothing_is_kept():
    unpooled = create_matmul_session(enable_cpu_mem_arena=False)
    run_with_workspace(unpooled, 2000)
    assert isinstance(unpooled.get_allocator(), Unpooled)
    tenonrt.create_and_register_allocator(OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_DEVICE_ALLOCATOR), None)
    assert isinstance(create_matmul_session().get_allocator(), Unpooled)


def make_shrinkage_options(devices):
    run_options = tenonrt.RunOptions()
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", devices)
    return run_options


@pytest.mark.parametrize("size", [1, 2000])
def test_a_run_can_shrink_the_arena(size):
    own = create_matmul_session()
    run_with_workspace(own, 2000)
    run_with_workspace(own, size, make_shrinkage_options("cpu:0"))
    assert own.get_allocator().statistics().reserved == 0


def test_invalid_arguments_are_named():
    for message, invalid_call in {
        "names 'gpu:0', but the arenas of this session are 'cpu:0'": lambda: run_with_workspace(
            create_matmul_session(), 1, make_shrinkage_options("cpu:0;gpu:0")
        ),
        "names 'cpu:x'": lambda: run_with_workspace(create_matmul_session(), 1, make_shrinkage_options("cpu:x")),
        "No allocator is registered for cpu:0": lambda: tenonrt.unregister_allocator(CPU),
        "take": lambda: tenonrt.register_allocator(CPU, object()),
        "the device 'tpu'": lambda: tenonrt.create_and_register_allocator(OrtMemoryInfo("Tpu")),
        "Nope is not installed": lambda: tenonrt.create_and_register_allocator_v2("Nope", CPU, {}),
        "works in tpu:1": lambda: create_matmul_session().get_allocator(OrtMemoryInfo("Tpu", device_id=1)),
    }.items():
        with pytest.raises(tenonrt.InvalidArgument, match=message):
            invalid_call()


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="it reads resident memory from /proc")
@pytest.mark.parametrize("small", [1, 500])
def test_resident_memory_returns_after_one_huge_request_among_small_ones(small):
    own = create_matmul_session()
    run_with_workspace(own, small)
    run_with_workspace(own, 100_000)
    peak = get_resident_bytes()
    for _ in range(MAX_IDLE_RUNS + 2):
        run_with_workspace(own, small)
    assert peak - get_resident_bytes() > 90 * MIB


def test_threads_share_an_arena():
    tenonrt.create_and_register_allocator(CPU)
    sessions = [create_matmul_session(), create_matmul_session()]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: run_with_workspace(sessions[n % 2], 500 + 97 * n), range(40)))
    assert sessions[0].get_allocator().statistics()[::3] == (0, 40)
