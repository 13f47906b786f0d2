"""Bound runs in main memory."""

import gc
import itertools
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import tenonrt
from tenonrt import OrtValue, OrtValueVector
from tests.support.compiler import REFERENCE, build_options, build_unoptimized_options
from tests.support.models import (
    assert_same,
    create_onnxruntime_session,
    create_session,
    generate_normal_floats,
    parse_model,
    to_int64,
)

CPU = "CPUExecutionProvider"
TWO_OUTPUTS = "g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x)  z = Abs(x) }"
to_ort_value = OrtValue.ortvalue_from_numpy


@pytest.fixture(scope="module", params=[CPU, REFERENCE])
def two_output_session(request):
    return create_session(TWO_OUTPUTS, [request.param])


def create_binding(session, feeds, **outputs):
    binding = session.io_binding()
    for name, feed in feeds.items():
        binding.bind_cpu_input(name, feed)
    for name, buffer in outputs.items():
        binding.bind_output(name) if buffer is None else binding.bind_ortvalue_output(name, to_ort_value(buffer))
    return binding


@pytest.mark.parametrize("size", [0, 5, 3_000_000])
def test_each_run_reads_and_writes_the_bound_arrays(two_output_session, size):
    x = generate_normal_floats(size)
    y = np.empty(size, np.float32)
    binding = create_binding(two_output_session, {"x": x}, z=None, y=y)
    earlier_results = []
    for _ in range(3):
        x += 1
        two_output_session.run_with_iobinding(binding)
        z, same = binding.get_outputs()
        earlier_results.append((z, abs(x)))
        assert np.array_equal(y, -x) and same.data_ptr() == to_ort_value(y).data_ptr()
    assert all(np.array_equal(z.numpy(), expected) for z, expected in earlier_results)
    assert not np.shares_memory(binding.copy_outputs_to_cpu()[1], y)


def test_a_bound_run_copies_nothing():
    session = create_session(TWO_OUTPUTS, [CPU])
    x = generate_normal_floats(1 << 20)
    binding = create_binding(session, {"x": x}, y=np.empty_like(x), z=np.empty_like(x))
    session.run_with_iobinding(binding)
    tracemalloc.start()
    try:
        session.run_with_iobinding(binding)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes // 100
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("outputs", ["disjoint", "aliasing the input", "none"])
def test_a_small_bound_run_takes_the_fast_path(outputs, monkeypatch):
    session = create_session(TWO_OUTPUTS, [CPU])
    x = generate_normal_floats(4)
    binding = create_binding(
        session, {"x": x}, y={"disjoint": x.copy(), "aliasing the input": x, "none": None}[outputs], z=None
    )
    session.run_with_iobinding(binding)
    monkeypatch.setattr(session._runner, "run", None)
    for rebind in (False, True, False, False):
        x[:] = generate_normal_floats(4)
        if rebind:
            binding.bind_cpu_input("x", x)
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [-generate_normal_floats(4), abs(generate_normal_floats(4))])


@pytest.mark.parametrize("provider", [CPU, REFERENCE])
def test_any_overlap_of_buffers_gives_the_unbound_results(provider):
    graph = """g (float[4] a, float[4] b) => (x, y, z) <int64[1] m = {-1}, int64[1] far = {-9}> {
        x = Slice(a, m, far, m, m)  y = Identity(b)  z = Sub(a, b) }"""
    session = create_session(graph, [provider], build_unoptimized_options())
    memory = generate_normal_floats(16)
    for a, b, outputs in itertools.product([0, 2], [0, 4, 5], itertools.permutations([0, 4, 8, 12], 3)):
        feeds = {"a": memory[a : a + 4], "b": memory[b : b + 4]}
        buffers = [memory[n : n + 4] for n in outputs]
        binding = create_binding(session, feeds, **dict(zip("xyz", buffers)))
        for _ in range(2):
            memory[:] = generate_normal_floats(16)
            expected = session.run(None, feeds)
            session.run_with_iobinding(binding)
            assert_same(buffers, expected)


