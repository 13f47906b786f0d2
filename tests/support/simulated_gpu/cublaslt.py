"""A fake of the cuBLASLt subset in use: D = epilogue(alpha * op(A) op(B) + beta * C), on column-major matrices."""

import ctypes
import itertools
from enum import IntEnum

import ml_dtypes
import numpy as np

from tests.support.simulated_gpu.simulator import SIMULATOR, view_device_memory

CudaDataType = IntEnum(
    "CudaDataType",
    {"CUDA_R_32F": 0, "CUDA_R_64F": 1, "CUDA_R_16F": 2, "CUDA_R_8I": 3, "CUDA_R_32I": 10, "CUDA_R_16BF": 14},
)
ComputeType = IntEnum(
    "ComputeType", {"COMPUTE_32F": 68, "COMPUTE_64F": 70, "COMPUTE_32I": 72, "COMPUTE_32F_FAST_TF32": 77}
)
Operation = IntEnum("Operation", {"N": 0, "T": 1})
Epilogue = IntEnum("Epilogue", {"DEFAULT": 1, "RELU": 2, "BIAS": 4, "RELU_BIAS": 6, "GELU": 32, "GELU_BIAS": 36})
ReductionScheme = IntEnum("ReductionScheme", {"COMPUTE_TYPE": 2})
MatmulDescAttribute = IntEnum("MatmulDescAttribute", {"TRANSA": 3, "TRANSB": 4, "EPILOGUE": 7, "BIAS_POINTER": 8})
MatrixLayoutAttribute = IntEnum("MatrixLayoutAttribute", {"BATCH_COUNT": 5, "STRIDED_BATCH_OFFSET": 6})
MatmulPreferenceAttribute = IntEnum(
    "MatmulPreferenceAttribute",
    {"MAX_WORKSPACE_BYTES": 1, "REDUCTION_SCHEME_MASK": 3}
    | {f"MIN_ALIGNMENT_{letter}_BYTES": number for number, letter in enumerate("ABCD", 5)},
)
matmul_heuristic_result_dtype = np.dtype(
    [("algo", "u8", 8), ("workspace_size", "u8"), ("state", "i4"), ("rest", "u1", 20)]
)
_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 3: np.int8, 10: np.int32, 14: ml_dtypes.bfloat16}
_descriptors = {}
_handles = itertools.count(1)


class cuBLASLtError(Exception):
    def __init__(self, status):
        self.status = status


def _create_descriptor(**fields):
    handle = next(_handles)
    _descriptors[handle] = fields
    return handle


def _read_scalar(address, dtype):
    return np.frombuffer(ctypes.string_at(address, np.dtype(dtype).itemsize), dtype)[0].item()


def _set_attribute(descriptor, attribute, address, size):
    dtype = np.dtype(_get_attribute_dtype(attribute))
    assert size == dtype.itemsize
    _descriptors[descriptor][attribute.name] = _read_scalar(address, dtype)


def _get_attribute_dtype(attr):
    return np.int64 if attr.name in ("BIAS_POINTER", "STRIDED_BATCH_OFFSET", "MAX_WORKSPACE_BYTES") else np.int32


get_matmul_desc_attribute_dtype = get_matrix_layout_attribute_dtype = _get_attribute_dtype
get_matmul_preference_attribute_dtype = _get_attribute_dtype


def get_version():
    return 130000


def create():
    return _create_descriptor()


def matmul_desc_create(compute_type, scale_type):
    assert (compute_type == ComputeType.COMPUTE_64F) == (scale_type == CudaDataType.CUDA_R_64F)
    return _create_descriptor(compute=compute_type, scale=_DTYPES[scale_type])


def matrix_layout_create(type, rows, cols, ld):
    assert ld >= rows > 0 and cols > 0
    return _create_descriptor(dtype=_DTYPES[type], rows=rows, cols=cols, ld=ld, BATCH_COUNT=1, STRIDED_BATCH_OFFSET=0)


def matmul_preference_create():
    return _create_descriptor()


def matmul_desc_set_attribute(matmul_desc, attr, buf, size_in_bytes):
    _set_attribute(matmul_desc, attr, buf, size_in_bytes)


def matrix_layout_set_attribute(mat_layout, attr, buf, size_in_bytes):
    _set_attribute(mat_layout, attr, buf, size_in_bytes)


def matmul_preference_set_attribute(pref, attr, buf, size_in_bytes):
    _set_attribute(pref, attr, buf, size_in_bytes)


