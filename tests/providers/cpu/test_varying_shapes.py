"""Branches, loop states and sequences whose shapes vary, in generated code."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt._planning import planner
from tenonrt._runtime.executor import Executor
from tenonrt.dims import get_unbacked_symbols
from tenonrt.errors import Fail, InvalidArgument
from tenonrt_cpu.provider import CpuProvider
from tenonrt_cpu.runtime import dynamic_executable
from tenonrt_loops.ir.loop_ir import Kernel
from tenonrt_loops.ir.resizable_buffers import AliasBuffer
from tenonrt_reference import ReferenceProvider
from tests.providers.cpu.test_unbacked_symbols import record_partitions
from tests.support.compiler import CPU, REFERENCE, build_options, create_compiled_session, generate_floats
from tests.support.control_flow_cases import (
    CASES,
    SEQUENCE_CASES,
    build_case,
    build_list_loop,
    build_random_loop,
    generate_runs,
)
from tests.support.dynamic_runs import assert_matches_in_each_allocation_mode, assert_runs_match_onnxruntime
from tests.support.guard_pages import install_guard_pages
from tests.support.models import create_onnxruntime_session, to_int64
from tests.support.plan_cache import is_served_by_cache, load_from_cache

QUICK_CASES = ("if", "append-columns", "shrink-and-swap", "while-scan", "fixed-list", "index-by-counter", "list-ragged")


@pytest.fixture(autouse=True)
def disable_specialization(monkeypatch):
    """Otherwise the first values of `count` would be constants."""
    monkeypatch.setattr(planner, "MAX_SPECIALIZED_PLANS", 0)


@pytest.fixture
def python_steps(monkeypatch):
    """Gets an element for each partition on NumPy, and for each stage that ends in a graph break."""
    steps = record_partitions(monkeypatch, ReferenceProvider)
    run_stage = Executor.run_stage
    monkeypatch.setattr(Executor, "run_stage", lambda *arguments: steps.append("break") or run_stage(*arguments))
    return steps


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK_CASES else pytest.mark.full) for case in CASES]
)
def test_generated_code_agrees_with_onnxruntime(case, python_steps, monkeypatch):
    source, runs = CASES[case]()
    assert_matches_in_each_allocation_mode(source, runs, monkeypatch)
    assert python_steps == []


@pytest.mark.full
@pytest.mark.parametrize("seed", range(30))
def test_a_random_loop_agrees_with_onnxruntime(seed, python_steps, monkeypatch):
    monkeypatch.setattr(dynamic_executable, "MAX_PREALLOCATED_BYTES", -1)
    relocate = install_guard_pages(monkeypatch, at_end=True)
    source, runs = build_random_loop(seed)
    assert_runs_match_onnxruntime(tenonrt.InferenceSession(source, providers=[CPU]), source, runs, relocate)
    assert python_steps == []


@pytest.mark.full
@pytest.mark.parametrize("case", SEQUENCE_CASES)
def test_the_reference_provider_needs_no_sequence(case, monkeypatch):
    source, runs = CASES[case]()
    partitions = record_partitions(monkeypatch, ReferenceProvider)
    assert_runs_match_onnxruntime(tenonrt.InferenceSession(source, providers=[REFERENCE]), source, runs)
    assert [node.op_type for part in partitions for node in part.nodes if "Sequence" in node.op_type] == []


@pytest.mark.full
@pytest.mark.parametrize("case", ["if", "decoder", "nested-append", "list-ragged"])
def test_fed_counts_may_be_specialized(case, monkeypatch):
    monkeypatch.setattr(planner, "MAX_SPECIALIZED_PLANS", 4)
    source, runs = CASES[case]()
    assert_runs_match_onnxruntime(tenonrt.InferenceSession(source, providers=[CPU]), source, runs)


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [
        build_options(enable_mem_pattern=False, enable_mem_reuse=False),
        build_options({"session.disable_prepacking": "1"}),
    ],
)
@pytest.mark.parametrize("case", ["if-weights", "conditional-append"])
def test_session_options_keep_the_results(case, options):
    source, runs = CASES[case]()
    assert_runs_match_onnxruntime(tenonrt.InferenceSession(source, options, [CPU]), source, runs)


def test_an_appending_loop_writes_only_the_new_rows(tmp_path, monkeypatch):
    """No kernel of the body has a loop over the state's length, and the copies at each growth are amortized."""
    source, _ = CASES["append-columns"]()
    block_sizes = []
    allocate_block = dynamic_executable.DynamicPartition._allocate_block

    def record_block(partition, call, byte_count):
        block_sizes.append(byte_count)
        return allocate_block(partition, call, byte_count)

    monkeypatch.setattr(dynamic_executable.DynamicPartition, "_allocate_block", record_block)
    programs = []
    schedule_program = CpuProvider._schedule_program
    monkeypatch.setattr(
        CpuProvider,
        "_schedule_program",
        lambda self, program: programs.append(program) or schedule_program(self, program),
    )
    (feeds,) = generate_runs((8, 100_000))
    (result,) = create_compiled_session(source).run(None, feeds)
    assert result.shape == (8, 100_003)
    np.testing.assert_array_equal(result[:, :3], feeds["x"])
    np.testing.assert_allclose(result[:, 3:], np.cos(result[:, 2:-1]), rtol=1e-5)
    assert len(block_sizes) < 10
    assert sum(block_sizes) < 4 * result.nbytes
    body_kernels = [kernel for kernel in programs[-1].kernels if kernel.enclosing_loop]
    extents = [loop.extent for kernel in body_kernels for loop in getattr(kernel, "loops", ())]
    assert extents
    assert not get_unbacked_symbols(*extents)


