"""OrtValue, OrtValueVector, SparseTensor, and feeds with DLPack."""

import gc
import weakref

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.sparse
from onnx import TensorProto, helper

import tenonrt
from tenonrt import OrtDevice, OrtSparseFormat, OrtValue, OrtValueVector, SparseTensor
from tests.support.models import (
    assert_same,
    create_onnxruntime_session,
    create_session,
    generate_normal_floats,
    parse_model,
    to_int64,
)

CPU = OrtDevice.make("cpu", 0)
NEG = "g (float[n] x) => (y) { y = Neg(x) }"
ACCESSORS = """shape data_type element_type device_name tensor_size_in_bytes has_value is_tensor is_sparse_tensor
    is_tensor_sequence __dlpack_device__""".split()


class ForeignTensor:
    """Another library's tensor."""

    def __init__(self, source):
        self.__dlpack__ = source.__dlpack__
        self.__dlpack_device__ = source.__dlpack_device__


@pytest.mark.parametrize(
    "make",
    [
        lambda kind: kind.ortvalue_from_numpy(generate_normal_floats(2, 3)),
        lambda kind: kind.ortvalue_from_numpy(to_int64(4)),
        lambda kind: kind.ortvalue_from_numpy(np.zeros((0, 2), bool)),
        lambda kind: kind.ortvalue_from_numpy(generate_normal_floats(4, 4).T[::2]),
        lambda kind: kind.ortvalue_from_shape_and_type([2, 5], np.float16),
        lambda kind: kind.ortvalue_from_shape_and_type([3], TensorProto.BFLOAT16),
        lambda kind: kind.ortvalue_from_numpy_with_onnx_type(np.ones(3, np.uint16), TensorProto.BFLOAT16),
        lambda kind: kind.from_dlpack(generate_normal_floats(3)),
    ],
)
def test_a_value_describes_itself_as_onnxruntimes_does(make):
    actual = make(OrtValue)
    expected = make(onnxruntime.OrtValue)
    assert [getattr(actual, name)() for name in ACCESSORS] == [getattr(expected, name)() for name in ACCESSORS]


def test_a_value_shares_its_array_and_keeps_it_alive():
    x = np.zeros((2, 2), np.float32)
    value = OrtValue.ortvalue_from_numpy(x)
    value.update_inplace(generate_normal_floats(4))
    value.numpy().shape = (4,)
    assert_same(x, generate_normal_floats(4).reshape(2, 2))
    assert (value.data_ptr(), value.shape()) == (x.ctypes.data, [2, 2])
    assert np.shares_memory(np.asarray(value), x) and not np.shares_memory(np.array(value), x)
    exported = np.from_dlpack(value)
    watched = weakref.ref(x)
    del x, value
    gc.collect()
    assert np.shares_memory(exported, watched())


def test_values_are_copied_into_each_other():
    targets = [OrtValue.ortvalue_from_shape_and_type([3], np.float32, memory_info=tenonrt.OrtMemoryInfo("Cpu"))]
    assert not targets[0].numpy().any()
    tenonrt.copy_tensors([OrtValue.ortvalue_from_numpy(generate_normal_floats(3).astype(">f4"))], targets)
    assert_same(targets[0].numpy(), generate_normal_floats(3))