@pytest.mark.parametrize("element_type", [ml_dtypes.bfloat16, onnx.TensorProto.BFLOAT16])
def test_raw_pointers_take_a_numpy_or_an_onnx_type(element_type):
    session = create_session("g (bfloat16[n] x) => (y) { y = Neg(x) }", [CPU])
    x = generate_normal_floats(6).astype(ml_dtypes.bfloat16)
    y = np.zeros(6, ml_dtypes.bfloat16)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, element_type, [6], x.ctypes.data)
    binding.bind_output("y", "cpu", 0, element_type, [6], y.ctypes.data)
    session.run_with_iobinding(binding)
    assert_same(y, -x)


def test_an_empty_tensor_may_have_a_null_pointer(two_output_session):
    binding = two_output_session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, [0], 0)
    binding.bind_output("y", "cpu", 0, np.float32, [0], 0)
    two_output_session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].shape() == [0]


def test_unaligned_and_strided_buffers(two_output_session):
    x = generate_normal_floats(10)[::-2]
    memory = np.zeros(21, np.uint8)
    binding = create_binding(two_output_session, {"x": x})
    binding.bind_output("y", "cpu", 0, np.float32, [5], memory.ctypes.data + 1)
    for _ in range(3):
        x += 1
        two_output_session.run_with_iobinding(binding)
        assert_same(memory[1:].view(np.float32), -x)


def test_a_converted_feed_is_read_again_in_each_run(two_output_session):
    binding = create_binding(two_output_session, {"x": (x := [1.0])}, y=None)
    for number in (2.0, 3.0):
        x.append(number)
        two_output_session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0].tolist() == [-element for element in x]


def test_a_binding_keeps_its_arrays_alive_and_their_shapes(two_output_session):
    x = np.ones(5, np.float32)
    y = np.ones(5, np.float32)
    binding = create_binding(two_output_session, {"x": x}, y=y)
    weak_references = [weakref.ref(x), weakref.ref(y)]
    x.shape = y.shape = (5, 1)
    del x, y
    gc.collect()
    two_output_session.run_with_iobinding(binding)
    assert_same(weak_references[1](), -weak_references[0]())
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    assert [reference() for reference in weak_references] == [None, None]


def test_device_bound_outputs_follow_the_shape_of_each_run(two_output_session):
    binding = create_binding(two_output_session, {}, y=None)
    assert not binding.get_outputs()[0].has_value()
    for size in (2, 2, 2, 7):
        binding.bind_ortvalue_input("x", to_ort_value(generate_normal_floats(size)))
        two_output_session.run_with_iobinding(binding)
        binding.bind_output("z")
        assert_same(binding.get_outputs_as_ortvaluevector()[0].numpy(), -generate_normal_floats(size))


def test_data_dependent_shapes_and_containers():
    session = create_session(
        "g (float[n] x) => (y, s) { i = NonZero(x)  y = Neg(i)  s = SequenceConstruct(x, x) }", [CPU]
    )
    x = np.float32([0, 1, 2])
    y = np.zeros((1, 2), np.int64)
    binding = create_binding(session, {"x": x}, y=y, s=None)
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [to_int64([[-1, -2]]), [x, x]])
    x[0] = 1
    with pytest.raises(RuntimeError, match=r"'y' is tensor\(int64\)\[1, 2\], but this run gives tensor\(int64\)\[1, 3"):
        session.run_with_iobinding(binding)
    with pytest.raises(RuntimeError, match=r"'s' is .* but this run gives seq\(tensor\(float\)\)"):
        session.run_with_iobinding(create_binding(session, {"x": x}, s=x.copy()))


def make_output_binder(dtype, size):
    return lambda binding, value: binding.bind_ortvalue_output("y", value(np.zeros(size, dtype)))


INVALID_BINDINGS = {
    r"'y' is tensor\(float\)\[4\], but this run gives tensor\(float\)\[3\]": make_output_binder("f", 4),
    r"'y' is tensor\(double\)\[3\], but this run gives tensor\(float\)\[3\]": make_output_binder("d", 3),
    r"'x' has type tensor\(double\)": lambda binding, _: binding.bind_cpu_input("x", np.ones(3)),
    "'x' has rank 2": lambda binding, _: binding.bind_cpu_input("x", generate_normal_floats(3, 1)),
    "no input 'q'": lambda binding, _: binding.bind_cpu_input("q", generate_normal_floats(3)),
    "'q'": lambda binding, _: binding.bind_output("q"),
    "No output is bound": lambda binding, _: binding.clear_binding_outputs(),
    "missing": lambda binding, _: binding.clear_binding_inputs(),
    "'y' cannot be bound.*pointer is 0": lambda binding, _: binding.bind_output("y", "cpu", 0, np.float32, [3], 0),
    "element_type and a shape": lambda binding, _: binding.bind_output("y", buffer_ptr=64),
}


