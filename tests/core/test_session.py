"""Feeds, results, threads and options."""

import gc
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt.plugin import ProviderFactory
from tests.support.compiler import LEVELS, REFERENCE, build_no_fallback_options, build_options
from tests.support.models import assert_same, create_session, generate_normal_floats, parse_model, to_int64

LOOKUP = parse_model(
    "g (int64[n, 2] ids) => (float[n, 2, 3] y) { [embed] y = Gather(table, ids) }", table=generate_normal_floats(5, 3)
)
FOLDABLE = parse_model("g (float[3] x) => (y) { c = Neg(w)  y = Add(x, c) }", w=generate_normal_floats(3))
CPU = "CPUExecutionProvider"
EACH_PROVIDER = pytest.mark.parametrize("provider", [REFERENCE, CPU])


@EACH_PROVIDER
@pytest.mark.parametrize(
    ("names", "feeds", "error", "pattern"),
    [
        (None, {}, ValueError, r"\['ids'\].*missing"),
        (None, {"idz": [[0, 1]]}, ValueError, r"\['ids'\].*missing.*idz"),
        (None, {"ids": [[0, 1]], "mask": [1]}, tenonrt.InvalidArgument, r"no input 'mask'.*\['ids'\]"),
        (["z"], {"ids": [[0, 1]]}, tenonrt.InvalidArgument, r"no output 'z'.*\['y'\]"),
        ("y", {"ids": [[0, 1]]}, TypeError, r"pass \['y'\]"),
        (
            None,
            {"ids": generate_normal_floats(1, 2)},
            tenonrt.InvalidArgument,
            r"'ids' has type tensor\(float\).*tensor\(int64\)",
        ),
        (None, {"ids": to_int64([0, 1])}, tenonrt.InvalidArgument, r"'ids' has rank 1.*expects rank 2"),
        (None, {"ids": to_int64([[0]])}, tenonrt.InvalidArgument, r"'ids' has size 1 on axis 1.*expects size 2"),
        (None, {"ids": [[0, 1], [2]]}, tenonrt.InvalidArgument, r"'ids' has a list that makes no tensor"),
        (None, {"ids": "text"}, tenonrt.InvalidArgument, r"'ids' has type str"),
        (None, {"ids": [[0, 5]]}, tenonrt.InvalidArgument, r"Gather 'embed': index 5 is outside axis 0 of size 5"),
        (None, {"ids": [[-6, 0]]}, tenonrt.InvalidArgument, r"Gather 'embed': index -6 is outside"),
    ],
)
def test_an_invalid_run_is_rejected_and_the_session_stays_usable(provider, names, feeds, error, pattern):
    session = create_session(LOOKUP, [provider])
    with pytest.raises(error, match=pattern):
        session.run(names, feeds)
    assert_same(session.run(None, {"ids": [[4, -1]]}), [generate_normal_floats(5, 3)[[[4, 4]], :]])


@EACH_PROVIDER
def test_a_result_too_large_for_memory_is_an_error(provider):
    session = create_session("g (int64[2] shape) => (y) { y = ConstantOfShape(shape) }", [provider])
    for side in (1 << 24, 1 << 40):
        with pytest.raises(tenonrt.errors.Error, match=r"memory|too (large|big)"):
            session.run(None, {"shape": [side, side]})
    assert_same(session.run(None, {"shape": [1, 2]}), [np.zeros((1, 2), np.float32)])


@EACH_PROVIDER
def test_any_layout_of_array_can_be_fed(provider):
    session = create_session("g (float[n, m] x) => (y) { y = Neg(x) }", [provider])
    x = generate_normal_floats(4, 6)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(4, 6)
    for feed in (x.T, x[::-1, ::2], np.broadcast_to(x[0], (3, 6)), x.astype(">f4"), x.tolist(), x[:0], unaligned):
        assert_same(session.run(None, {"x": feed}), [-np.array(feed, np.float32)])


@EACH_PROVIDER
@pytest.mark.parametrize("level", [LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_ALL])
def test_results_alias_nothing(provider, level):
    graph = """g (float[2, 2] x) => (float[2, 2] x, w, c, same, view, n, again, late) {
        c = Constant <value_floats = [1.0]> ()  same = Identity(x)  view = Transpose(w)  n = Neg(x)  again = Identity(n)
        s = SequenceConstruct(n)  late = SequenceAt(s, zero) }"""
    session = create_session(
        parse_model(graph, w=generate_normal_floats(2, 2), zero=to_int64(0)),
        [provider],
        build_options(graph_optimization_level=level),
    )
    x = generate_normal_floats(2, 2)
    names = [arg.name for arg in session.get_outputs()] * 2
    results = [*session.run(names, {"x": x}), *session.run(names[:-1], {"x": x}), *session.run(["n", "n"], {"x": x})]
    assert not any(itertools.starmap(np.shares_memory, itertools.combinations([x, *results], 2)))
    assert all(result.flags.writeable and result.flags.c_contiguous for result in results)


