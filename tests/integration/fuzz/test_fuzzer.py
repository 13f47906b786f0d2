"""A seeded slice of the fuzzer, and proof that it sees what it is meant to."""

import ctypes
import faulthandler
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tenonrt import InvalidArgument
from tests.integration.fuzz import rounds, supervisor
from tests.integration.fuzz.outcomes import Finding, call_or_catch, compare_results
from tests.support.guard_pages import allocate_guarded_bytes


def test_a_slice_finds_nothing():
    command = [sys.executable, "-m", "tests.integration.fuzz", "--cases", "1200", "--seed", "1"]
    process = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "| .ort |" in process.stdout and "| model |" in process.stdout


def spin():
    while True:
        pass


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (lambda: ctypes.string_at(allocate_guarded_bytes(64, True).ctypes.data, 65), "died of SIGSEGV"),
        (lambda: sum(itertools.repeat(0)), "it hangs"),
        (spin, "ran for over"),
        (lambda: call_or_catch(lambda: {}[1]), "KeyError"),
        (lambda: call_or_catch(lambda: bytearray(2 << 30)), "MemoryError"),
    ],
)
def test_a_fault_is_found_and_the_next_round_runs(fault, finding, monkeypatch):
    def run_faulty_round(rng, directory, record_case):
        faulthandler.disable()
        yield "model", fault()

    findings = []
    monkeypatch.setattr(rounds, "ROUNDS", {run_faulty_round: 1})
    monkeypatch.setattr(rounds, "TIMEOUT_SECONDS", 0.1)
    supervisor.fuzz(0, 2, lambda round_index, text: findings.append((round_index, finding in text)))
    assert findings == [(0, True), (1, True)]


@pytest.mark.parametrize("reference", [[np.float32([1.1])], [np.float64([1])], InvalidArgument("no")])
def test_a_disagreement_is_found(reference):
    with pytest.raises(Finding):
        compare_results([np.float32([1])], reference, b"", [np.float32([2])])