@pytest.mark.parametrize("message", INVALID_BINDINGS)
def test_an_invalid_binding_raises_the_class_that_onnxruntime_raises(two_output_session, message):
    def bind_and_run(session, value, z):
        binding = session.io_binding()
        binding.bind_cpu_input("x", generate_normal_floats(3))
        binding.bind_ortvalue_output("z", value(z))
        INVALID_BINDINGS[message](binding, value)
        session.run_with_iobinding(binding)

    with pytest.raises((RuntimeError, ValueError)) as onnxruntime_error:
        bind_and_run(
            create_onnxruntime_session(TWO_OUTPUTS), onnxruntime.OrtValue.ortvalue_from_numpy, np.zeros(3, np.float32)
        )
    for names in (None, ["z"], ["z", "y"]):
        two_output_session.run(names, {"x": generate_normal_floats(3)})
    with pytest.raises(onnxruntime_error.type, match=message):
        bind_and_run(two_output_session, to_ort_value, z := np.zeros(3, np.float32))
    assert not z.any()


def test_invalid_bindings_raise_invalid_argument(two_output_session):
    binding = two_output_session.io_binding()
    read_only = np.frombuffer(bytes(12), np.float32)
    for message, bind_invalid in {
        "'y' cannot be bound.*read-only": lambda: binding.bind_ortvalue_output("y", to_ort_value(read_only)),
        "OrtValue is needed, not ndarray": lambda: binding.bind_ortvalue_input("x", read_only),
        r"from 0 up, not \[-1\]": lambda: binding.bind_input("x", "cpu", 0, np.float32, [-1], 64),
        "not a numeric element type": lambda: binding.bind_input("x", "cpu", 0, object, [1], 64),
        "is packed": lambda: binding.bind_input("x", "cpu", 0, onnx.TensorProto.INT4, [2], 64),
        "the device 'tpu'": lambda: binding.bind_output("y", "tpu"),
        "another session": lambda: create_session(TWO_OUTPUTS).run_with_iobinding(binding),
    }.items():
        with pytest.raises(tenonrt.InvalidArgument, match=message):
            bind_invalid()


def test_a_bound_run_obeys_its_options_and_reports_a_failed_kernel_check():
    session = create_session(
        parse_model("g (int64[n] i) => (y) { y = Gather(w, i) }", w=generate_normal_floats(4)), [CPU], build_options()
    )
    binding = create_binding(session, {"i": (i := to_int64([1]))}, y=None)
    run_options = tenonrt.RunOptions()
    session.run_with_iobinding(binding)
    run_options.terminate = True
    with pytest.raises(tenonrt.Fail, match="terminate") as caught:
        session.run_with_iobinding(binding, run_options)
    assert isinstance(caught.value, RuntimeError)
    i[0] = 9
    with pytest.raises(RuntimeError, match="index 9"):
        session.run_with_iobinding(binding)


def test_runs_on_ort_values_and_value_vectors(two_output_session):
    x = to_ort_value(generate_normal_floats(3))
    cpu = tenonrt.OrtDevice.make("cpu", 0)
    assert_same(
        [y.numpy() for y in two_output_session.run_with_ort_values(["z"], {"x": x})], [abs(generate_normal_floats(3))]
    )
    feeds = OrtValueVector([x])
    fetches = OrtValueVector()
    two_output_session.run_with_ortvaluevector(None, ["x"], feeds, ["y", "y"], fetches, [cpu, cpu])
    first, second = (value.numpy() for value in fetches)
    assert_same([first, second], [-generate_normal_floats(3)] * 2)
    two_output_session.run_with_ortvaluevector(None, ["x"], feeds, ["z", "y"], fetches, [cpu, cpu])
    assert_same([first, second], [abs(generate_normal_floats(3)), -generate_normal_floats(3)])
    with pytest.raises(RuntimeError, match="a feed for each name"):
        two_output_session.run_with_ortvaluevector(None, [], feeds, ["y"], OrtValueVector(), [cpu])
