"""The operator samples, ONNX's node cases and `tenonrt_testing`'s checks. NVRTC also compiles every kernel."""

import logging
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest

import tenonrt
from tenonrt.plugin import like_input, operator
from tenonrt_testing import check_node_case, check_trials, node_cases, provider_checks, trials_of
from tenonrt_testing.known_failures import KNOWN_FAILURES
from tenonrt_testing.samples import get_samples_by_operator
from tests.support.compiler import REFERENCE, build_model, generate_floats
from tests.support.simulated_gpu.sessions import CUDA, assert_gpu_matches_reference, create_gpu_session

SAMPLES_BY_OPERATOR = get_samples_by_operator()
QUICK_OPERATORS = random.Random(0).sample(sorted(SAMPLES_BY_OPERATOR), 14)
_SHARD_COUNT = 32
_CUPY_MODEL = "(float[n,3,3] x) => (float[] y) { e = Exp(x)  d = Det(e)  y = Neg(d) }"


@pytest.mark.parametrize("name", QUICK_OPERATORS)
def test_sample_of_selected_operators(any_gpu, name):
    generator = random.Random(name)
    check_trials([generator.choice(trials_of([generator.choice(SAMPLES_BY_OPERATOR[name])]))], CUDA)


@pytest.mark.full
@pytest.mark.parametrize("name", SAMPLES_BY_OPERATOR)
def test_every_sample(any_gpu, name):
    """Runs one variant of each sample. All variants, with CUDA_TRIALS=all, take hours."""
    generator = random.Random(name)
    trials_by_sample = [trials_of([sample]) for sample in SAMPLES_BY_OPERATOR[name]]
    runs_all_trials = os.environ.get("CUDA_TRIALS") == "all"
    check_trials(
        [trial for trials in trials_by_sample for trial in (trials if runs_all_trials else [generator.choice(trials)])],
        CUDA,
    )


@pytest.mark.full
@pytest.mark.parametrize("shard", range(_SHARD_COUNT))
def test_node_cases(any_gpu, shard):
    for case in node_cases()[shard::_SHARD_COUNT]:
        if case.name not in KNOWN_FAILURES:
            check_node_case(case, CUDA)


@pytest.mark.full
@pytest.mark.parametrize(
    "check", provider_checks(CUDA, ["Gather", "MatMul", "TopK"], graphs=30), ids=lambda check: check.name
)
def test_provider_conformance(any_gpu, check):
    check()


def test_cupy_fallback_runs_on_the_device_between_kernels(gpu):
    source = build_model(_CUPY_MODEL)
    session = create_gpu_session(source)
    gpu.events.clear()
    assert_gpu_matches_reference(source, [{"x": generate_floats(4, 3, 3)}], session)
    assert (gpu.count_events("upload"), gpu.count_events("kernel"), gpu.count_events("download")) == (1, 2, 1)


def test_a_size_that_depends_on_data_leaves_the_data_on_the_device(gpu):
    source = build_model("(float[n] x) => (float[] y) { r = Relu(x)  at = NonZero(r)  y = Gather(x, at) }")
    session = create_gpu_session(source)
    gpu.events.clear()
    assert_gpu_matches_reference(source, [{"x": generate_floats(1000)}], session)
    size_bytes, _ = gpu.get_event_details("download")
    assert size_bytes == 8


def test_only_a_computed_shape_is_downloaded(gpu):
    text = "(float[n] x, float[1,2] z) => (float[] y) { a = Squeeze(z)  s = Cast <to=7> (a)  y = Reshape(x, s) }"
    source = build_model(text)
    session = create_gpu_session(source)
    gpu.events.clear()
    assert_gpu_matches_reference(source, [{"x": generate_floats(600), "z": np.float32([[20, 30]])}], session)
    assert gpu.get_event_details("download") == [8, 8, 2400]


def test_unsupported_nodes_run_on_the_cpu(gpu, caplog):
    source = build_model(
        "(float[n] x) => (float[n] y) { a = Floor(x)  s = Cast <to=8> (a)  b = Cast <to=1> (s)  y = Add(b, x) }"
    )
    options = tenonrt.SessionOptions(log_severity_level=1, graph_optimization_level=0)
    with caplog.at_level(logging.INFO):
        session = create_gpu_session(source, options)
    assert f"{CUDA} refused Cast 'n2': tensor(string) is not compiled" in caplog.text
    gpu.events.clear()
    assert_gpu_matches_reference(source, [{"x": generate_floats(7) * 9}], session)
    assert [event_type for event_type, _ in gpu.events if event_type not in ("malloc", "wait")] == [
        *("upload", "kernel", "download"),
        *("upload", "kernel", "download"),
    ]


def test_a_branch_runs_on_the_device(gpu):
    source = build_model("""(bool c, float[n] x) => (float[n] y) { y = If(c) <
        then_branch = yes () => (float[] a) { a = Neg(x) }, else_branch = no () => (float[] b) { b = Exp(x) }> }""")
    runs = [{"c": np.array(choice), "x": generate_floats(5)} for choice in (True, False)]
    assert_gpu_matches_reference(source, runs, create_gpu_session(source, tenonrt.SessionOptions()))
    assert gpu.count_events("kernel") >= 2


@operator("Nested", domain="com.microsoft", shape=like_input)
def nested(xp, x):
    def loop_body(iteration, state):
        return xp.constant(True, bool), [xp.slice(xp.accumulate("sum", state), 0, 1, x.shape[0]) / 2], []

    return xp.loop(3, None, [x], loop_body)[0][0]


@operator("Flip", domain="com.microsoft", shape=like_input)
def flip(xp, x):
    return xp.branch(xp.sum(x, [0, 1]) > 0, lambda: [-x], lambda: [x * 2])[0]


@pytest.mark.parametrize("definition", [nested, flip], ids=["nested", "flip"])
def test_a_users_operator_with_control_flow(gpu, definition):
    options = tenonrt.SessionOptions()
    options.register_custom_ops_library(definition)
    source = build_model(f"(float[n,2] x) => (float[n,2] y) {{ y = com.microsoft.{definition.op_type}(x) }}")
    session = create_gpu_session(source, options)
    reference_session = tenonrt.InferenceSession(source, options, [REFERENCE])
    for x in (generate_floats(5, 2), -generate_floats(5, 2)):
        np.testing.assert_allclose(session.run(None, {"x": x}), reference_session.run(None, {"x": x}), rtol=1e-5)
    assert bool(gpu.count_events("kernel")) == (definition is nested)


def test_a_node_that_cupy_cannot_compute_goes_to_the_host_with_one_warning(gpu, caplog, monkeypatch):
    import cupy

    def unsupported(*arguments):
        raise NotImplementedError("not for that dtype")

    monkeypatch.setattr(cupy, "linalg", SimpleNamespace(det=unsupported))
    source = build_model(_CUPY_MODEL)
    runs = [{"x": generate_floats(4, 3, 3)}, {"x": generate_floats(2, 3, 3)}]
    assert_gpu_matches_reference(source, runs, create_gpu_session(source, tenonrt.SessionOptions()))
    assert caplog.text.count("Det 'n1' runs on the CPU, since CuPy could not compute it") == 1
    with pytest.raises(tenonrt.RuntimeException, match=r"Det 'n1'.*not for that dtype"):
        create_gpu_session(source).run(None, runs[0])