def matmul_desc_destroy(matmul_desc):
    del _descriptors[matmul_desc]


def matrix_layout_destroy(mat_layout):
    del _descriptors[mat_layout]


def matmul_preference_destroy(pref):
    del _descriptors[pref]


def matmul_algo_get_heuristic(
    light_handle,
    operation_desc,
    adesc,
    bdesc,
    cdesc,
    ddesc,
    preference,
    requested_algo_count,
    heuristic_results_array,
    return_algo_count,
):
    """The returned algorithms require the full alignment that `preference` declares."""
    a, b, c, d = (_descriptors[layout]["dtype"] for layout in (adesc, bdesc, cdesc, ddesc))
    assert a == b and c == d and d in {np.int8: [np.int32], np.float64: [a]}.get(a, [a, np.float32])
    operation = _descriptors[operation_desc]
    sizes = [_descriptors[layout][key] for layout in (adesc, bdesc) for key in ("rows", "ld")]
    supports_int8 = (operation["TRANSA"], operation["TRANSB"]) == (1, 0) and all(size % 4 == 0 for size in sizes)
    if SIMULATOR.is_unsupported("gemm") or (a == np.int8 and not supports_int8):
        raise cuBLASLtError(15)
    alignments = [_descriptors[preference].get(f"MIN_ALIGNMENT_{letter}_BYTES", 256) for letter in "ABCD"]
    count = min(len(SIMULATOR.algorithm_costs), requested_algo_count)
    memory = (ctypes.c_char * (count * matmul_heuristic_result_dtype.itemsize)).from_address(heuristic_results_array)
    for index, result in enumerate(np.frombuffer(memory, matmul_heuristic_result_dtype)):
        result["algo"][:5] = (*alignments, index)
        result["workspace_size"] = index * 1000
    ctypes.c_int.from_address(return_algo_count).value = count


def matmul(
    light_handle,
    compute_desc,
    alpha,
    a,
    adesc,
    b,
    bdesc,
    beta,
    c,
    cdesc,
    d,
    ddesc,
    algo,
    workspace,
    workspace_size_in_bytes,
    stream,
):
    operation = dict(_descriptors[compute_desc])
    alpha, beta = (_read_scalar(address, operation["scale"]) for address in (alpha, beta))
    operands = zip((a, b, c, d), (adesc, bdesc, cdesc, ddesc), (ctypes.c_uint64 * 4).from_address(algo))
    a, b, c, d = (_view_matrices(address, _descriptors[layout], alignment) for address, layout, alignment in operands)
    a, b = (x.swapaxes(1, 2) if operation[flag] else x for x, flag in ((a, "TRANSA"), (b, "TRANSB")))
    assert (len(a), a.shape[1], b.shape[2]) == c.shape == d.shape and len(a) == len(b)
    epilogue = Epilogue(operation["EPILOGUE"])
    bias = (
        view_device_memory(operation["BIAS_POINTER"], d.dtype, (d.shape[1], 1), (1, 0))
        if epilogue & Epilogue.BIAS
        else 0
    )

    @np.errstate(all="ignore")
    def compute_gemm():
        compute_dtype = operation["scale"]
        y = (
            alpha * (a.astype(compute_dtype) @ b.astype(compute_dtype))
            + (beta * c.astype(compute_dtype) if beta else 0)
            + np.asarray(bias, compute_dtype)
        )
        if epilogue & Epilogue.GELU:
            y = 0.5 * y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        d[...] = np.maximum(y, 0) if epilogue & Epilogue.RELU else y

    detail = {"dtype": a.dtype.name, "compute": operation["compute"].name, "epilogue": epilogue.name, "beta": beta}
    index = (ctypes.c_uint64 * 5).from_address(algo)[4]
    detail["algorithm"] = index
    assert workspace_size_in_bytes >= index * 1000 and (
        not index or SIMULATOR.contains_address(workspace + index * 1000 - 1)
    )
    SIMULATOR.submit(stream, "gemm", detail, lambda: SIMULATOR.run_algorithm(index, compute_gemm))


def _view_matrices(address, layout, alignment):
    shape = layout["BATCH_COUNT"], layout["rows"], layout["cols"]
    batch_stride = layout["STRIDED_BATCH_OFFSET"]
    assert (address | batch_stride * np.dtype(layout["dtype"]).itemsize) % alignment == 0
    return view_device_memory(address, layout["dtype"], shape, (batch_stride, 1, layout["ld"]))
