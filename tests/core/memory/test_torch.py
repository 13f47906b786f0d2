"""torch tensors as feeds, and the helpers that bind them."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tenonrt
from tenonrt import OrtValue
from tenonrt.transformers.io_binding_helper import CudaSession, GpuBindingManager, IOBindingHelper, TypeHelper
from tests.core.memory.decoder import HEADS, MODEL, SHARING, WIDTH, compute_expected_steps
from tests.support.models import assert_same, create_onnxruntime_session, create_session, generate_normal_floats

pytestmark = pytest.mark.full
CPU = ["CPUExecutionProvider"]
NEG = "g (float[n] x) => (float[n] y) { y = Neg(x) }"


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


def test_the_helpers_import_torch_only_when_called():
    code = "import sys, tenonrt.transformers.io_binding_helper; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("onnx_name", "name"), [("float", "float32"), ("bfloat16",) * 2, ("float8e5m2", "float8_e5m2")]
)
def test_tensors_pass_both_ways_without_a_copy(torch, onnx_name, name):
    x = torch.arange(6.0).to(getattr(torch, name))
    session = create_session(f"g ({onnx_name}[n] x) => (y) {{ y = Cast<to = 1>(x) }}", CPU)
    assert_same(session.run(None, {"x": x[::2]}), [np.float32([0, 2, 4])])
    value = OrtValue.from_dlpack(x)
    back = torch.from_dlpack(value)
    assert (back.dtype, back.data_ptr(), value.data_type()) == (x.dtype, x.data_ptr(), f"tensor({onnx_name})")


def test_a_tensor_that_torch_will_not_export(torch):
    with pytest.raises(tenonrt.InvalidArgument, match=r"'x'.*detach"):
        create_session(NEG, CPU).run(None, {"x": torch.ones(2, requires_grad=True)})


def test_types_agree_with_onnxruntimes_helper(torch):
    from onnxruntime.transformers.io_binding_helper import TypeHelper as Theirs

    for name in "int64 int32 float float16 bool uint8 int8 double int16 uint16 uint32 uint64 complex64".split():
        for method in ("ort_type_to_numpy_type", "ort_type_to_torch_type", "ort_type_to_onnx_type"):
            assert getattr(TypeHelper, method)(f"tensor({name})") == getattr(Theirs, method)(f"tensor({name})")
        kind = Theirs.ort_type_to_torch_type(f"tensor({name})")
        assert TypeHelper.torch_type_to_numpy_type(kind) is Theirs.torch_type_to_numpy_type(kind)
    assert TypeHelper.get_io_numpy_type_map(create_session(MODEL)) == Theirs.get_io_numpy_type_map(
        create_onnxruntime_session(MODEL)
    )
    assert TypeHelper.torch_type_to_numpy_type(torch.bfloat16) is ml_dtypes.bfloat16
    for invalid_call in (
        lambda: TypeHelper.ort_type_to_torch_type("tensor(string)"),
        lambda: TypeHelper.ort_type_to_numpy_type("seq(tensor(float))"),
        lambda: TypeHelper.torch_type_to_numpy_type(torch.qint8),
        lambda: TypeHelper.get_input_type(create_session(NEG), "y"),
    ):
        with pytest.raises(ValueError):
            invalid_call()


def test_flat_buffers_serve_a_past_that_grows_from_nothing(torch):
    graph = """g (int64[1, 1] input_ids, float[1, n] past_0) => (float[1, m] present_0) {
        new = Cast<to = 1>(input_ids)  present_0 = Concat<axis = 1>(past_0, new) }"""
    session = create_session(graph, CPU)
    past = torch.empty(1, 0)
    buffers = IOBindingHelper.get_output_buffers(session, {"present_0": [1, 3]}, "cpu")

    def step(length):
        shapes = {"present_0": [1, length]}
        ids = torch.tensor([[length]])
        session.run_with_iobinding(
            IOBindingHelper.prepare_io_binding(session, ids, None, None, [past], buffers, shapes)
        )
        return IOBindingHelper.get_outputs_from_io_binding_buffer(session, buffers, shapes)[0]

    for length in (1, 2, 3):
        past = torch.from_numpy(step(length))
    assert past.tolist() == [[1, 2, 3]]
    with pytest.raises(RuntimeError, match=r"3 elements, but \[1, 4\] needs 4"):
        step(4)


@pytest.mark.parametrize("captured", [False, True])
def test_a_decode_loop_with_one_buffer_for_past_and_present(torch, captured):
    row = [1, HEADS, 1, WIDTH]
    cache = [1, HEADS, 8, WIDTH]
    shapes = {"x": row, "y": row, "at": [1]} | dict.fromkeys([*SHARING, *SHARING.values()], cache)
    binding = GpuBindingManager(create_session(MODEL, CPU), torch.device("cpu")).get_binding(shapes, captured, SHARING)
    feeds = {"x": torch.from_numpy(generate_normal_floats(*row))} | {name: torch.zeros(cache) for name in SHARING}
    addresses = set()
    for step, expected in enumerate(compute_expected_steps(generate_normal_floats(*row), 8)):
        outputs = binding.infer(feeds | {"at": torch.tensor([step])})
        np.testing.assert_allclose(outputs["y"], expected, atol=1e-5)
        feeds = {"x": outputs["y"]} | {past: outputs[present] for past, present in SHARING.items()}
        addresses.add(outputs["present_k"].data_ptr())
    assert len(addresses) == 1


def test_the_manager_keeps_a_graph_for_each_shape_up_to_its_limit(torch):
    manager = GpuBindingManager(create_session(NEG, CPU), "cpu", max_cuda_graphs=2)
    used = []
    for size in (1, 2, 3, 4, 1):
        used.append(manager.get_binding({"x": [size], "y": (size,)}, use_cuda_graph=True))
        assert used[-1].infer({"x": torch.ones(size), "unused": None})["y"].tolist() == [-1] * size
    assert [binding.last_run_gpu_graph_id for binding in used] == [0, 1, -1, -1, 0]
    assert used[2] is used[3] is manager.no_graph_binding
    assert used[0].get_run_options(disable_cuda_graph_in_run=True).get_run_config_entry("gpu_graph_id") == "-1"
    with pytest.raises(RuntimeError, match=r"fixed inputs: 'x' is torch.float32 \[1\], not torch.float32 \[2\]"):
        used[0].infer({"x": torch.ones(2)})


def test_a_tensor_of_another_type_or_layout_is_refused(torch):
    helper = CudaSession(create_session(NEG, CPU), "cpu")
    helper.allocate_buffers({"y": [2]})
    for message, x in {r"tensor\(double\)": torch.ones(2).double(), "not contiguous": torch.ones(4)[::2]}.items():
        with pytest.raises(RuntimeError, match=message):
            helper.infer({"x": x})
    assert helper.get_cuda_provider_options(1, True, 7)["user_compute_stream"] == "7"
