"""GEMMs with weights: the generated kernels for few rows, packed weights, int8, and merged siblings."""

import gc

import ml_dtypes
import numpy as np
import pytest

from tests.support.compiler import build_model, generate_floats
from tests.support.kernel_cases.quantized import build_int8_gemm_case, generate_small_weights
from tests.support.simulated_gpu.sessions import (
    assert_gpu_matches_reference,
    convert_to_16_bits,
    create_gpu_session,
    record_launches,
)

_ONNX_NAMES = {"float32": "float", "float16": "float16", "bfloat16": "bfloat16"}


def create_rows(depth, dtype, *row_counts):
    return [{"x": generate_floats(row_count, depth).astype(dtype)} for row_count in row_counts]


def build_packed_weights(name, bits, block_size, depth, width, dtype, zero_points=None):
    """Returns a MatMulNBits node from x to `name`, and its weights."""
    generator = np.random.default_rng([bits, depth, width, len(name)])
    block_count = depth // block_size
    weights = {
        f"{name}_b": generator.integers(0, 256, (width, block_count, block_size * bits // 8), np.uint8),
        f"{name}_s": generator.uniform(-1, 1, (width, block_count)).astype(dtype) / np.array(2**bits, dtype),
    }
    if zero_points == "packed":
        weights[f"{name}_z"] = generator.integers(0, 256, width * -(-block_count * bits // 8), np.uint8)
    elif zero_points == "float":
        weights[f"{name}_z"] = generator.uniform(0, 2**bits - 1, (width, block_count)).astype(dtype)
    attributes = f"K={depth}, N={width}, bits={bits}, block_size={block_size}"
    return f"{name} = com.microsoft.MatMulNBits <{attributes}> (x, {', '.join(weights)})", weights


def build_gemm_model(body, depth, dtype, **weights):
    element = _ONNX_NAMES[np.dtype(dtype).name]
    return build_model(f"({element}[m,{depth}] x) => ({element}[] y) {{ {body} }}", opset=21, **weights)


@pytest.mark.parametrize(
    ("dtype", "depth", "width"),
    [("float16", 32, 1), ("float16", 96, 37), ("float16", 2336, 20), ("bfloat16", 288, 16), ("float32", 1100, 5)],
)
def test_dense_weights_with_any_epilogue(any_gpu, dtype, depth, width):
    source = build_gemm_model(
        "p = MatMul(x, w)  q = Add(p, b)  y = Gelu(q)", depth, "float32", w=(depth, width), b=(width,)
    )
    runs = create_rows(depth, "float32", 1, 3, 0, 9, 17)
    assert_gpu_matches_reference(
        source if dtype == "float32" else convert_to_16_bits(source, dtype), runs, precision=dtype
    )


@pytest.mark.parametrize(
    ("bits", "block_size", "depth", "zero_points", "dtype"),
    [
        (4, 32, 576, None, np.float16),
        (4, 128, 256, "packed", np.float16),
        (8, 32, 96, "float", np.float16),
        (2, 64, 320, "packed", np.float16),
        (4, 32, 160, "packed", np.float32),
        pytest.param(4, 256, 4608, None, np.float16, marks=pytest.mark.full),
        pytest.param(8, 128, 384, None, np.float32, marks=pytest.mark.full),
        pytest.param(2, 32, 32, "float", np.float32, marks=pytest.mark.full),
        pytest.param(4, 64, 192, None, ml_dtypes.bfloat16, marks=pytest.mark.full),
        pytest.param(4, 16, 48, "packed", np.float16, marks=pytest.mark.full),
    ],
)
def test_packed_weights(any_gpu, bits, block_size, depth, zero_points, dtype):
    node, weights = build_packed_weights("y", bits, block_size, depth, 21, dtype, zero_points)
    assert_gpu_matches_reference(
        build_gemm_model(node, depth, dtype, **weights), create_rows(depth, dtype, 1, 10, 0, 65)
    )


def test_packed_weights_pass_through_the_scratch_in_slices(gpu, monkeypatch):
    monkeypatch.setattr("tenonrt_cuda.selection.gemm._SCRATCH_BYTES", 1)
    node, weights = build_packed_weights("p", 4, 32, 64, 300, np.float16)
    source = build_gemm_model(f"{node}  y = Add(p, b)", 64, np.float16, b=generate_floats(300).astype("f2"), **weights)
    assert_gpu_matches_reference(source, create_rows(64, np.float16, 70))
    assert gpu.count_events("gemm") == 3


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_packed_weights_are_not_dequantized_on_the_device(gpu, dtype):
    node, weights = build_packed_weights("y", 4, 32, 1024, 128, dtype)
    other_session = create_gpu_session(build_gemm_model("y = Neg(x)", 1024, dtype))
    gc.collect()
    before = gpu.reserved_bytes
    session = create_gpu_session(build_gemm_model(node, 1024, dtype, **weights))
    del other_session
    gc.collect()
    assert gpu.reserved_bytes - before == sum(weight.nbytes for weight in weights.values())
    assert session.run(None, create_rows(1024, dtype, 1)[0])[0].shape == (1, 128)


def test_packed_weights_that_attention_reads_are_dequantized(any_gpu):
    node, weights = build_packed_weights("y", 4, 32, 64, 8, np.float32)
    source = build_gemm_model(f"w = Softmax(x)  {node.replace('(x,', '(w,')}", 64, np.float32, **weights)
    assert_gpu_matches_reference(source, create_rows(64, np.float32, 3))


def build_projections(names_and_widths, is_packed, dtype):
    nodes = []
    weights = {}
    for name, width in names_and_widths.items():
        if is_packed:
            node, node_weights = build_packed_weights(name, 4, 32, 64, width, dtype)
        else:
            node = f"{name} = MatMul(x, {name}_w)"
            node_weights = {f"{name}_w": generate_floats(64, width, seed=len(name)).astype(dtype)}
        nodes.append(node)
        weights |= node_weights
    return "  ".join(nodes), weights


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_gated_unit_is_one_launch_for_few_rows(any_gpu, is_packed, dtype):
    nodes, weights = build_projections({"gate": 24, "up": 24}, is_packed, dtype)
    source = build_gemm_model(f"{nodes}  s = Sigmoid(gate)  a = Mul(gate, s)  y = Mul(a, up)", 64, dtype, **weights)
    assert_gpu_matches_reference(source, create_rows(64, dtype, 2, 70))
    assert record_launches(source, create_rows(64, dtype, 2)[0]) == [
        "SkinnyGemm" if dtype == np.float16 else "LoopNestKernel"
    ]


@pytest.mark.parametrize("is_packed", [False, True])
def test_siblings_are_one_gemm(any_gpu, is_packed):
    nodes, weights = build_projections({"q": 32, "ke": 8, "val": 8}, is_packed, np.float16)
    consumers = (
        "biased = Add(ke, b)  a = Softmax(q)  c = Softmax(biased)  d = Softmax(val)  y = Concat <axis=1> (a, c, d)"
    )
    source = build_gemm_model(f"{nodes}  {consumers}", 64, np.float16, b=generate_floats(8).astype("f2"), **weights)
    assert_gpu_matches_reference(source, create_rows(64, np.float16, 1, 70))
    assert record_launches(source, create_rows(64, np.float16, 70)[0]).count("Gemm") == 1


@pytest.mark.parametrize("input_type", ["uint8", "int8"])
def test_int8_gemms_reach_the_library_and_stay_exact(any_gpu, input_type):
    source, runs = build_int8_gemm_case(
        128, generate_weights=generate_small_weights, input_type=input_type, weight_zero_point=0, column_count=48
    )
    assert_gpu_matches_reference(source, runs)
    assert "Gemm" in record_launches(source, runs[1])


def test_a_gpu_without_tensor_cores_gets_the_general_kernel(gpu, monkeypatch):
    from tenonrt_cuda.libraries.driver import get_driver

    monkeypatch.setattr(get_driver(0), "architecture", 75)
    node, weights = build_packed_weights("y", 4, 32, 64, 9, np.float16)
    assert_gpu_matches_reference(build_gemm_model(node, 64, np.float16, **weights), create_rows(64, np.float16, 1, 9))
    assert all(gpu.nvrtc(source, 75) and "mma_float16(v" not in source for source in gpu.sources)