@pytest.mark.parametrize(
    "case",
    [
        "append-or-keep",
        "list-conditional",
        *(
            pytest.param(case, marks=pytest.mark.full)
            for case in ("append-in-nested-branches", "nested-append", "list-nested")
        ),
    ],
)
def test_an_append_in_a_subgraph_copies_no_old_rows(case, monkeypatch):
    """No kernel in the outer loop reads a varying number of that loop's rows."""
    programs = []
    schedule_program = CpuProvider._schedule_program
    monkeypatch.setattr(
        CpuProvider,
        "_schedule_program",
        lambda self, program: programs.append(program) or schedule_program(self, program),
    )
    source, runs = CASES[case]()
    assert_runs_match_onnxruntime(create_compiled_session(source), source, runs)
    kernels = [kernel for kernel in programs[-1].kernels if isinstance(kernel, Kernel)]
    assert any(kernel.enclosing_loop for kernel in kernels)
    states = {kernel.buffer.allocation for kernel in kernels if is_state_initialization(kernel)}
    assert states
    for kernel in filter(lambda kernel: kernel.enclosing_loop, kernels):
        for load in kernel.find_loads():
            if isinstance(load.buffer, AliasBuffer) and load.buffer.allocation in states:
                assert not get_unbacked_symbols(*(loop.extent for loop in load.free_indices))


def is_state_initialization(kernel):
    return kernel.enclosing_loop is None and isinstance(kernel.buffer, AliasBuffer)


@pytest.mark.full
@pytest.mark.usefixtures("plans_directory")
@pytest.mark.parametrize("case", ["append", "list-ragged"])
def test_the_plan_cache_restores_a_growing_state(case, tmp_path):
    source, _ = CASES[case]()
    runs = generate_runs((2, 3), (4000, 9))
    path = tmp_path / "model.onnx"
    path.write_bytes(source)
    tenonrt.InferenceSession(path).run(None, runs[0])
    session = load_from_cache(path)
    assert_runs_match_onnxruntime(session, source, runs)
    assert is_served_by_cache(session)


def test_concurrent_runs_have_their_own_state():
    source, _ = CASES["append"]()
    runs = generate_runs((2, 5), (30_000, 4), (1, 0), (7, 300))
    session = create_compiled_session(source, threads=2)
    oracle = create_onnxruntime_session(onnx.load_from_string(source))
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda feeds: session.run(None, feeds), runs * 4))
    np.testing.assert_equal(actual, [oracle.run(None, feeds) for feeds in runs] * 4)


@pytest.mark.parametrize("case", ["append", "list-concat"])
def test_a_growing_loop_can_be_cancelled(case):
    """The rows are empty, so that the loop would never end and yet needs no memory."""
    source, runs = CASES[case]()
    session = create_compiled_session(source)
    assert_runs_match_onnxruntime(session, source, runs[:1])
    options = tenonrt.RunOptions()
    timer = threading.Timer(0.02, setattr, (options, "terminate", True))
    timer.start()
    with pytest.raises(Fail, match="terminate"):
        session.run(None, generate_runs((0, 2**40))[0], options)
    timer.join()
    assert_runs_match_onnxruntime(session, source, runs[:1])


