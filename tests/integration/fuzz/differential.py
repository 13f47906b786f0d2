"""Rounds that run a model, mutated or not, on both providers with many feeds."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tenonrt
from tenonrt_testing.node_cases import CPU, REFERENCE
from tests.integration.fuzz.corpus import choose_seed_model
from tests.integration.fuzz.feeds import mutate_feeds
from tests.integration.fuzz.models import mutate_model, walk_messages
from tests.integration.fuzz.outcomes import call_or_catch, compare_results
from tests.support.guard_pages import install_guard_pages

_FEEDS_PER_MUTANT = 4
_FEEDS_PER_MODEL = 60


def fuzz_model(rng, directory, record_case):
    model, feeds = choose_seed_model(rng)
    mutate_model(rng, model)
    yield from _run_on_both_providers(rng, model, feeds, _FEEDS_PER_MUTANT, record_case, first="model")


def fuzz_feeds(rng, directory, record_case):
    yield from _run_on_both_providers(rng, *choose_seed_model(rng), _FEEDS_PER_MODEL, record_case, first="feeds")


def _run_on_both_providers(rng, model, feeds, count, record_case, first):
    source = model.SerializeToString()
    at_end = rng.choice([None, False, True, True])
    record_case(model)
    with pytest.MonkeyPatch.context() as patch:
        relocate = None if at_end is None else install_guard_pages(patch, at_end)
        sessions = [call_or_catch(lambda name=name: _create_session(source, name)) for name in (CPU, REFERENCE)]
        refused = any(isinstance(session, Exception) for session in sessions)
        constants = [] if refused else list(_get_constants(model))
        for run_index in range(1 if refused else count):
            run_feeds = mutate_feeds(rng, feeds) if run_index else feeds
            record_case(run_feeds)
            relocated = {name: relocate(x) if relocate and _is_plain_array(x) else x for name, x in run_feeds.items()}
            results = [_run(session, relocated) for session in sessions]
            if "is outside" in str(results[1]) and not isinstance(results[0], Exception):
                results[0] = _run_with_all_outputs(model, sessions[0], relocated)
            yield "feeds" if run_index else first, compare_results(*results, source, [*run_feeds.values(), *constants])


def _create_session(source, provider):
    return tenonrt.InferenceSession(source, tenonrt.SessionOptions(log_severity_level=4), [provider])


def _run_with_all_outputs(model, session, feeds):
    """Generated code checks an index where it uses it, so it must refuse once the lookup's whole result is wanted."""
    return _run(session, feeds, [name for node in model.graph.node for name in node.output if name])


def _run(session, feeds, names=None):
    if isinstance(session, Exception):
        return session
    named = {arg.name: feeds.get(arg.name) for arg in session.get_inputs()}
    return call_or_catch(lambda: session.run(names, named))


def _is_plain_array(x):
    return isinstance(x, np.ndarray) and x.flags.c_contiguous and x.flags.aligned


def _get_constants(model):
    for item in walk_messages(model):
        if isinstance(item, onnx.AttributeProto):
            yield np.array([item.f, *item.floats])
        elif isinstance(item, onnx.TensorProto) and item.data_type in (1, 10, 11, 16) and item.raw_data:
            try:
                yield numpy_helper.to_array(item)
            except ValueError:  # The model loaded, so nothing reads it.
                continue
