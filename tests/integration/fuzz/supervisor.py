"""Runs rounds in forked children, under memory and time limits, and counts their outcomes."""

import logging
import multiprocessing
import os
import resource
import signal
import tempfile
from collections import Counter
from contextlib import chdir, contextmanager
from pathlib import Path

from tests.integration.fuzz.outcomes import Finding
from tests.integration.fuzz.rounds import run_round

_MEMORY_HEADROOM = 768 << 20
_ROUNDS_PER_CHILD = 300  # Machine code is never unloaded.
_CHILD_TIMEOUT_SECONDS = 300


def fuzz(seed, cases, report):
    """The number of cases of each kind and outcome. `report` gets each finding, after its round's number."""
    counts = Counter()
    round_index = 0
    fork_context = multiprocessing.get_context("fork")
    while counts.total() < cases:
        parent_pipe, child_pipe = fork_context.Pipe(duplex=False)
        with tempfile.TemporaryDirectory() as directory:
            child = fork_context.Process(target=_run_rounds, args=(seed, round_index, Path(directory), child_pipe))
            child.start()
            child_pipe.close()
            for played, finding in _receive_results(parent_pipe, child):
                counts.update(played)
                if finding:
                    report(round_index, finding)
                round_index += 1
                if counts.total() >= cases:
                    break
            child.kill()
            child.join()
    return counts


def _receive_results(pipe, child):
    for _ in range(_ROUNDS_PER_CHILD):
        if not pipe.poll(_CHILD_TIMEOUT_SECONDS):
            yield [("any", "finding")], "it hangs without working"
            return
        try:
            yield pipe.recv()
        except EOFError:
            child.join()
            cause = signal.Signals(-child.exitcode).name if child.exitcode < 0 else "an error in the fuzzer"
            yield [("any", "finding")], "it hangs" if cause == "SIGVTALRM" else f"the process died of {cause}"
            return


def _run_rounds(seed, first, directory, pipe):
    with limit_memory(directory):
        for round_index in range(first, first + _ROUNDS_PER_CHILD):
            played = []
            try:
                played.extend(run_round(seed, round_index, directory))
                pipe.send((played, None))
            except Finding as finding:
                pipe.send(([*played, ("any", "finding")], str(finding)))


@contextmanager
def limit_memory(directory):
    """Permanently limits this process's address space."""
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGESIZE") + _MEMORY_HEADROOM
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    logging.disable()
    with chdir(directory):
        yield