@pytest.mark.parametrize(
    ("case", "rows", "count", "message"),
    [
        ("unbind", 6, 6, "position 6 is outside a sequence of 6"),
        ("unbind", 6, -7, "position -7 is outside a sequence of 6"),
        ("fixed-list-index", 6, 3, "position 3 is outside a sequence of 3"),
        ("split-chunks", 6, 3, "position 3 is outside a sequence of 3"),
        ("split-chunks", 6, -4, "position -4 is outside a sequence of 3"),
        ("split-chunks", 0, 0, "outside a sequence of 0"),
        ("split-fed-chunks", 6, 0, "its split must be at least 1"),
        ("split-sizes", 6, 3, "position 3 is outside a sequence of 3"),
        ("split-sizes", 5, 0, "must be sizes that add up to 5"),
        ("list-at", 2, 0, "position -1 is outside a sequence of 0"),
        ("list-concat", 2, 0, "its sequence is empty"),
        ("list-ragged", 2, 0, "sequence"),
        ("index-by-counter", 0, 0, "its sequence is empty"),
    ],
)
@pytest.mark.full
def test_an_invalid_position_is_the_error_of_the_sequence_operator(case, rows, count, message, guard_pages):
    source, runs = CASES[case]()
    session = tenonrt.InferenceSession(source, providers=[CPU])
    with pytest.raises(InvalidArgument, match=message):
        session.run(None, generate_runs((rows, count))[0])
    assert_runs_match_onnxruntime(session, source, runs[:1])


def test_a_scalar_split_of_one_drops_the_axis_without_the_pass():
    source, runs = CASES["unbind-by-one"]()
    session = tenonrt.InferenceSession(source, providers=[REFERENCE], disabled_optimizers=["SequenceElimination"])
    assert_runs_match_onnxruntime(session, source, runs)


def test_an_index_past_a_growing_state_is_an_error():
    source, _ = build_case(
        """y = Loop (count, , x) <body = b (int64 i, bool on, float[] s) => (bool again, float[] t) {
        again = Identity(on)  k = Mul(i, two)  index = Unsqueeze(k, axis0)  row = Gather(s, index)
        t = Concat <axis=0> (s, row) }>"""
    )()
    session = create_compiled_session(source)
    assert_runs_match_onnxruntime(session, source, generate_runs((3, 3)))
    with pytest.raises(InvalidArgument, match="index 6 is outside axis 0 of size 6"):
        session.run(None, generate_runs((3, 4))[0])


def test_a_scan_output_whose_shape_changes_is_an_error():
    source, _ = build_case(
        """y, z = Loop (count, , x) <body = b (int64 i, bool on, float[] s) => (bool again, float[] t, float[] out) {
        again = Identity(on)  t = Concat <axis=0> (s, x)  out = Neg(s) }>""",
        "float[] y, float[] z",
    )()
    session = tenonrt.InferenceSession(source, providers=[CPU])
    assert_runs_match_onnxruntime(session, source, generate_runs((2, 1)))
    with pytest.raises(InvalidArgument, match="cannot be stacked"):
        session.run(None, generate_runs((2, 2))[0])


@pytest.mark.parametrize(
    "body",
    [
        "e = Add(x, f)  t = SequenceInsert(s, e)",
        "e = Add(x, f)  t = SequenceInsert(s, e, zero)",
        "k = Unsqueeze(i, axis0)  e = Slice(x, k, end)  t = SequenceInsert(s, e)",
        "k = Unsqueeze(i, axis0)  d = Slice(x, k, end)  e = Slice(d, k, end, axis1)  t = SequenceInsert(s, e)",
    ],
    ids=["append", "prepend", "ragged", "ragged-on-two-axes"],
)
def test_a_list_may_be_an_output(body):
    source, runs = build_list_loop(body, "", outputs="seq(float[]) r", sizes=((2, 0), (2, 1), (3, 5)))()
    session = tenonrt.InferenceSession(source, providers=[CPU])
    oracle = create_onnxruntime_session(onnx.load_from_string(source))
    for feeds in runs:
        for actual, expected in zip(session.run(None, feeds)[0], oracle.run(None, feeds)[0], strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_elements_of_one_named_dim_may_differ():
    """The list is stacked on the assumption that both dims `n` are equal, and the run is then repeated without that."""
    model = onnx.load_from_string(
        build_list_loop("t = SequenceInsert(s, w)", "y = SequenceAt(r, last)", "l = SequenceConstruct(x)")()[0]
    )
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, ["n", 3]))
    source = model.SerializeToString()
    runs = [
        {"x": generate_floats(2, 3), "w": generate_floats(rows, 3, seed=1), "count": to_int64(2)} for rows in (2, 5)
    ]
    assert_runs_match_onnxruntime(tenonrt.InferenceSession(source, providers=[CPU]), source, runs)
