"""The decode loops, which run in a worker process with one runtime. Both runtimes get the same calls."""

import importlib
import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tenonrt_tools.commands.bench import workers
from tests.benchmarks.runtimes import TENONRT, read_peak_mib

COMPARED_PROMPT_POSITIONS = 32
_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_RESET_PEAK_MEMORY = "5"  # The command of /proc/self/clear_refs.


@dataclass
class Generation:
    """One prompt and the steps after it."""

    prefill_seconds: float | None
    """None for a batch, whose rows are copies of one prompt's cache."""
    step_seconds: float
    python_share: float | None
    """The median part of a step outside tenonrt's kernels, which includes checking and binding the caches."""
    peak_mib: float
    logits: np.ndarray | None
    """The last row's, at the end of the prompt and at each step."""


class Decoder:
    """A session's calling convention."""

    def __init__(self, library, session, head_size):
        self.library = library
        self.session = session
        self.head_size = head_size
        self.past_inputs = [value for value in session.get_inputs() if value.name.startswith("past_key_values.")]
        self.past_names = [value.name for value in self.past_inputs]
        self.present_names = [name.replace("past_key_values", "present") for name in self.past_names]
        self._takes_positions = any(value.name == "position_ids" for value in session.get_inputs())

    def allocate_caches(self, batch_size, length):
        return [
            np.zeros((batch_size, value.shape[1], length, self.head_size), _DTYPES[value.type])
            for value in self.past_inputs
        ]

    def build_feeds(self, input_ids, past_length):
        batch_size, length = input_ids.shape
        feeds = {"input_ids": input_ids, "attention_mask": np.ones((batch_size, past_length + length), np.int64)}
        if self._takes_positions:
            feeds["position_ids"] = np.tile(np.arange(past_length, past_length + length), (batch_size, 1))
        return feeds


class GrowingCache:
    """Each step's presents are the next step's pasts."""

    def __init__(self, decoder):
        self.caches = decoder.allocate_caches(1, 0)
        self._decoder = decoder
        self._output_names = ["logits", *decoder.present_names]

    def run_step(self, input_ids, past_length):
        feeds = self._decoder.build_feeds(input_ids, past_length)
        feeds.update(zip(self._decoder.past_names, self.caches))
        logits, *self.caches = self._decoder.session.run(self._output_names, feeds)
        return logits


class SharedBuffer:
    """Each past and its present are bound to one buffer, once."""

    def __init__(self, decoder, batch_size, capacity):
        self.caches = decoder.allocate_caches(batch_size, capacity)
        self._decoder = decoder
        self._binding = decoder.session.io_binding()
        self._values = [decoder.library.OrtValue.ortvalue_from_numpy(cache) for cache in self.caches]
        for past_name, present_name, value in zip(decoder.past_names, decoder.present_names, self._values):
            self._binding.bind_ortvalue_input(past_name, value)
            self._binding.bind_ortvalue_output(present_name, value)
        self._logits_info = next(value for value in decoder.session.get_outputs() if value.name == "logits")
        self._logits = np.empty(0)

    def run_step(self, input_ids, past_length):
        """The next step overwrites the result."""
        if self._logits.shape[:2] != input_ids.shape:
            self._logits = np.empty((*input_ids.shape, self._logits_info.shape[-1]), _DTYPES[self._logits_info.type])
            self._binding.bind_ortvalue_output(
                "logits", self._decoder.library.OrtValue.ortvalue_from_numpy(self._logits)
            )
        feeds = self._decoder.build_feeds(input_ids, past_length)
        for name, feed in feeds.items():
            self._binding.bind_cpu_input(name, feed)
        self._decoder.session.run_with_iobinding(self._binding)
        return self._logits


class KernelClock:
    """Sums the time that this process spends in the CPU provider's native driver."""

    def __init__(self):
        from tenonrt_cpu.runtime.executable import CompiledPartition

        self.seconds = 0.0
        run_steps = CompiledPartition._run_steps

        def run_timed_steps(*arguments):
            start = time.perf_counter()
            run_steps(*arguments)
            self.seconds += time.perf_counter() - start

        CompiledPartition._run_steps = run_timed_steps


class DecoderRuntime(workers.Runtime):
    def load_decoder(self, runtime_name, cache_directory, path, head_size, thread_count):
        """Returns the load time in seconds."""
        os.environ.update(ORT_DISABLE_TELEMETRY="1", TENONRT_CACHE_DIR=str(cache_directory))
        library = importlib.import_module(runtime_name)
        options = library.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 3
        start = time.perf_counter()
        session = library.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        load_seconds = time.perf_counter() - start
        self._decoder = Decoder(library, session, head_size)
        self._kernel_clock = KernelClock() if runtime_name == TENONRT else None
        self._load_peak_mib = read_peak_mib()
        self._prompt_caches = None
        return load_seconds

    def generate(self, mode, tokens, prompt_length, keeps_logits):
        """Feeds `tokens`, whatever the model predicts, so that all runtimes compute the same logits."""
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK_MEMORY)
        decoder = self._decoder
        prompt = tokens[None, :prompt_length]
        cache = (
            GrowingCache(decoder) if mode.capacity is None else SharedBuffer(decoder, mode.batch_size, mode.capacity)
        )
        prefill_seconds = None
        logits = []
        if mode.batch_size == 1:
            start = time.perf_counter()
            prompt_logits = cache.run_step(prompt, 0)
            prefill_seconds = time.perf_counter() - start
            logits.append(prompt_logits[-1, -COMPARED_PROMPT_POSITIONS:].astype(np.float32))
            del prompt_logits
        else:
            for buffer, prompt_cache in zip(cache.caches, self._get_prompt_caches(prompt)):
                buffer[:, :, :prompt_length] = prompt_cache
        durations = []
        python_shares = []
        for position in range(prompt_length, len(tokens)):
            input_ids = np.full((mode.batch_size, 1), tokens[position])
            if self._kernel_clock:
                self._kernel_clock.seconds = 0.0
            start = time.perf_counter()
            step_logits = cache.run_step(input_ids, position)
            durations.append(time.perf_counter() - start)
            if self._kernel_clock:
                python_shares.append(1 - self._kernel_clock.seconds / durations[-1])
            if keeps_logits:
                logits.append(step_logits[-1].astype(np.float32))
        peak_mib = max(self._load_peak_mib, read_peak_mib())
        kept_logits = np.concatenate(logits) if keeps_logits else None
        python_share = statistics.median(python_shares) if python_shares else None
        return Generation(prefill_seconds, statistics.median(durations), python_share, peak_mib, kept_logits)

    def _get_prompt_caches(self, prompt):
        if self._prompt_caches is None:
            cache = GrowingCache(self._decoder)
            cache.run_step(prompt, 0)
            self._prompt_caches = cache.caches
        return self._prompt_caches
