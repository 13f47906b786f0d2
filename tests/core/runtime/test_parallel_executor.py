"""Runs on several threads: parallel branches, asynchronous runs, and `terminate`."""

import queue
import random
import threading

import numpy as np
import pytest

import tenonrt
from tenonrt.plugin import like_input, operator
from tests.support.compiler import LEVELS, build_options
from tests.support.models import RecordingProvider, assert_same, create_session, generate_normal_floats, parse_model

TIMEOUT_SECONDS = 60
PARALLEL = tenonrt.ExecutionMode.ORT_PARALLEL
FORK = "g (float[n] x) => (y) { t = Neg(x) a = local.Callback(t) b = local.Callback(t) c = Abs(b) y = Add(a, c) }"
X = {"x": generate_normal_floats(3)}


def build_callback_options(action, **fields):
    """Returns options with the operator Callback, which calls `action`."""

    @operator("Callback", domain="local", shape=like_input, pure=False)
    def run_callback(xp, x):
        action()
        return x

    settings = build_options(**fields)
    settings.register_custom_ops_library(run_callback)
    return settings


def test_independent_branches_run_concurrently():
    session = create_session(
        FORK,
        settings=build_callback_options(threading.Barrier(2, timeout=TIMEOUT_SECONDS).wait, execution_mode=PARALLEL),
    )
    assert_same(session.run(None, X), [abs(X["x"]) - X["x"]])


@pytest.mark.parametrize("fields", [{}, {"execution_mode": PARALLEL, "inter_op_num_threads": 1}])
def test_sequential_mode_runs_all_branches_on_the_calling_thread(fields):
    threads = set()
    create_session(
        FORK, settings=build_callback_options(lambda: threads.add(threading.current_thread()), **fields)
    ).run(None, X)
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("is_global", [False, True])
def test_the_thread_count_limits_concurrent_branches(monkeypatch, is_global):
    monkeypatch.setattr(tenonrt._config.thread_pools, "_global_sizes", {})
    tenonrt.set_global_thread_pool_sizes(0, 2)
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    threads = set()
    fields = {"use_per_session_threads": not is_global, "inter_op_num_threads": 4 if is_global else 2}
    settings = build_callback_options(
        lambda: (threads.add(threading.get_ident()), barrier.wait()), execution_mode=PARALLEL, **fields
    )
    body = " ".join(f"{name} = local.Callback(x)" for name in "abcd")
    create_session(f"g (float[n] x) => (a, b, c, d) {{ {body} }}", settings=settings).run(None, X)
    assert len(threads) == 2


def test_an_error_on_a_worker_thread_fails_the_run():
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    caller = threading.current_thread()
    settings = build_callback_options(
        lambda: (barrier.wait(), 1 / (threading.current_thread() is caller)), execution_mode=PARALLEL
    )
    with pytest.raises(tenonrt.RuntimeException, match=r"Callback.*ZeroDivisionError"):
        create_session(FORK, settings=settings).run(None, X)


@pytest.fixture
def gemm_provider(plug):
    """A provider for which only MatMul is heavy."""
    provider = RecordingProvider()
    provider.is_heavy = lambda node: node.op_type == "MatMul"
    plug(providers=[provider.build_factory("A")])
    return provider


def build_parallel_options(**fields):
    return build_options(execution_mode=PARALLEL, graph_optimization_level=LEVELS.ORT_DISABLE_ALL, **fields)


@pytest.mark.parametrize(
    ("body", "expected_partitions"),
    [
        ("a = Exp(x) b = Neg(x) y = Mul(a, b)", "Exp Neg Mul"),
        ("a = MatMul(x, x) b = Neg(x) y = Mul(a, b)", "MatMul Neg Mul"),
        (
            "t = Abs(x) a = MatMul(t, t) b = Relu(a) c = MatMul(t, t) d = MatMul(t, t) e = Add(b, c) f = Add(e, d) "
            "y = MatMul(f, f)",
            "Abs | MatMul Relu | MatMul | MatMul | Add Add MatMul",
        ),
        (
            "q = MatMul(x, x) k = MatMul(x, x) v = MatMul(x, x) s = MatMul(q, k) p = Softmax(s) o = MatMul(p, v) "
            "y = Add(o, x)",
            "MatMul MatMul MatMul MatMul Softmax MatMul Add",
        ),
    ],
    ids=["light", "one heavy", "inception", "attention"],
)
def test_only_heavy_branches_are_split_off(gemm_provider, body, expected_partitions):
    create_session(f"g (float[2,2] x) => (y) {{ {body} }}", "A", build_parallel_options())
    assert " | ".join(map(" ".join, gemm_provider.compiled_op_types)) == expected_partitions


