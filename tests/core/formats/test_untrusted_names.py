"""Names in a model are untrusted: they never reach generated code, and never change a result."""

import json
import logging
import pickle

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt._runtime import source_builder
from tenonrt._shapes import symbolic
from tenonrt_cpu.llvm import code_cache
from tenonrt_cpu.llvm.machine import TargetMachine
from tenonrt_cpu.runtime import direct_call
from tests.integration.fuzz.models import walk_messages
from tests.support.compiler import REFERENCE, build_options, build_unoptimized_options
from tests.support.models import (
    assert_same,
    create_session,
    format_function,
    generate_normal_floats,
    parse_model,
    to_int64,
)
from tests.support.simulated_gpu import simulate_gpu
from tests.support.simulated_gpu.sessions import CUDA

CPU = "CPUExecutionProvider"
MARKER = "awkward"
PREFIXES = ["'\"\\\n);*/ #", "{0}{x}%s%(x)d", "\0", "../../", "\x1b[2J\u202e\U0001f600\r", '@"x" = <b>&']
MODEL = """g (float[rows,4] x, int64[count] at, bool flag) => (y, z) <float[4,3] w = {1,2,3,4,5,6,7,8,9,10,11,12}> {
    [lookup] found = Gather(x, at)
    [call] scaled = local.Scale <factor = 2.0> (found)
    [product] product = MatMul(scaled, w)
    [choice] y = If (flag) <then_branch = t () => (a) { [inner] a = Exp(product) },
        else_branch = e () => (b) { b = Neg(product) }>
    z = Relu(x) }""" + format_function(
    "Scale <factor> (p) => (q) { k = Constant <value_float: float = @factor> ()  [times] q = Mul(p, k) }"
)
FEEDS = {"x": generate_normal_floats(5, 4) / 50, "at": to_int64([4, 0]), "flag": np.array(True)}
_RESERVED_STRINGS = {"then_branch", "else_branch", "value_float", "ai.onnx.ml"}


def build_prefixed_model(prefix, text=MODEL):
    """Returns the model and its feeds, with `prefix` on every string that the specification does not fix."""
    model = parse_model(text)
    for message in walk_messages(model):
        for field in (field for field in message.DESCRIPTOR.fields if field.type == field.TYPE_STRING):
            value = getattr(message, field.name)
            is_standard_op_type = field.name == "op_type" and not message.domain
            if field.is_repeated:
                value[:] = [prefix + MARKER + element for element in value]
            elif field.name in ("doc_string", "denotation") or (
                value and value not in _RESERVED_STRINGS and not is_standard_op_type
            ):
                setattr(message, field.name, prefix + MARKER + value)
    onnx.helper.set_model_props(model, {prefix: prefix})
    return model, {prefix + MARKER + name: feed for name, feed in FEEDS.items()}


@pytest.fixture(scope="module")
def expected():
    return create_session(MODEL).run(None, FEEDS)


@pytest.mark.parametrize("provider", [CPU, REFERENCE])
@pytest.mark.parametrize("prefix", PREFIXES, ids=ascii)
def test_runs_errors_logs_and_profiles(prefix, provider, expected, tmp_path, caplog):
    model, feeds = build_prefixed_model(prefix)
    settings = build_options(enable_profiling=True, profile_file_prefix=tmp_path / "trace", log_severity_level=0)
    settings.log_verbosity_level = 1
    with caplog.at_level(logging.DEBUG):
        session = create_session(model, [provider], settings)
        assert_same(session.run(None, feeds), expected)
    with pytest.raises(tenonrt.InvalidArgument, match="index 9 is outside") as exception_info:
        session.run(None, feeds | {f"{prefix}{MARKER}at": to_int64([9])})
    assert repr(f"{prefix}{MARKER}lookup") in str(exception_info.value)
    lines = [str(exception_info.value), *(record.getMessage() for record in caplog.records if "tenonrt" in record.name)]
    assert [line for line in lines if not line.isprintable()] == []
    with open(session.end_profiling()) as trace:
        assert f"{prefix}{MARKER}lookup" in [
            name for event in json.load(trace) for name in event["args"].get("nodes", ())
        ]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("suffix", ["onnx", "ort"])
