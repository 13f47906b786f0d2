"""The smallest form of each kind of fault that the fuzzer has found."""

import gc

import numpy as np
import onnx
import pytest

import tenonrt
from tests.support.compiler import REFERENCE
from tests.support.guard_pages import install_guard_pages
from tests.support.models import assert_same, create_session, generate_normal_floats, parse_model, to_int64

CPU = "CPUExecutionProvider"
on_both_providers = pytest.mark.parametrize("provider", [CPU, REFERENCE])
ATTENTION = parse_model(
    "g (float[a,b,c,d] q, float[a,e,f,d] k, float[a,e,f,h] v) => (y) { y = Attention(q, k, v) }", 23
)


@on_both_providers
def test_heads_of_size_zero_get_uniform_attention(provider):
    feeds = {
        "q": generate_normal_floats(1, 1, 1, 0),
        "k": generate_normal_floats(1, 1, 2, 0),
        "v": generate_normal_floats(1, 1, 2, 3),
    }
    assert_same(create_session(ATTENTION, [provider]).run(None, feeds), [feeds["v"].mean(2, keepdims=True)])


@on_both_providers
def test_a_symbolic_divisor_must_be_positive(provider):
    with pytest.raises(tenonrt.InvalidArgument, match="count of key heads"):
        create_session(ATTENTION, [provider]).run(None, dict.fromkeys("qkv", generate_normal_floats(1, 0, 2, 3)))


@on_both_providers
def test_a_huge_stride_that_is_never_taken(provider):
    model = f"g (float[1,1,n] x) => (y) {{ y = MaxPool <kernel_shape = [1], strides = [{2**62}]> (x) }}"
    assert_same(
        create_session(model, [provider]).run(None, {"x": generate_normal_floats(1, 1, 3)}),
        [generate_normal_floats(1, 1, 3)[..., :1]],
    )


def test_a_loop_of_at_most_one_iteration_stores_one_element(monkeypatch):
    relocate = install_guard_pages(monkeypatch, at_end=True)
    model = "g (float[m] a, float[1,n] b) => (y) { y = ai.onnx.ml.FeatureVectorizer <inputdimensions = [1, 2]> (a, b) }"
    feeds = {"a": relocate(np.float32([1, 2, 3])), "b": relocate(np.float32([[4, 5]]))}
    assert_same(create_session(model, [CPU]).run(None, feeds), [np.float32([[1, 4, 5]])])


@on_both_providers
def test_an_optional_keeps_its_size_after_the_first_run(provider):
    session = create_session("g (optional(float[4]) x) => (y) { y = OptionalHasElement(x) }", [provider])
    session.run(None, {"x": generate_normal_floats(4)})
    with pytest.raises(tenonrt.InvalidArgument, match="expects size 4"):
        session.run(None, {"x": generate_normal_floats(5)})


def test_an_operator_that_runs_out_of_memory_says_so():
    model = parse_model("g (float[n] x) => (y) { y = Pad(x, pads) }", pads=to_int64([0, 1 << 47]))
    with pytest.raises(tenonrt.Fail, match=r"not enough memory.*Pad"):
        create_session(model).run(None, {"x": generate_normal_floats(1)})


def test_data_in_the_field_of_another_type():
    model = parse_model("g () => (y) { y = Neg(w) }")
    model.graph.initializer.add(name="w", dims=[1], data_type=onnx.TensorProto.INT8, float_data=[1])
    with pytest.raises(tenonrt.InvalidGraph, match=r"'w'.*float_data"):
        create_session(model)


def test_a_negative_size_in_a_data_file(tmp_path):
    model = parse_model("g () => (y) { y = Neg(w) }")
    tensor = model.graph.initializer.add(name="w", dims=[1], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="model.onnx")
    tensor.dims[0] = -1
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tenonrt.InvalidGraph, match="'w' needs -4 bytes"):
        create_session(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    "setting", [{"intra_op_num_threads": np.ones(2, int)}, {"profile_file_prefix": "a\0"}, {"logid": "\ud800"}]
)
def test_an_option_value_that_only_resembles_a_valid_one(setting):
    with pytest.raises(tenonrt.InvalidArgument, match=next(iter(setting))):
        tenonrt.SessionOptions(**setting)


def test_a_weight_can_be_read_while_it_is_collected():
    class Reader:
        def __del__(self):
            sizes.append(self.weight.nbytes)

    sizes = []
    reader = Reader()
    reader.weight = tenonrt._memory.weights.Weight(np.array(["abc"], object))
    reader.cycle = reader
    del reader
    gc.collect()
    assert sizes == [3]


def test_an_override_with_an_empty_name_fixes_no_size():
    settings = tenonrt.SessionOptions()
    settings.add_free_dimension_override_by_name("", 0)
    settings.add_free_dimension_override_by_denotation("", 0)
    assert create_session("g (float[n,3] x) => (y) { y = Neg(x) }", settings=settings).get_inputs()[0].shape == ["n", 3]


def test_a_matmul_with_a_huge_prime_k_loads():
    session = create_session(
        f"g (float[m,{2**47 - 115}] a, float[{2**47 - 115},n] b) => (y) {{ y = MatMul(a, b) }}", [CPU]
    )
    assert session.get_outputs()[0].shape == ["m", "n"]


@on_both_providers
def test_an_empty_input_has_no_sequence_to_reverse(provider):
    session = create_session("g (float[t,b] x, int64[b] n) => (y) { y = ReverseSequence(x, n) }", [provider])
    assert_same(
        session.run(None, {"x": generate_normal_floats(0, 2), "n": to_int64([4, -1])}), [generate_normal_floats(0, 2)]
    )