@EACH_PROVIDER
def test_threads_may_run_and_plan_concurrently(provider):
    graph = "g (float[n] a, float[n] b) => (y, z) { y = Add(a, b)  i = NonZero(y)  z = Neg(i) }"
    session = create_session(graph, [provider])

    def run_and_check(number):
        a = generate_normal_floats(2 + number)
        b = generate_normal_floats(2 + number if number % 2 else 1)
        assert_same(session.run(None, {"a": a, "b": b}), [a + b, -np.arange(2 + number)[None]])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run_and_check, range(120)))


def test_a_session_keeps_no_protobuf_of_the_model():
    data = LOOKUP.SerializeToString()
    gc.collect()
    proto_classes = (onnx.ModelProto, onnx.GraphProto, onnx.NodeProto, onnx.TensorProto)

    def find_proto_holders():
        return {id(holder) for holder in gc.get_objects() if holds_proto(holder)}

    def holds_proto(holder):
        return any(type(referent) in proto_classes for referent in gc.get_referents(holder))

    before = find_proto_holders()
    session = create_session(data)
    gc.collect()
    assert find_proto_holders() <= before
    assert session.get_inputs()[0].name == "ids"


def test_get_providers_lists_the_requested_and_fallback_providers():
    assert tenonrt.get_available_providers()[-2:] == [CPU, REFERENCE]
    assert create_session(LOOKUP, []).get_providers() == [CPU]
    assert create_session(LOOKUP, [REFERENCE]).get_providers() == [REFERENCE, CPU]
    assert create_session(LOOKUP, [REFERENCE], build_no_fallback_options()).get_providers() == [REFERENCE]


def test_a_provider_that_cannot_start_is_a_warning_only_if_another_can(plug, caplog):
    def fail_to_start(settings):
        raise OSError(f"no driver for device {settings.options['device_id']}")

    plug(providers=[ProviderFactory("Card", fail_to_start)])
    assert create_session(LOOKUP, [("Card", {"device_id": 1}), REFERENCE]).get_providers() == [REFERENCE]
    assert "Card cannot start: no driver for device 1" in caplog.text
    with pytest.raises(tenonrt.EPFail, match="no driver for device 2"):
        create_session(LOOKUP, ["Card"], provider_options=[{"device_id": 2}])
    with pytest.raises(tenonrt.EPFail, match="Absent is not installed"):
        create_session(LOOKUP, ["Absent"])


@pytest.mark.parametrize(
    ("settings", "keywords", "compiled"),
    [
        (build_options(), {"disabled_optimizers": ["NoSuchPass"]}, ["Add"]),
        (build_options(graph_optimization_level=LEVELS.ORT_DISABLE_ALL), {}, ["Neg", "Add"]),
        (build_options(max_num_graph_transformation_steps=0), {}, ["Neg", "Add"]),
        (build_options(), {"disabled_optimizers": ["ConstantFolding"]}, ["Neg", "Add"]),
        (build_options({"optimization.disable_specified_optimizers": "Other,ConstantFolding"}), {}, ["Neg", "Add"]),
    ],
)
def test_passes_can_be_disabled(recorder, settings, keywords, compiled):
    create_session(FOLDABLE, ["Recorder"], settings, **keywords)
    assert recorder.compiled_op_types == [compiled]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("intra_op_num_threads", 1 << 31),
        ("graph_optimization_level", 7),
        ("log_severity_level", 5),
        ("log_severity_level", "1"),
    ],
)
def test_an_invalid_option_is_rejected(name, value):
    with pytest.raises(tenonrt.InvalidArgument, match=name):
        setattr(tenonrt.SessionOptions(), name, value)


def test_config_entries_are_copied_and_validated():
    settings = build_options({"anything": "goes"})
    session = create_session(LOOKUP, settings=settings)
    settings.add_session_config_entry("anything", "changed")
    assert session.get_session_options().get_session_config_entry("anything") == "goes"
    with pytest.raises(RuntimeError, match="absent"):
        settings.get_session_config_entry("absent")
    with pytest.raises(tenonrt.InvalidArgument, match="must be '0' or '1'"):
        settings.add_session_config_entry("session.enable_mem_pattern", "yes")


@pytest.mark.parametrize(("severity", "levels"), [(0, {logging.DEBUG, logging.INFO}), (1, {logging.INFO}), (2, set())])
def test_the_log_level_belongs_to_the_session(caplog, severity, levels):
    create_session(FOLDABLE, settings=build_options(log_severity_level=severity))
    assert {record.levelno for record in caplog.records} == levels
    caplog.clear()
    create_session(FOLDABLE)
    assert not caplog.records


def test_set_seed_makes_random_operators_repeatable(monkeypatch):
    monkeypatch.setattr(tenonrt._ops.random, "_seeds", tenonrt._ops.random._seeds)
    session = create_session("g () => (y) { y = RandomUniform <shape = [4]> () }")

    def draw_samples(seed):
        tenonrt.set_seed(seed)
        return [tuple(session.run(None, {})[0]) for _ in range(2)]

    assert draw_samples(1) == draw_samples(1)
    assert len({*draw_samples(1), *draw_samples(-2)}) == 4


def test_a_failed_load_restores_the_garbage_collector_thresholds():
    before = gc.get_threshold()
    with pytest.raises(tenonrt.errors.InvalidProtobuf):
        tenonrt.InferenceSession(b"no model")
    assert gc.get_threshold() == before
