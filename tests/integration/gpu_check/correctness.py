"""The checks of results. Each function runs in a worker process."""

import numpy as np

import tenonrt
from tenonrt_testing import check_node_case, node_cases, without_fallback
from tests.integration.gpu_check import networks
from tests.integration.gpu_check.llama import BoundDecoder
from tests.support.simulated_gpu.sessions import CUDA, create_gpu_session

_RUN_COUNT = 4
"""Enough for the last run to replay a graph."""


def run_node_cases(shard, shard_count):
    """For each case "device" if it passes with no node on the host, "host" if it needs one, or else its error."""
    outcomes = {}
    for case in node_cases()[shard::shard_count]:
        for outcome, options in (("device", without_fallback()), ("host", None)):
            try:
                check_node_case(case, CUDA, options)
                outcomes[case.name] = outcome
                break
            except Exception as error:
                outcomes[case.name] = f"{type(error).__name__}: {error}"
    return outcomes


def measure_error(name, precision, directory, small):
    """The largest error against the CPU provider, relative to each output's range. No node may be on the host."""
    path = networks.get_model_path(directory, name, precision, small)
    cpu_session = tenonrt.InferenceSession(path)
    gpu_session = create_gpu_session(path)
    if name in networks.TORCH_NETWORKS:
        feeds = networks.create_feeds(name, 2, precision, small)
        expected = cpu_session.run(None, feeds) * _RUN_COUNT
        actual = [result for _ in range(_RUN_COUNT) for result in gpu_session.run(None, feeds)]
    else:
        shape = networks.get_llama_shape(name, small)
        dtype = networks.get_activation_dtype(precision)
        expected = decode_tokens(cpu_session, shape, dtype, "cpu")
        actual = decode_tokens(gpu_session, shape, dtype, "cuda")
    errors = [np.abs(x.astype(np.float64) - y).max() / np.abs(y).max() for x, y in zip(actual, expected, strict=True)]
    return float(np.max(errors))


def decode_tokens(session, shape, dtype, device, prompt_length=37):
    """The logits of a prompt and of each token after it, with the cache updated in place."""
    decoder = BoundDecoder(tenonrt, session, shape, dtype, 64, device=device)
    tokens = np.random.default_rng(0).integers(shape.vocabulary_size, size=(1, prompt_length + _RUN_COUNT))
    logits = []
    start = 0
    for stop in range(prompt_length, tokens.shape[1] + 1):
        decoder.set_inputs(tokens[:, start:stop], np.ones((1, stop), np.int64))
        session.run_with_iobinding(decoder.binding)
        logits.append(decoder.get_logits())
        start = stop
    return logits
