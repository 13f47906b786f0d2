"""Repeated workloads. Each function returns its growth in resident bytes, and needs a process of its own."""

import gc
from functools import lru_cache

import numpy as np

import tenonrt
from tenonrt_cpu.llvm import code_cache
from tests.integration.serving.harness import MLP_MODEL
from tests.support.compiler import build_model, create_compiled_session, generate_floats
from tests.support.memory_usage import measure_memory_growth


def measure_varied_shapes(layers, count):
    session = tenonrt.InferenceSession(build_model(f"(float[b,n,4] x) => (y) {{ {layers} }}", w=(4, 4)))
    shapes = np.random.default_rng(0).integers(1, [12, 300], (count, 2)).tolist()
    return measure_memory_growth(lambda n: session.run(None, {"x": np.ones((*shapes[n], 4), np.float32)}), count)


def measure_sessions_of_one_model(count):
    source = build_model("(float[n,512] x) => (y) { y = MatMul(x, w) }", w=(512, 1024))
    feeds = {"x": generate_floats(20, 512)}
    return measure_memory_growth(lambda n: create_compiled_session(source).run(None, feeds), count)


def measure_sessions_of_different_models(count):
    """Tables of recent results would take thousands of models to reach their bounds, so they are kept empty."""
    create_compiled_session(MLP_MODEL)
    functions = [item for item in gc.get_objects() if type(item) is type(lru_cache(int))]
    bounded = [x for x in functions if x.__module__.startswith("tenonrt") and (x.cache_info().maxsize or 0) > 1]

    def step(n):
        for function in bounded:
            function.cache_clear()
        text = f"(float[n,{n + 1}] x) => (y) {{ y = Add(x, w) }}"
        create_compiled_session(build_model(text, w=np.array(n + 0.25, np.float32))).run(
            None, {"x": generate_floats(2, n + 1)}
        )

    growth = measure_memory_growth(step, count)
    assert len(code_cache._libraries) < count
    return growth
