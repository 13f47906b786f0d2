"""Data-dependent shapes in generated code, and the graph breaks that remain."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tenonrt
from tenonrt._planning import planner
from tenonrt._runtime.executor import Executor
from tenonrt.errors import CompileError, InvalidArgument
from tenonrt_cpu.provider import CpuProvider
from tenonrt_cpu.runtime import dynamic_executable
from tenonrt_loops import fusion
from tenonrt_reference import ReferenceProvider
from tests.support.compiler import (
    CPU,
    REFERENCE,
    build_model,
    build_options,
    create_compiled_session,
    generate_floats,
)
from tests.support.dynamic_cases import CASES, build_masked_case, to_int64
from tests.support.dynamic_runs import assert_matches_in_each_allocation_mode, assert_runs_match_onnxruntime

QUICK_CASES = (
    "compress",
    "concat",
    "chain",
    "top-k",
    "slice",
    "suppress-corners",
    "loop-row",
    "loop-compress",
    "branch",
)


@pytest.fixture(autouse=True)
def disable_specialization(monkeypatch):
    """Otherwise the first values of a small feed would be constants."""
    monkeypatch.setattr(planner, "MAX_SPECIALIZED_PLANS", 0)


@pytest.fixture
def graph_breaks(monkeypatch):
    """Gets an element for each stage that ends in a graph break."""
    stages = []
    run_stage = Executor.run_stage

    def record_stage(executor, *arguments):
        stages.append(executor)
        return run_stage(executor, *arguments)

    monkeypatch.setattr(Executor, "run_stage", record_stage)
    return stages


def record_partitions(monkeypatch, provider_class):
    partitions = []
    compile_partition = provider_class.compile

    def compile_and_record(provider, partition):
        partitions.append(partition)
        return compile_partition(provider, partition)

    monkeypatch.setattr(provider_class, "compile", compile_and_record)
    return partitions


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK_CASES else pytest.mark.full) for case in CASES]
)
def test_one_partition_agrees_with_onnxruntime(case, graph_breaks, monkeypatch):
    source, runs = CASES[case]()
    numpy_partitions = record_partitions(monkeypatch, ReferenceProvider)
    assert_matches_in_each_allocation_mode(source, runs, monkeypatch)
    assert graph_breaks == []
    assert numpy_partitions == []


@pytest.mark.parametrize("case", CASES)
def test_the_reference_provider_agrees_with_onnxruntime(case):
    source, runs = CASES[case]()
    assert_runs_match_onnxruntime(tenonrt.InferenceSession(source, providers=[REFERENCE]), source, runs)


@pytest.mark.full
@pytest.mark.parametrize("case", ["compress", "suppress-corners", "unique-float-unsorted"])
def test_extern_kernels_at_every_vector_width(case, unit, guard_pages):
    source, runs = CASES[case]()
    assert_runs_match_onnxruntime(create_compiled_session(source, unit), source, runs, guard_pages)


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [
        build_options(enable_mem_pattern=False, enable_mem_reuse=False),
        build_options(execution_mode=tenonrt.ExecutionMode.ORT_PARALLEL),
        build_options({"session.disable_prepacking": "1"}),
    ],
)
@pytest.mark.parametrize("case", ["dense-layer", "loop-prefix"])
def test_session_options_keep_the_results(case, options):
    source, runs = CASES[case]()
    assert_runs_match_onnxruntime(tenonrt.InferenceSession(source, options, [CPU]), source, runs)


@pytest.mark.parametrize(
    ("case", "invalid_operands"),
    [
        pytest.param(
            "reshape",
            {
                (7, 2, 2): "element counts",
                (7, -1, 1): "element counts",
                (-1, -1, 2): "only one size may be -1",
                (-2, 6, -10): "below -1",
                (6, 20, 0): "that the input lacks",
                (2**32, 2**32, -1): "size",
            },
        ),
        pytest.param("tile", {(-1, 2): "size", (2**40, 2**40): "size"}, marks=pytest.mark.full),
        pytest.param(
            "pad-edge",
            {(-4, 0, -4, 0): "padded size of axis 0", (0, -20, 0, 3): "cropped size", (2**63 - 1, 0, 9, 0): "exceeds"},
            marks=pytest.mark.full,
        ),
        pytest.param("one-hot", {(-3,): "size"}, marks=pytest.mark.full),
    ],
)
def test_an_invalid_computed_operand_is_an_error(case, invalid_operands, guard_pages):
    source, runs = CASES[case]()
    session = create_compiled_session(source)
    for values, message in invalid_operands.items():
        with pytest.raises(InvalidArgument, match=message):
            session.run(None, {"x": generate_floats(6, 20), "negated": -to_int64(*values)})
    assert_runs_match_onnxruntime(session, source, runs[:1])


def test_a_loop_that_slices_by_its_counter_may_never_run():
    source, _ = CASES["loop-row"]()
    for provider in (CPU, REFERENCE):
        total, rows = tenonrt.InferenceSession(source, providers=[provider]).run(None, {"x": generate_floats(0, 4)})
        assert total.tolist() == [[0] * 4]
        assert len(rows) == 0


def test_a_slice_by_a_counter_past_the_end_is_empty():
    source = build_model(
        """(float[3,2] x) => (float[] y) { y = Loop(count, "", zeros) <body = b (int64 i, bool c, float[1,2] s)
            => (bool d, float[1,2] t) { d = Identity(c) start = Unsqueeze(i, zero) end = Add(start, one)
            row = Slice(x, start, end, zero) sum = ReduceSum(row, zero) t = Add(s, sum) }> }""",
        count=np.array(6),
        zeros=np.zeros((1, 2), np.float32),
        zero=to_int64(0),
        one=to_int64(1),
    )
    assert_runs_match_onnxruntime(create_compiled_session(source), source, [{"x": generate_floats(3, 2)}])


def test_a_loop_state_is_initialized_if_only_an_unused_size_follows_it(guard_pages):
    source = build_model(
        """(float[4] x) => (float[] y) { y = Loop(count, "", x) <body = b (int64 i, bool c, float[4] s)
            => (bool d, float[4] t) { d = Identity(c) t = Sin(s) unused = NonZero(t) }> }""",
        count=np.array(3),
    )
    session = create_compiled_session(source, optimize=False)
    assert_runs_match_onnxruntime(session, source, [{"x": generate_floats(4)}], guard_pages)


def test_a_chain_of_selections_is_offered_and_compiled_once(monkeypatch):
    length = 50
    nodes = " ".join(f"m{i} = Greater(x{i}, zero) x{i + 1} = Compress(x{i}, m{i})" for i in range(length))
    source = build_model(f"(float[99] x0) => (float[] x{length}) {{ {nodes} }}", zero=np.float32([0]))
    offered_nodes = []
    claim = CpuProvider.claim
    monkeypatch.setattr(CpuProvider, "claim", lambda self, node: offered_nodes.append(node) or claim(self, node))
    partitions = record_partitions(monkeypatch, CpuProvider)
    assert_runs_match_onnxruntime(create_compiled_session(source), source, [{"x0": generate_floats(99)}])
    assert len(offered_nodes) == 2 * length
    assert len(partitions) == 1


def test_the_verifier_rejects_a_use_before_the_binding(monkeypatch):
    monkeypatch.setattr(fusion, "_uses_other_unbacked_symbols", lambda copy, source: False)
    source, runs = CASES["concat"]()
    with pytest.raises(CompileError, match="outside the scope of its binding"):
        create_compiled_session(source).run(None, runs[0])


TWO_SELECTIONS = """(float[n] x, bool[n] m, bool[n] k) => (float[] y) {
    a = Compress(x, m) b = Compress(x, k) y = %s }"""


@pytest.mark.parametrize(
    ("operation", "message"),
    [("Squeeze(a, zero)", "the size of axis 0 and 1"), ("Reshape(a, one)", "element counts"), ("MatMul(a, b)", "")],
)
def test_a_requirement_on_an_unbacked_size_is_checked(operation, message, guard_pages):
    source = build_model(TWO_SELECTIONS % operation, zero=to_int64(0), one=to_int64(1))
    session = create_compiled_session(source)
    feeds = {"x": generate_floats(4), "m": np.array([0, 1, 0, 0], bool), "k": np.array([0, 0, 1, 0], bool)}
    assert_runs_match_onnxruntime(session, source, [feeds])
    with pytest.raises(InvalidArgument, match=message or "MatMul"):
        session.run(None, feeds | {"m": np.zeros(4, bool)})


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("top-k", {"k": to_int64(41)}, "its k is 41, but must be from 0 to 40"),
        ("top-k", {"k": to_int64(-1)}, "its k is -1"),
        ("range-int64", {"c": np.array(0)}, "delta must not be 0"),
        ("range-int64", {"a": np.array(-(2**63)), "b": np.array(2**63 - 1)}, "too large"),
        ("range-float", {"c": np.array(0, np.float32)}, "delta must not be 0"),
        ("range-float", {"b": np.array(np.nan, np.float32)}, "has no end"),
        ("suppress-corners", {"iou": np.float32([1.5])}, "iou_threshold must be from 0 to 1"),
    ],
)
def test_an_invalid_size_is_an_error_and_the_next_run_succeeds(case, changes, message):
    source, runs = CASES[case]()
    session = create_compiled_session(source)
    with pytest.raises(InvalidArgument, match=message):
        session.run(None, runs[0] | changes)
    assert_runs_match_onnxruntime(session, source, runs[:1])


def test_a_product_of_unbacked_sizes_cannot_wrap_around():
    source = build_model(
        """(int64 n) => (int64[] y) { a = Range(first, n, step) b = Range(step, n, step)
            column = Unsqueeze(a, one) y = Add(column, b) }""",
        first=np.array(0),
        step=np.array(1),
        one=to_int64(1),
    )
    with pytest.raises(InvalidArgument, match="too large"):
        create_compiled_session(source).run(None, {"n": np.array(2**32 + 1)})


def test_memory_follows_the_actual_size_and_not_the_bound(monkeypatch):
    block_sizes = []
    allocate_block = dynamic_executable.DynamicPartition._allocate_block

    def record_block(partition, call, byte_count):
        block_sizes.append(byte_count)
        return allocate_block(partition, call, byte_count)

    monkeypatch.setattr(dynamic_executable.DynamicPartition, "_allocate_block", record_block)
    source, _ = CASES["chain"]()
    mask = np.arange(1_000_000) % 50_000 == 0
    feeds = {"x": generate_floats(len(mask)), "m": mask}
    assert_runs_match_onnxruntime(create_compiled_session(source), source, [feeds])
    assert 0 < sum(block_sizes) < 10_000


def test_concurrent_runs_have_their_own_sizes():
    source, runs = CASES["dense-layer"]()
    large_mask = np.arange(40_000) % 3 > 0
    runs.append({"x": generate_floats(len(large_mask), 8), "m": large_mask})
    session = create_compiled_session(source, threads=2)
    expected = [session.run(None, feeds) for feeds in runs]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda feeds: session.run(None, feeds), runs * 8))
    np.testing.assert_equal(actual, expected * 8)


def test_a_binding_follows_the_elements_of_its_feeds():
    source, _ = CASES["compress"]()
    session = create_compiled_session(source)
    x = generate_floats(4, 3)
    mask = np.zeros(4, bool)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_cpu_input("m", mask)
    for row in range(4):
        mask[row] = True
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], x[mask])
    buffer = np.zeros_like(x)
    binding.bind_ortvalue_output("y", tenonrt.OrtValue.ortvalue_from_numpy(buffer))
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(buffer, x)
    mask[0] = False
    with pytest.raises(InvalidArgument, match=r"this run gives tensor\(float\)\[3, 3\]"):
        session.run_with_iobinding(binding)


def test_a_later_partition_reads_the_size_and_another_provider_never_sees_it(monkeypatch, graph_breaks):
    """The first Det separates two partitions that use one symbol. The second Det reads a value that has it."""
    text = """(float[n,2,2] x, bool[n] m) => (float[] y, int64[] sizes, float[] dets) {
        rows = Compress<axis=0>(x, m) shape = Shape(rows) sum = ReduceSum(rows, zero) det = Det(sum)
        y = Mul(rows, det) sign = Sign(det) factor = Cast<to=7>(sign) sizes = Mul(shape, factor) dets = Det(y) }"""
    source, runs = build_masked_case(text, [2, 2], zero=to_int64(0))
    claim = CpuProvider.claim
    refusal = tenonrt.plugin.Claim("the test refuses it")
    monkeypatch.setattr(
        CpuProvider, "claim", lambda self, node: refusal if node.op_type == "Det" else claim(self, node)
    )
    compiled_partitions = record_partitions(monkeypatch, CpuProvider)
    numpy_partitions = record_partitions(monkeypatch, ReferenceProvider)
    runs = [feeds for feeds in runs if feeds["m"].any()]
    assert_runs_match_onnxruntime(tenonrt.InferenceSession(source, providers=[CPU]), source, runs)
    assert len(graph_breaks) == len(runs)
    assert any(part.types[value].unbacked_symbols for part in compiled_partitions for value in part.inputs)
    assert not any(node.has_unbacked_symbols for part in numpy_partitions for node in part.nodes)


def test_a_failing_generator_falls_back_to_graph_breaks(monkeypatch, graph_breaks):
    compile_partition = CpuProvider.compile

    def fail_on_compress(provider, partition):
        if any(node.op_type == "Compress" for node in partition.nodes):
            raise CompileError("the test fails it")
        return compile_partition(provider, partition)

    monkeypatch.setattr(CpuProvider, "compile", fail_on_compress)
    monkeypatch.delenv("TENONRT_STRICT_COMPILE")
    source, runs = CASES["dense-layer"]()
    assert_runs_match_onnxruntime(tenonrt.InferenceSession(source, providers=[CPU]), source, runs)
    assert len(graph_breaks) == len(runs)


def test_the_dump_and_the_profile_show_unbacked_symbols(tmp_path):
    source, runs = CASES["compress"]()
    entries = {"tenonrt.dump_ir_directory": str(tmp_path / "ir")}
    options = build_options(entries, enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    session = tenonrt.InferenceSession(source, options, [CPU])
    assert_runs_match_onnxruntime(session, source, runs[:1])
    with open(session.end_profiling()) as profile:
        assert "TrueIndices" in profile.read()
    loop_ir = next((tmp_path / "ir").rglob("*lowered.loop-ir.txt")).read_text()
    assert "dim u0 = 'y[0]'" in loop_ir
    assert "extern BindSizeParams(symbol=u0, upper_bound=s0" in loop_ir