@pytest.mark.parametrize("seed", range(25))
def test_a_random_graph_gives_the_same_results_in_parallel_and_in_any_order(gemm_provider, seed):
    rng = random.Random(seed)
    names = ["x", "z", "w"]
    lines = []
    for number in range(14):
        op_type, count = rng.choice([("MatMul", 2), ("MatMul", 2), ("Sub", 2), ("Tanh", 1), ("Sin", 1)])
        lines.append(f"v{number} = {op_type}({', '.join(rng.choices(names[-4:] + names[:1], k=count))})")
        names.append(f"v{number}")
    outputs = ", ".join({*rng.sample(names[3:], 2), names[-1]})
    model = parse_model(
        f"g (float[2,2] x, float[2,2] z) => ({outputs}) {{ {' '.join(lines)} }}", w=generate_normal_floats(2, 2).T / 2
    )
    gemm_provider.op_types = ("MatMul", "Sub", "Tanh") if seed % 2 else ()
    feeds = {"x": generate_normal_floats(2, 2) / 2, "z": generate_normal_floats(2, 2) / 3}
    settings = build_parallel_options(execution_order=seed % 3)
    assert_same(create_session(model, "A", settings).run(None, feeds), create_session(model).run(None, feeds))


def test_nested_branches_need_no_idle_thread():
    inner = "a{0} () => (u{0}) {{ p{0} = Exp(x) q{0} = Sin(x) u{0} = Add(p{0}, q{0}) }}"
    branch = "If (c) <then_branch = " + inner + ", else_branch = b{0} () => (v{0}) {{ v{0} = Neg(x) }}>"
    graph = f"g (bool c, float[n] x) => (y, z) {{ y = {branch.format(1)} z = {branch.format(2)} }}"
    feeds = X | {"c": np.array(True)}
    assert_same(
        create_session(graph, settings=build_parallel_options(inter_op_num_threads=2)).run(None, feeds),
        create_session(graph).run(None, feeds),
    )


def start_async_run(session, feeds, run_options=None):
    """Starts a run, and returns a function that waits for the arguments of its callback."""
    callback_arguments = queue.Queue()
    session.run_async(None, feeds, lambda *arguments: callback_arguments.put(arguments), "mine", run_options)
    return lambda: callback_arguments.get(timeout=TIMEOUT_SECONDS)


def test_an_asynchronous_run_returns_immediately_and_calls_back():
    resume_event = threading.Event()
    feeds = dict(X)
    wait_for_callback = start_async_run(
        create_session(FORK, settings=build_callback_options(lambda: resume_event.wait(TIMEOUT_SECONDS))), feeds
    )
    feeds.clear()
    resume_event.set()
    results, *rest = wait_for_callback()
    assert_same(results, [abs(X["x"]) - X["x"]])
    assert rest == ["mine", ""]


def test_asynchronous_errors_reach_the_caller_or_the_callback():
    session = create_session(FORK, settings=build_callback_options(lambda: 1 / 0))
    with pytest.raises(ValueError, match="missing"):
        start_async_run(session, {})
    with pytest.raises(TypeError, match="callback"):
        session.run_async(None, X, None, None)
    results, _, error = start_async_run(session, X)()
    assert results == [] and "ZeroDivisionError" in error


@pytest.mark.parametrize("provider", ["CPUExecutionProvider", "ReferenceExecutionProvider"])
@pytest.mark.parametrize(("result", "body"), [("b", "b = Neg(a)"), ("a", "")], ids=["work", "no work"])
def test_terminate_ends_an_infinite_loop(provider, result, body):
    session = create_session(
        f"""g (float[n] x, bool condition) => (y) {{ y = Loop ("", condition, x)
            <body = b (int64 i, bool c, float[n] a) => (c, {result}) {{ {body} }}> }}""",
        [provider],
    )
    run = tenonrt.RunOptions()
    threading.Timer(0.2, setattr, [run, "terminate", True]).start()
    for condition in (True, False):
        with pytest.raises(tenonrt.Fail, match="terminate flag"):
            session.run(None, X | {"condition": np.array(condition)}, run)
    run.terminate = False
    assert_same(session.run(None, X | {"condition": np.array(False)}, run), [X["x"]])


def test_terminate_stops_before_the_next_node_even_if_it_is_cleared_again():
    run = tenonrt.RunOptions()
    calls = []

    def toggle_terminate():
        calls.append(1)
        run.terminate = True
        run.terminate = False

    with pytest.raises(tenonrt.Fail, match="terminate flag"):
        create_session(FORK, settings=build_callback_options(toggle_terminate)).run(None, X, run)
    assert calls == [1]
