"""A program that creates a binding for each decode step, with the KV cache in shared buffers."""

import numpy as np
import pytest

from tenonrt._runtime.output_bindings import OutputBindings
from tests.providers.cpu.kernels.test_kv_cache import (
    bind_caches,
    build_group_query_model,
    create_step_feeds,
    run_bound_step,
)
from tests.support.compiler import create_compiled_session, generate_floats


@pytest.mark.parametrize("is_aliased", [False, True])
def test_a_new_binding_is_analyzed_only_if_its_arrays_share_an_allocation(is_aliased, monkeypatch):
    session = create_compiled_session(build_group_query_model())
    caches = {name: generate_floats(1, 2, 8, 16).copy() for name in ("past_k0", "past_v0")}
    run_bound_step(session, bind_caches(session, caches), create_step_feeds(session, [3], 1))
    feeds = {name: np.array(feed) for name, feed in create_step_feeds(session, [4], 1).items()}
    if is_aliased:
        feeds["x0"] = caches["past_k0"].reshape(-1)[:96].reshape(1, 1, 96)
    expected_output, *expected_caches = session.run(None, feeds | caches)

    analyses = []
    analyze_aliasing = OutputBindings._analyze_aliasing
    monkeypatch.setattr(
        OutputBindings, "_analyze_aliasing", lambda *arguments: analyses.append(analyze_aliasing(*arguments))
    )
    np.testing.assert_array_equal(run_bound_step(session, bind_caches(session, caches), feeds), expected_output)
    assert bool(analyses) == is_aliased
    for cache, expected_cache in zip(caches.values(), expected_caches, strict=True):
        np.testing.assert_array_equal(cache[:, :, :4], expected_cache[:, :, :4])
