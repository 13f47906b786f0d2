"""In-place updates of a KV cache whose past and present are bound to one buffer."""

import tracemalloc

import numpy as np
import pytest

import tenonrt
from tenonrt import OrtValue
from tests.core.memory.decoder import HEADS, MODEL, SHARING, WIDTH, compute_expected_steps
from tests.support.compiler import REFERENCE, build_options
from tests.support.models import assert_same, create_session, generate_normal_floats, parse_model, to_int64

CPU = "CPUExecutionProvider"


def bind_shared(binding, past, present, cache):
    value = OrtValue.ortvalue_from_numpy(cache)
    binding.bind_ortvalue_input(past, value)
    binding.bind_ortvalue_output(present, value)


@pytest.mark.parametrize("mode", tenonrt.ExecutionMode)
def test_a_decode_loop_never_copies_its_cache(mode):
    session = create_session(MODEL, [CPU], build_options(execution_mode=mode))
    binding = session.io_binding()
    x = generate_normal_floats(2, HEADS, 1, WIDTH)
    at = to_int64([0, 0])
    caches = np.zeros((2, 2, HEADS, 8192, WIDTH), np.float32)
    binding.bind_cpu_input("at", at)
    for pair, cache in zip([*SHARING.items(), ("x", "y")], [*caches, x]):
        bind_shared(binding, *pair, cache)
    try:
        for step, expected in enumerate(list(compute_expected_steps(x.copy(), 6))):
            at[:] = step
            session.run_with_iobinding(binding)
            np.testing.assert_allclose(x, expected, atol=1e-5)
            tracemalloc.start()
        assert tracemalloc.get_traced_memory()[1] < caches[0].nbytes // 4
    finally:
        tracemalloc.stop()
    assert caches[..., :6, :].all() and not caches[..., 6:, :].any()
    assert session.get_allocator().statistics().peak < caches[0].nbytes // 4


@pytest.mark.parametrize("provider", [CPU, REFERENCE])
@pytest.mark.parametrize(
    "consumer",
    [
        "old = Neg(past)",
        "old = Identity(past)",
        "old = Sub(present, past)",
        "old = TensorScatter<axis = 1>(past, update)",
        "view = Transpose(past)  i = NonZero(present)  n = ReduceSum(i)  f = Cast<to = 1>(n)  old = Add(view, f)",
        "old = Add(alias, present)",
    ],
)
def test_a_past_with_another_consumer_is_not_overwritten_early(provider, consumer):
    graph = f"""g (float[2, 4] past, float[2, 4] alias, float[2, 1] update, int64[2] at) => (present, old) {{
        present = TensorScatter<axis = 1>(past, update, at)  {consumer} }}"""
    session = create_session(parse_model(graph, opset=24), [provider])
    cache = generate_normal_floats(2, 4)
    feeds = {
        "past": cache,
        "alias": cache if "alias" in consumer else generate_normal_floats(2, 4),
        "update": generate_normal_floats(2, 1),
        "at": to_int64([1, 3]),
    }
    expected = session.run(None, feeds)
    binding = session.io_binding()
    assert_same(cache, generate_normal_floats(2, 4))
    for name, feed in feeds.items():
        binding.bind_cpu_input(name, feed)
    bind_shared(binding, "past", "present", cache)
    binding.bind_output("old")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), expected)


def test_an_out_of_bounds_write_leaves_the_cache_unchanged():
    graph = "g (float[2, 4] past, float[2, 1] new, int64[2] at) => (y) { y = TensorScatter<axis = 1>(past, new, at) }"
    session = create_session(parse_model(graph, opset=24), [CPU])
    cache = generate_normal_floats(2, 4)
    binding = session.io_binding()
    binding.bind_cpu_input("new", generate_normal_floats(2, 1))
    binding.bind_cpu_input("at", to_int64([0, 4]))
    bind_shared(binding, "past", "y", cache)
    with pytest.raises(RuntimeError, match="index 4 is outside axis 1 of the cache, which ends at 3"):
        session.run_with_iobinding(binding)
    assert_same(cache, generate_normal_floats(2, 4))
