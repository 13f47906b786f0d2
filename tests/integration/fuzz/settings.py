"""Rounds that give a session, its provider and its runs unusual options. Accepted options must change no result."""

import dataclasses
import json
import math
from functools import cache

import numpy as np
import onnx.parser

import tenonrt
from tenonrt_testing.node_cases import CPU
from tests.integration.fuzz.outcomes import Finding, call_or_catch, classify_outcome
from tests.integration.fuzz.values import TEXTS

_CASES = 30
_ENTRIES = """memory.enable_memory_arena_shrinkage optimization.disable_specified_optimizers
    session.disable_cpu_ep_fallback session.disable_prepacking session.intra_op.allow_spinning
    session.load_model_format session.save_model_format session.set_denormal_as_zero session.share_weights
    session.use_env_allocators session.optimized_model_external_initializers_file_name unknown""".split()
_WORDS = ["0", "1", "1", "2", "cpu:0", "cpu:x;gpu:", "ORT", "ONNX", "float32", "sse", "a,b;c", "\ud800"]
_WORDS += [text for text in TEXTS if ".." not in text]  # Some options name files, which must stay in `directory`.
_VALUES = [0, 1, 1, 2, 3, 99, -1, 2**31 - 1, 2**31, 2**64, True, np.int8(1), 1.5, math.nan, None, b"1", [], np.ones(2)]
_X = np.arange(6, dtype=np.float32).reshape(2, 3)


def fuzz_options(rng, directory, record_case):
    for _ in range(_CASES):
        yield "options", classify_outcome(call_or_catch(lambda: _configure_and_run(rng, record_case)))


@cache
def _build_model():
    return onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]> g (float[n,3] x) => (y) <float[3] w = {1,1,1}> { y = Add(x, w) }'
    )


def _configure_and_run(rng, record_case):
    session = tenonrt.SessionOptions()
    run = tenonrt.RunOptions()
    provider = {}
    model = _build_model()
    setters = {
        lambda *pair: setattr(session, *pair): _list_public_fields(session),
        lambda *pair: setattr(run, *pair): _list_public_fields(run),
        session.add_session_config_entry: _ENTRIES,
        run.add_run_config_entry: _ENTRIES[:1],
        session.add_free_dimension_override_by_name: ["n", ""],
        session.add_free_dimension_override_by_denotation: ["DATA_BATCH", ""],
        session.add_initializer: ["w", "absent"],
        provider.__setitem__: ["vector_unit", "product_precision", "unknown"],
        (configured := {}).__setitem__: _list_public_fields(session),
    }
    for setter in rng.choices(list(setters), [6, 2, 6, 2, 1, 1, 1, 1, 1], k=rng.randint(1, 3)):
        name = rng.choice(setters[setter])
        textual = name in _ENTRIES or "file" in name or rng.random() < 0.2
        pair = (name, rng.choice(_WORDS if textual else _VALUES))
        record_case(pair)
        setter(*pair)
    onnx.helper.set_model_props(model, {"ort_config": json.dumps({"session_options": configured}, default=str)})
    started = tenonrt.InferenceSession(
        model.SerializeToString(), session, [(CPU, provider)], read_config_from_model=True
    )
    try:
        [y] = started.run(None, {"x": _X}, run)
    finally:
        started.end_profiling()
    if not np.array_equal(y, _X + 1):
        raise Finding(f"the options changed the answer to {y}")


def _list_public_fields(options):
    """Returns the fields that a user sets directly, and not through a method."""
    return [field.name for field in dataclasses.fields(options) if field.repr]
