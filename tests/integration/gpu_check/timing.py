"""One runtime's time and device memory on one model, in a process of its own.

Inputs and outputs are on the GPU for all runtimes, and each run is synchronized. No runtime uses TF32.
"""

import importlib
import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tests.benchmarks.runtimes import time_call
from tests.integration.gpu_check import networks
from tests.integration.gpu_check.llama import BoundDecoder
from tests.support.simulated_gpu.sessions import CUDA

TENONRT = "tenonrt"
EAGER = "PyTorch eager"
COMPILED = "torch.compile"
PEER = "onnxruntime"
PROMPT_LENGTH = 512
CACHE_CAPACITY = 1024
_WARM_UP_COUNT = 6
_RUN_COUNT = 100


class Job(NamedTuple):
    runtime: str
    model: str
    precision: str
    batch_size: int


class Measurement(NamedTuple):
    seconds: float
    """The median of a run."""
    device_bytes: int
    """The process's device memory excluding its CUDA context, so the libraries' allocations are included."""


class _Workload(NamedTuple):
    run: Callable
    set_next_inputs: Callable = lambda: None
    """Called before each run, and not timed."""


def has_peer():
    try:
        return CUDA in importlib.import_module(PEER).get_available_providers()
    except ImportError:
        return False


def measure(job, directory, dry, ready_barrier, gpu_lock):
    """Jobs compile in parallel. When all have passed `ready_barrier`, each is timed alone under `gpu_lock`."""
    try:
        context_bytes = _get_device_bytes(dry)
        prepare = _prepare_session if job.runtime in (TENONRT, PEER) else _prepare_torch
        workload = prepare(job, directory, dry)
        _time_runs(workload, 1 if dry else _WARM_UP_COUNT)
    finally:
        ready_barrier.wait()
    with gpu_lock:
        times = _time_runs(workload, 1 if dry else _RUN_COUNT)
    return Measurement(statistics.median(times), _get_device_bytes(dry) - context_bytes)


def _time_runs(workload, count):
    times = []
    for _ in range(count):
        workload.set_next_inputs()
        times.append(time_call(workload.run))
    return times


def _get_device_bytes(dry):
    from cupy.cuda import runtime

    free_bytes, total_bytes = runtime.memGetInfo()  # This creates the context.
    if dry:
        return total_bytes - free_bytes
    import pynvml

    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByPciBusId(runtime.deviceGetPCIBusId(0))
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
    return next(process.usedGpuMemory for process in processes if process.pid == os.getpid())


def _prepare_session(job, directory, dry):
    library = importlib.import_module(job.runtime)
    path = networks.get_model_path(directory, job.model, job.precision, dry)
    session = library.InferenceSession(str(path), providers=[(CUDA, {"use_tf32": "0"})])
    if job.model not in networks.TORCH_NETWORKS:
        return _prepare_session_decode(library, session, job, dry)
    feeds = networks.create_feeds(job.model, job.batch_size, job.precision, dry)
    binding = session.io_binding()
    inputs = {name: library.OrtValue.ortvalue_from_numpy(feed, "cuda", 0) for name, feed in feeds.items()}
    outputs = [library.OrtValue.ortvalue_from_numpy(result, "cuda", 0) for result in session.run(None, feeds)]
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for output, value in zip(session.get_outputs(), outputs):
        binding.bind_ortvalue_output(output.name, value)
    return _Workload(lambda alive=(inputs, outputs): session.run_with_iobinding(binding))


def _create_prompt(shape, dry):
    return np.random.default_rng(0).integers(shape.vocabulary_size, size=(1, 8 if dry else PROMPT_LENGTH))


def _prepare_session_decode(library, session, job, dry):
    """Like PyTorch's static cache, the mask has the capacity's length, and is updated in place."""
    shape = networks.get_llama_shape(job.model, dry)
    capacity = 32 if dry else CACHE_CAPACITY
    decoder = BoundDecoder(library, session, shape, networks.get_activation_dtype(job.precision), capacity)
    prompt = _create_prompt(shape, dry)
    decoder.set_inputs(prompt, np.ones_like(prompt))
    session.run_with_iobinding(decoder.binding)
    mask = (np.arange(capacity) < prompt.size).astype(np.int64)[None]

    def set_next_inputs():
        mask[0, mask.sum()] = 1
        decoder.set_inputs(prompt[:, :1], mask)
        decoder.binding.synchronize_inputs()

    return _Workload(partial(session.run_with_iobinding, decoder.binding), set_next_inputs)


def _prepare_torch(job, directory, dry):
    """PyTorch gets its own best settings: channels last in 16 bits, fixed shapes, and cuDNN's search for algorithms."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    device = "cpu" if dry else "cuda"
    synchronize = getattr(torch, device).synchronize
    prepare = _prepare_torch_network if job.model in networks.TORCH_NETWORKS else _prepare_torch_decode
    model, inputs, advance = prepare(job, device, getattr(torch, job.precision), dry)
    if job.runtime == COMPILED:
        settings = {"backend": "eager"} if dry else {"mode": "reduce-overhead"}
        model = torch.compile(model, dynamic=False, fullgraph=True, **settings)

    def run():
        torch.compiler.cudagraph_mark_step_begin()
        model(*inputs)
        synchronize()

    def set_next_inputs():
        advance()
        synchronize()

    return _Workload(run, set_next_inputs)


def _prepare_torch_network(job, device, dtype, dry):
    import torch

    layout = torch.channels_last if job.precision == "float16" else torch.preserve_format
    model = networks.TORCH_NETWORKS[job.model].build(dry).to(device, dtype, memory_format=layout)
    feeds = networks.create_feeds(job.model, job.batch_size, job.precision, dry)
    inputs = [torch.from_numpy(feed).to(device) for feed in feeds.values()]
    return model, [x.to(memory_format=layout) if x.ndim == 4 else x for x in inputs], lambda: None


def _prepare_torch_decode(job, device, dtype, dry):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

    shape = networks.get_llama_shape(job.model, dry)
    config = LlamaConfig(
        vocab_size=shape.vocabulary_size,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_hidden_layers=shape.layer_count,
        num_attention_heads=shape.head_count,
        num_key_value_heads=shape.kv_head_count,
        max_position_embeddings=shape.max_length,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    cache = StaticCache(config=config, max_cache_len=32 if dry else CACHE_CAPACITY)
    prompt = torch.from_numpy(_create_prompt(shape, dry)).to(device)
    model(prompt, past_key_values=cache, use_cache=True)
    positions = torch.tensor([[prompt.shape[1] - 1]], device=device)

    def decode_token(token, positions):
        return model(token, position_ids=positions, past_key_values=cache, use_cache=True).logits

    return decode_token, [prompt[:, :1].clone(), positions], partial(positions.add_, 1)
