"""The compilation pipeline: lowers a traceable partition, runs the passes, and selects and compiles its kernels."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tenonrt.dims import Symbol
from tenonrt.plugin import Call, Executable, Node, Partition
from tenonrt_cuda.ir import packed_weights
from tenonrt_cuda.ir.buffers import count_consumers
from tenonrt_cuda.ir.kernel_list import KernelList, replace_kernels
from tenonrt_cuda.libraries.problem import Precision
from tenonrt_cuda.passes.attention_scales import sink_attention_scales
from tenonrt_cuda.passes.float16_storage import narrow_temporaries
from tenonrt_cuda.passes.gemm_fusion import fuse_gated_gemms, merge_sibling_gemms
from tenonrt_cuda.passes.redundancy import eliminate_copies, inline_squares
from tenonrt_cuda.passes.staging import StagedProgram, split_into_stages
from tenonrt_cuda.passes.zero_points import remove_zero_points
from tenonrt_cuda.runtime.compiled_program import CompiledProgram
from tenonrt_cuda.runtime.device import CudaDevice, get_default_device
from tenonrt_cuda.selection import convolution, data_dependent, kv_cache
from tenonrt_cuda.selection.attention import select_attention_kernels
from tenonrt_cuda.selection.gemm import select_gemm_kernels
from tenonrt_loops import LowPrecisionSupport, PassInstrumentation, Program, find_unsupported_reason, lower_partition
from tenonrt_loops.analysis.attention import find_attention
from tenonrt_loops.ir.extern import (
    BindSizeParams,
    BlockDequantizeParams,
    CacheAppendParams,
    ExternParams,
    ScatterIntoZerosParams,
    ScatterParams,
)
from tenonrt_loops.ir.loop_ir import ExternKernel
from tenonrt_loops.passes.constant_folding import fold_constants
from tenonrt_loops.passes.duplicate_kernels import eliminate_duplicate_kernels

_LOW_PRECISION_SUPPORT = LowPrecisionSupport(int8_activation_dtype=np.dtype(np.int8), has_float16_activations=True)


_SCATTER_OP_TYPES = ("TensorScatter", "Unique")
"""Other scatters may have duplicate indices, whose updates must be applied in order."""


def _supports_extern_kernel(params: ExternParams, *, allows_scatters: bool, allows_size_bindings: bool) -> bool:
    if isinstance(params, BlockDequantizeParams):
        return packed_weights.is_packable(params)
    if isinstance(params, ScatterParams | ScatterIntoZerosParams):
        return allows_scatters
    if isinstance(params, BindSizeParams):
        return allows_size_bindings
    return isinstance(params, convolution.ConvolutionParams | CacheAppendParams) or data_dependent.has_kernels(params)


def get_tracing_unsupported_reason(node: Node) -> str | None:
    is_supported = partial(
        _supports_extern_kernel,
        allows_scatters=node.domain == "" and node.op_type in _SCATTER_OP_TYPES,
        allows_size_bindings=node.has_unbacked_symbols,
    )
    return find_unsupported_reason(_substitute_extern_function(node), is_supported)


def compile_partition(partition: Partition, device: CudaDevice, instrumentation: PassInstrumentation) -> StagedProgram:
    """Returns the selected kernels, for which no code has been generated yet."""
    partition = dataclasses.replace(partition, nodes=[_substitute_extern_function(node) for node in partition.nodes])
    has_unbacked_symbols = any(node.has_unbacked_symbols for node in partition.nodes)
    is_supported = partial(_supports_extern_kernel, allows_scatters=True, allows_size_bindings=has_unbacked_symbols)
    program = lower_partition(partition, is_supported, _LOW_PRECISION_SUPPORT, instrumentation=instrumentation)
    stages = []
    bound_symbols: list[Symbol] = []
    for stage in split_into_stages(program):
        stages.append(stage._replace(program=_optimize_program(stage.program, bound_symbols, device, instrumentation)))
        bound_symbols += [binding.params.symbol for binding in stage.bindings]
    return StagedProgram(program.inputs, program.outputs, stages)


def _optimize_program(
    program: Program, bound_symbols: Sequence[Symbol], device: CudaDevice, instrumentation: PassInstrumentation
) -> Program:
    """Constants are folded after each phase that may add constant kernels: lowering, GEMM fusion and selection."""
    fold_weights = partial(fold_constants, compile_program=partial(_compile_constant_program, device=device))
    passes: list[tuple[str, Callable[[Program], Program]]] = [
        ("split-cache-updates", kv_cache.split_cache_updates),
        ("remove-zero-points", remove_zero_points),
        ("sink-attention-scales", sink_attention_scales),
        ("narrow-temporaries", narrow_temporaries),
        ("eliminate-copies", eliminate_copies),
        ("eliminate-duplicate-kernels", eliminate_duplicate_kernels),
        ("inline-squares", inline_squares),
        ("hoist-cache-copies", kv_cache.hoist_cache_copies),
        ("constant-folding", fold_weights),
        ("fuse-gated-gemms", fuse_gated_gemms),
        ("merge-sibling-gemms", merge_sibling_gemms),
        ("constant-folding", fold_weights),
    ]
    for stage, run_pass in passes:
        program = run_pass(program)
        instrumentation.record_loop_ir(stage, program, bound_symbols=bound_symbols)
    program = fold_weights(_select_kernels(program, has_tensor_cores=device.driver.has_tensor_cores))
    # A selected call lists its own scratch buffers as inputs, which the verifier would take for uninitialized reads.
    instrumentation.record_loop_ir("kernel-selection", program, verify=False)
    return program


def _substitute_extern_function(node: Node) -> Node:
    """Returns a copy of `node` whose function calls this provider's extern kernel, or `node` if there is none."""
    is_convolution = (node.domain, node.op_type) == ("", "Conv")
    if not (is_convolution and node.operator and convolution.is_cudnn_convolution(node)):
        return node
    replaced = copy.copy(node)
    replaced.operator = dataclasses.replace(node.operator, function=convolution.convolve)
    return replaced