def test_packed_elements_mean_what_they_do_in_onnxruntime():
    model = parse_model("g (int4[5] x) => (y) <float s = {1}> { y = DequantizeLinear(x, s) }")
    data = np.uint8([0x1F, 0x87, 0x03, 0, 0])
    actual, expected = (
        session.run(None, {"x": kind.ortvalue_from_numpy_with_onnx_type(data, TensorProto.INT4)})
        for session, kind in [
            (create_session(model), OrtValue),
            (create_onnxruntime_session(model), onnxruntime.OrtValue),
        ]
    )
    assert_same(actual, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.bool_, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_dlpack_keeps_the_type_and_the_memory(dtype):
    value = OrtValue.ortvalue_from_numpy(generate_normal_floats(2, 3).astype(dtype))
    for source in (ForeignTensor(value), value.to_dlpack()):
        again = OrtValue.from_dlpack(source)
        assert (again.data_type(), again.shape(), again.data_ptr()) == (value.data_type(), [2, 3], value.data_ptr())


def test_anything_with_dlpack_is_a_feed():
    session = create_session(NEG, ["CPUExecutionProvider"])
    for x in (
        generate_normal_floats(4),
        generate_normal_floats(8)[::-2],
        np.frombuffer(generate_normal_floats(4).tobytes(), np.float32),
    ):
        assert_same(session.run(None, {"x": ForeignTensor(x)}), [-x])
    with pytest.raises(tenonrt.InvalidArgument, match=r"'x' has type tensor\(double\)"):
        session.run(None, {"x": ForeignTensor(np.ones(2))})
    (far := ForeignTensor(generate_normal_floats(4))).__dlpack_device__ = lambda: (8, 0)
    with pytest.raises(tenonrt.InvalidArgument, match=r"'x'.*device type 8; move it to the CPU"):
        session.run(None, {"x": far})


def test_containers_pass_from_run_to_run_as_values():
    producer = create_session("g (float[n] x) => (s) { s = SequenceConstruct(x, x) }")
    (sequence,) = producer.run_with_ort_values(
        None, {"x": (x := OrtValue.ortvalue_from_numpy(generate_normal_floats(2)))}
    )
    assert (sequence.is_tensor_sequence(), sequence.data_type()) == (True, "seq(tensor(float))")
    consumer = create_session("g (seq(float[n]) s) => (y) { y = ConcatFromSequence<axis = 0>(s) }")
    for feed in (sequence, [x, ForeignTensor(x)]):
        assert_same(consumer.run(None, {"s": feed}), [np.tile(generate_normal_floats(2), 2)])
    assert OrtValue([{1: 0.5}]).data_type() == "seq(map(int64,tensor(float)))"


def test_a_vector_takes_values_capsules_and_pointers():
    vector = OrtValueVector()
    x = np.arange(6)
    vector.push_back(OrtValue.ortvalue_from_numpy(generate_normal_floats(2)))
    vector.push_back(generate_normal_floats(3).__dlpack__())
    vector.push_back_batch([x], [x.ctypes.data], [np.int64], [[2, 3]], [CPU])
    del x
    assert vector.element_type_at(2) == TensorProto.INT64
    assert OrtValue.from_dlpack(vector.dlpack_at(1)).shape() == [3]
    copies = [value.numpy() for value in vector.to_dlpacks(OrtValue.from_dlpack)]
    assert_same(copies, [generate_normal_floats(2), generate_normal_floats(3), np.arange(6).reshape(2, 3)])


def test_invalid_arguments_are_named():
    value = OrtValue.ortvalue_from_numpy(generate_normal_floats(3))
    consumed = generate_normal_floats(3).__dlpack__()
    OrtValue.from_dlpack(consumed)
    for message, invalid_call in {
        r"is tensor\(float\)\[3\], so tensor\(float\)\[4\] cannot": lambda: value.update_inplace(
            generate_normal_floats(4)
        ),
        r"so tensor\(int32\)\[3\] cannot": lambda: value.update_inplace(np.ones(3, np.int32)),
        "not a numeric element type": lambda: OrtValue.ortvalue_from_numpy(np.array(["a"])),
        "array is needed, not list": lambda: OrtValue.ortvalue_from_numpy([1]),
        "2-byte numbers": lambda: OrtValue.ortvalue_from_numpy_with_onnx_type(
            generate_normal_floats(3), TensorProto.BFLOAT16
        ),
        "contiguous": lambda: OrtValue.from_dlpack(generate_normal_floats(4)[::2]),
        "used already": lambda: OrtValue.from_dlpack(consumed),
        "cannot import this str": lambda: OrtValue.from_dlpack("x"),
        "not a sparse tensor": value.as_sparse_tensor,
        "is empty, not a tensor": OrtValue(None).numpy,
        "1 values to copy, but 0": lambda: tenonrt.copy_tensors([value], []),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            invalid_call()


DENSE = np.float32([[0, 1, 0], [0, 0, 0], [2, 0, 3]])
CSR = scipy.sparse.csr_array(DENSE)


def build_sparse_model(inputs, initializers=()):
    graph = helper.make_graph([], "g", inputs, [helper.make_sparse_tensor_value_info("x", TensorProto.FLOAT, [3, 3])])
    graph.sparse_initializer.extend(initializers)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


@pytest.mark.parametrize(
    "tensor",
    [
        SparseTensor.sparse_coo_from_numpy([3, 3], CSR.data, np.flatnonzero(DENSE), CPU),
        SparseTensor.sparse_coo_from_numpy([3, 3], CSR.data, np.argwhere(DENSE), CPU),
        SparseTensor.sparse_csr_from_numpy([3, 3], CSR.data, CSR.indices, CSR.indptr, CPU),
    ],
)
def test_sparse_tensors_are_feeds_and_results(tensor):
    model = build_sparse_model([helper.make_sparse_tensor_value_info("x", TensorProto.FLOAT, [3, 3])])
    session = create_session(model, ["CPUExecutionProvider"])
    value = OrtValue.ort_value_from_sparse_tensor(tensor)
    assert str(session.get_inputs()[0]) == str(create_onnxruntime_session(model).get_inputs()[0])
    assert (value.shape(), value.data_type(), value.element_type()) == ([3, 3], "sparse_tensor(float)", 1)
    assert np.shares_memory(tensor.values(), CSR.data) and not tensor.values().flags.writeable
    for result in (
        session.run(None, {"x": tensor})[0],
        session.run_with_ort_values(None, {"x": value})[0].as_sparse_tensor(),
    ):
        assert result.format() == OrtSparseFormat.ORT_SPARSE_COO
        assert_same([result.values(), result.as_coo_view().indices()], [CSR.data, to_int64([1, 6, 8])])


def test_a_sparse_initializer_is_a_sparse_result():
    parts = onnx.numpy_helper.from_array(CSR.data, "x"), onnx.numpy_helper.from_array(to_int64([1, 6, 8]))
    model = build_sparse_model([], [helper.make_sparse_tensor(*parts, [3, 3])])
    actual, expected = (
        session.run(None, {})[0] for session in (create_session(model), create_onnxruntime_session(model))
    )
    assert (actual.dense_shape(), actual.data_type()) == (expected.dense_shape(), expected.data_type())
    assert_same(actual.to_dense(), DENSE)
    assert_same(actual.values(), expected.values())


def test_sparse_views_strings_and_devices(second):
    tensor = SparseTensor.sparse_csr_from_numpy([3, 3], CSR.data, CSR.indices, CSR.indptr, CPU)
    moved = tensor.to_cuda(OrtDevice.make("second", 0))
    assert (moved.device_name(), moved.as_csrc_view().outer().tolist()) == ("second", [0, 1, 1, 3])
    assert_same(moved.to_dense(), DENSE)
    assert SparseTensor.sparse_coo_from_numpy([2], np.array(["a"]), to_int64([1]), CPU).to_dense().tolist() == ["", "a"]
    assert (
        not SparseTensor.sparse_csr_from_numpy([2, 2], generate_normal_floats(0), to_int64([]), to_int64([]), CPU)
        .to_dense()
        .any()
    )
    with pytest.raises(RuntimeError, match="ORT_SPARSE_CSRC, not ORT_SPARSE_COO"):
        tensor.as_coo_view()


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([[0, 9]], r"index \[9\] is outside"),
        ([[[0, 0], [1, -1]]], r"index \[1, -1\] is outside"),
        ([[0]], "2 values, but indices of shape"),
        ([[0.0, 1.0]], "integers"),
        ([[0, 1], [0, 2]], "one more outer index"),
        ([[0, 1], [0, 2, 1, 2]], "must rise from 0 to 2"),
    ],
)
def test_a_bad_sparse_tensor_is_refused(indices, message):
    make = SparseTensor.sparse_coo_from_numpy if len(indices) == 1 else SparseTensor.sparse_csr_from_numpy
    with pytest.raises(RuntimeError, match=message):
        make([3, 3], generate_normal_floats(2), *map(np.array, indices), CPU)


@pytest.mark.parametrize(
    ("name", "memory_type"), [("Cpu", "DEFAULT"), ("Cuda", "DEFAULT"), ("CudaPinned", "CPU_OUTPUT")]
)
def test_memory_is_described_as_in_onnxruntime(name, memory_type):
    def describe(module):
        info = module.OrtMemoryInfo(
            name, module.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, getattr(module.OrtMemType, memory_type)
        )
        device = module.OrtDevice.make(name.lower().removesuffix("pinned"), 0)
        numbers = info.device_id, info.mem_type, info.device_mem_type, info.device_vendor_id
        return info.name, *map(int, (*numbers, device.device_type(), device.device_vendor_id()))

    assert describe(tenonrt) == describe(onnxruntime)
