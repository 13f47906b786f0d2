"""A new process compiles the driver while it imports the kernel generators."""

import pytest

from tests.support.plugin_installation import run_python

SCRIPT = """
import os, sys
os.environ["TENONRT_CACHE_DIR"] = sys.argv[1]
import numpy, onnx, tenonrt
from tenonrt_cpu.llvm import code_cache
from tenonrt_cpu.runtime import driver

def record_build(triple, build=driver.build_driver_module):
    print("late" if "tenonrt_cpu.provider" in sys.modules else "early")
    return build(triple)

driver.build_driver_module = record_build
code_cache.count_usable_cpus = lambda: int(sys.argv[2])
text = '<ir_version: 10, opset_import: ["" : 21]> graph (float[1] x) => (float[1] y) { y = Neg(x) }'
source = onnx.parser.parse_model(text).SerializeToString()
session = tenonrt.InferenceSession(source, providers=["CPUExecutionProvider"])
print(session.run(None, {"x": numpy.ones(1, numpy.float32)})[0][0])
"""


@pytest.mark.parametrize(("cpu_count", "expected"), [(2, "early"), pytest.param(1, "late", marks=pytest.mark.full)])
def test_the_driver_is_compiled_once(tmp_path, cpu_count, expected):
    assert run_python("-c", SCRIPT, str(tmp_path), str(cpu_count)).split() == [expected, "-1.0"]