def _select_kernels(program: Program, *, has_tensor_cores: bool) -> Program:
    dequantizers = packed_weights.find_dequantizers(program.kernels)
    masked_caches = kv_cache.find_masked_caches(program.kernels)
    kernels: KernelList = []
    for kernel in convolution.plan_convolutions(program.kernels, program.outputs):
        if isinstance(kernel, ExternKernel) and data_dependent.has_kernels(kernel.params):
            kernels += data_dependent.select_kernels(kernel)
        elif isinstance(kernel, ExternKernel) and isinstance(kernel.params, ScatterIntoZerosParams):
            kernels += data_dependent.select_histogram_kernels(kernel)
        elif isinstance(kernel, ExternKernel):
            kernels.append(kv_cache.plan_cache_copy(kernel, program, masked_caches))
        elif find_attention(kernel):
            reads_masked_cache = not masked_caches.isdisjoint(kernel.get_read_buffers())
            kernels += select_attention_kernels(
                kernel, has_tensor_cores=has_tensor_cores, skips_masked_keys=reads_masked_cache
            )
        else:
            kernels += select_gemm_kernels(kernel, dequantizers, has_tensor_cores=has_tensor_cores)
    # A dequantizer is materialized only if some consumer did not switch to the packed weights.
    consumer_counts = count_consumers(kernels)
    consumer_counts.update(program.outputs)
    replacements = {
        dequantizer: packed_weights.build_dequantize_kernels(dequantizer) if consumer_counts[buffer] else []
        for buffer, dequantizer in dequantizers.items()
    }
    return dataclasses.replace(program, kernels=replace_kernels(kernels, replacements))


def _compile_constant_program(program: Program, device: CudaDevice) -> Executable:
    """Compiles kernels that read only weights. The result is downloaded, and becomes a weight on the host."""
    default_device = get_default_device(device.memory.number)
    compiled_program = CompiledProgram(program, default_device, Precision())

    def run_program(inputs: Sequence[Any], call: Call) -> list[Any]:
        result = call.output(0)
        tensor = default_device.empty(result.shape, result.dtype)
        frame = compiled_program.create_frame(
            {}, [default_device.address(tensor)], compiled_program.plan_workspace({}), 0
        )
        with default_device.use_kernel_stream() as stream:
            for named_launch in compiled_program.get_launches(frame):
                named_launch.launch(stream)
        return [default_device.download(tensor)]

    return run_program
