"""A process that loads a model from the cache reuses the memory of its results."""

import platform
import subprocess
import sys

import pytest

from tests.support.compiler import build_model

OUTPUT_COUNT = 12
PAGES_PER_OUTPUT = 200
SCRIPT = f"""
import resource, sys, numpy, tenonrt
session = tenonrt.InferenceSession(sys.argv[1])
feeds = {{"x": numpy.ones({PAGES_PER_OUTPUT} * resource.getpagesize() // 4, numpy.float32)}}
for _ in range(10):
    fault_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    session.run(None, feeds)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - fault_count, "onnx" in sys.modules)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Other allocators have other thresholds.")
def test_a_run_does_not_fault_in_the_pages_of_its_results(tmp_path, plans_directory):
    outputs = ", ".join(f"float[n] y{index}" for index in range(OUTPUT_COUNT))
    nodes = " ".join(f"y{index + 1} = Neg(y{index})" for index in range(OUTPUT_COUNT - 1))
    path = tmp_path / "model.onnx"
    path.write_bytes(build_model(f"(float[n] x) => ({outputs}) {{ y0 = Neg(x) {nodes} }}"))
    command = [sys.executable, "-c", SCRIPT, path]
    subprocess.run(command, check=True, capture_output=True)
    fault_count, has_imported_onnx = subprocess.check_output(command, text=True).split()
    assert has_imported_onnx == "False"
    assert int(fault_count) < PAGES_PER_OUTPUT
