"""Measures one case, with each runtime in its own process and their rounds interleaved."""

import statistics
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pydoc_data.topics import topics

import numpy as np

from tenonrt_tools.commands.bench.timing import TimingConfig
from tenonrt_tools.commands.bench.workers import spawn_worker
from tests.benchmarks.generation.build import ensure_model
from tests.benchmarks.generation.cases import GROWING
from tests.benchmarks.generation.decoding import DecoderRuntime
from tests.benchmarks.runtimes import ONNXRUNTIME, TENONRT

RUNTIMES = (TENONRT, ONNXRUNTIME)
MAX_DISTANCE_RATIO = 1.25
"""tenonrt's distance from the float model, over onnxruntime's."""
_FLOAT_DISTANCE = 1e-4
"""Two float32 runtimes may differ by this much."""
_MAX_PEER_DISTANCE = 0.1
"""From onnxruntime, for a model that has no float form."""
_RANDOM_TOKEN_LIMIT = 256


@dataclass(frozen=True)
class GenerationConfig:
    threads: int = 2
    rounds: int = 3
    prompt_length: int = 512
    step_count: int = 32


@dataclass
class Metrics:
    """One runtime in one mode. Rates are in tokens per second."""

    prefill_rate: float | None = None
    decode_rate: float | None = None
    python_share: float | None = None
    """Of a decode step. Only tenonrt has one."""
    peak_mib: float | None = None
    distance: float | None = None
    """The relative L2 distance of the logits from the float model's, or without one from onnxruntime's."""
    failure: str | None = None


@dataclass
class CaseResult:
    load_seconds: dict[str, float] = field(default_factory=dict)
    modes: dict[str, dict[str, Metrics]] = field(default_factory=dict)
    """By the mode's label, and then by runtime."""


class _Trial:
    """The generations of one runtime in one mode. The first is a warm-up, and gives the logits."""

    def __init__(self, call_worker, mode, failure):
        self.mode = mode
        self.failure = failure
        self.generations = []
        self._call_worker = call_worker

    def run_generation(self, tokens, config):
        if self.failure:
            return
        time.sleep(TimingConfig.pause_seconds)
        keeps_logits = not self.generations
        try:
            generation = self._call_worker(
                DecoderRuntime.generate, self.mode, tokens, config.prompt_length, keeps_logits
            )
        except RuntimeError as error:
            self.failure = str(error)
        else:
            self.generations.append(generation)

    def summarize(self, expected_logits, config):
        if self.failure:
            return Metrics(failure=self.failure)
        warm_up, *timed = self.generations
        metrics = Metrics(peak_mib=max(generation.peak_mib for generation in timed))
        metrics.decode_rate = self.mode.batch_size / statistics.median(generation.step_seconds for generation in timed)
        if warm_up.python_share is not None:
            metrics.python_share = statistics.median(generation.python_share for generation in timed)
        if warm_up.prefill_seconds is not None:
            prefill_seconds = statistics.median(generation.prefill_seconds for generation in timed)
            metrics.prefill_rate = config.prompt_length / prefill_seconds
        if expected_logits is not None:
            expected = expected_logits[-len(warm_up.logits) :]
            metrics.distance = float(np.linalg.norm(warm_up.logits - expected) / np.linalg.norm(expected))
        return metrics


def measure_case(case, config):
    path = ensure_model(case.model)
    tokens = _generate_tokens(case, config.prompt_length + config.step_count)
    result = CaseResult()
    trials = {mode: {} for mode in case.modes}
    with tempfile.TemporaryDirectory() as cache_directory, ExitStack() as workers:
        float_logits = _compute_float_logits(case, tokens, config, cache_directory) if case.float_model else None
        load_arguments = (cache_directory, path, case.head_size, config.threads)
        # This fills the code cache, so that the peak memory excludes the compiler's. The next load reports any failure.
        with spawn_worker(DecoderRuntime) as call_worker, suppress(RuntimeError):
            call_worker(DecoderRuntime.load_decoder, TENONRT, *load_arguments)
            for mode in case.modes:  # A shared buffer has its own plan.
                call_worker(DecoderRuntime.generate, mode, tokens[:3], 2, False)
        for name in RUNTIMES:
            call_worker = workers.enter_context(spawn_worker(DecoderRuntime))
            failure = None
            try:
                result.load_seconds[name] = call_worker(DecoderRuntime.load_decoder, name, *load_arguments)
            except RuntimeError as error:
                failure = str(error)
            for mode in case.modes:
                trials[mode][name] = _Trial(call_worker, mode, failure)
        for _ in range(1 + config.rounds):
            for mode_trials in trials.values():
                for trial in mode_trials.values():
                    trial.run_generation(tokens, config)
    for mode, mode_trials in trials.items():
        peer = mode_trials[ONNXRUNTIME]
        expected = peer.generations[0].logits if float_logits is None and not peer.failure else float_logits
        metrics = {name: trial.summarize(expected, config) for name, trial in mode_trials.items()}
        validate_distance(metrics[TENONRT], metrics[ONNXRUNTIME], has_float_model=float_logits is not None)
        result.modes[mode.label] = metrics
    return result


def validate_distance(tested, peer, has_float_model):
    if tested.failure or peer.failure:
        return
    limit = max(MAX_DISTANCE_RATIO * peer.distance, _FLOAT_DISTANCE) if has_float_model else _MAX_PEER_DISTANCE
    if not tested.distance <= limit:
        tested.failure = f"had incorrect logits: distance {tested.distance:.2e}, limit {limit:.2e}"


def _generate_tokens(case, count):
    """English prose, if the model has a tokenizer."""
    if not case.float_model:
        return np.random.default_rng(0).integers(0, _RANDOM_TOKEN_LIMIT, count)
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(ensure_model(case.float_model).with_name("tokenizer.json")))
    return np.resize(np.array(tokenizer.encode(" ".join(topics["execmodel"].split())).ids, np.int64), count)


def _compute_float_logits(case, tokens, config, cache_directory):
    with spawn_worker(DecoderRuntime) as call_worker:
        path = ensure_model(case.float_model)
        call_worker(DecoderRuntime.load_decoder, ONNXRUNTIME, cache_directory, path, case.head_size, config.threads)
        return call_worker(DecoderRuntime.generate, GROWING, tokens, config.prompt_length, True).logits