@pytest.mark.parametrize("prefix", PREFIXES, ids=ascii)
def test_saving_and_pickling(prefix, suffix, expected, tmp_path):
    model, feeds = build_prefixed_model(prefix)
    path = tmp_path / f"saved.{suffix}"
    session = create_session(model, settings=build_options(optimized_model_filepath=path))
    assert_same(pickle.loads(pickle.dumps(session)).run(None, feeds), expected)
    assert_same(create_session(path).run(None, feeds), expected)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("prefix", PREFIXES[:3], ids=ascii)
def test_no_name_is_in_llvm_ir_or_generated_python(prefix, expected, monkeypatch, tmp_path):
    llvm_modules = []
    python_sources = []
    parse = TargetMachine.parse_and_optimize
    monkeypatch.setenv("TENONRT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(code_cache, "_libraries", dict(code_cache._libraries))
    monkeypatch.setattr(code_cache, "_get_toolchain_key", lambda: prefix)
    monkeypatch.setattr(
        TargetMachine,
        "parse_and_optimize",
        lambda self, code, resources: llvm_modules.append(str(code)) or parse(self, code, resources),
    )
    for module in (direct_call, source_builder, symbolic):
        monkeypatch.setattr(module, "exec", lambda text, scope: python_sources.append(text) or exec(text, scope), False)
    model, feeds = build_prefixed_model(prefix)
    session = create_session(model, [CPU])
    for _ in range(2):
        assert_same(session.run(None, feeds), expected)
    assert llvm_modules and any("def run_fast_path" in text for text in python_sources)
    assert not any(MARKER in text for text in [*llvm_modules, *python_sources, *map(str, tmp_path.rglob("*"))])


def test_no_name_is_in_cuda_c(expected):
    model, feeds = build_prefixed_model(PREFIXES[0])
    with simulate_gpu() as machine:
        assert_same(create_session(model, [CUDA]).run(None, feeds), expected)
    assert machine.sources and not any(MARKER in source for source in machine.sources)


@pytest.mark.parametrize("prefix", PREFIXES, ids=ascii)
def test_an_unknown_operator_is_quoted(prefix):
    model, _ = build_prefixed_model(prefix)
    model.ClearField("functions")
    with pytest.raises(tenonrt.NotImplemented, match="Scale") as exception_info:
        create_session(model)
    assert str(exception_info.value).isprintable()


@pytest.mark.parametrize("name", ["x[1]", "start 4", "\x000", "time 1"], ids=ascii)
def test_a_dim_may_have_the_name_of_an_internal_symbol(name):
    model = parse_model("g (float[a,b] x) => (y) { y = Concat <axis=1> (w, x, w) }", w=generate_normal_floats(2, 4))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    x = generate_normal_floats(2, 3)
    assert_same(
        create_session(model, [CPU]).run(None, {"x": x}),
        [np.hstack([generate_normal_floats(2, 4), x, generate_normal_floats(2, 4)])],
    )


@pytest.mark.parametrize("settings", [None, build_unoptimized_options()], ids=["optimized", "plain"])
def test_a_value_in_a_function_may_share_the_name_of_an_input(settings):
    function_text = format_function("""Found (p, c) => (q) { q = If (c) <then_branch = t () => (x) { x = NonZero(p) },
        else_branch = e () => (x) { x = NonZero(p) }> }""")
    model = "g (float[a,b] x, bool c) => (y) { at = local.Found(x, c)  y = Shape(at) }" + function_text
    feeds = {"x": np.ones((2, 3), np.float32), "c": np.array(True)}
    assert_same(create_session(model, [CPU], settings).run(None, feeds), [to_int64([2, 6])])


@pytest.mark.parametrize("name", [b"lookup", b"found", b"flag", b"product"])
def test_a_name_that_is_not_utf8_is_escaped(name, expected, tmp_path):
    source = parse_model(MODEL).SerializeToString().replace(name, b"\xff" + name[1:])
    session = create_session(
        source, settings=build_options(enable_profiling=True, profile_file_prefix=tmp_path / "trace")
    )
    feeds = {key.replace(name.decode(), r"\xff" + name[1:].decode()): feed for key, feed in FEEDS.items()}
    assert_same(session.run(None, feeds), expected)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, feeds), expected)
    assert session.end_profiling()
