"""How `@operator` turns an annotated function into an operator."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Annotated, Literal

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.typing import NDArray

import tenonrt
from tenonrt.plugin import (
    Array,
    Builder,
    Formal,
    Subgraph,
    TensorType,
    like_broadcast,
    like_input,
    operator,
    unknown_dim,
)
from tests.core.memory.second_device import RemoteProvider, RemoteTensor, SecondDevice
from tests.support.compiler import CPU, REFERENCE, build_no_fallback_options, build_options, list_scheduled_kernels
from tests.support.models import assert_same, create_session, generate_normal_floats, parse_model, to_int64

Real = Annotated[Array, Formal("float16 bfloat16 float32 float64", "T")]
Text = Annotated[Array, Formal("string")]
INPUT = generate_normal_floats(5)
FEEDS = {"x": INPUT}
MODEL = "g (float[n] x) => (y) { [mine] y = local.It(x) }"
on_both_providers = pytest.mark.parametrize("provider", [CPU, REFERENCE])


def define_operator(function=None, **keywords):
    define = operator("It", domain="local", **keywords)
    return define(function) if function else define


def create_session_with(model, *operators, provider=CPU, settings=None):
    settings = settings or build_options()
    for definition in operators:
        settings.register_custom_ops_library(definition)
    return create_session(model, [provider], settings)


@define_operator
def affine(xp, x: Real, scale: Real | None, bias: Real = None, *, gain: float = 2.0, negate: bool = False):
    y = x * gain if scale is None else x * gain * scale
    y = y if bias is None else y + bias
    return -y if negate else y


@on_both_providers
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("It(x)", lambda x: 2 * x),
        ("It <gain = 3.0, negate = 1> (x)", lambda x: -3 * x),
        ("It(x, x)", lambda x: 2 * x * x),
        ("It(x, , x)", lambda x: 3 * x),
    ],
)
def test_defaults_and_optional_inputs(provider, call, expected):
    session = create_session_with(
        f"g (float[n] x) => (y) {{ y = local.{call} }}", affine, provider=provider, settings=build_no_fallback_options()
    )
    assert (session.get_outputs()[0].type, session.get_outputs()[0].shape) == ("tensor(float)", ["n"])
    assert_same(session.run(None, FEEDS), [expected(INPUT)])


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("y = local.It <gian = 1.0> (x)", r"no attribute 'gian'; it takes \['gain', 'negate'\]"),
        ('y = local.It <gain = "a"> (x)', "'gain' is 'a', but must be float"),
        ("y = local.It(x, x, x, x)", "4 inputs, but takes at most 3"),
        ("y = local.It()", "input 'x' is required"),
        ("y = local.It(i)", r"input 'x' is tensor\(int64\), but must be one of"),
        ("y = local.It(x, d)", r"input 'scale' is tensor\(double\), but must match the earlier tensor\(float\)"),
        ("y = local.It(x, w)", "do not broadcast"),
    ],
)
def test_an_invalid_node_is_rejected_at_load(node, cause):
    with pytest.raises(tenonrt.InvalidGraph, match=f"It 'mine', from the plugin local::It-1: .*{cause}"):
        create_session_with(f"g (float[2] x, int64[2] i, double[2] d, float[3] w) => (y) {{ [mine] {node} }}", affine)


type Sizes = Sequence[int]


def test_attributes_are_converted_to_their_annotated_types():
    received = {}

    @define_operator(shape=like_input)
    def function(
        xp,
        x,
        *,
        count: int,
        raw: bytes,
        sizes: Sizes,
        names: list[str],
        table: NDArray[np.float32],
        body: Subgraph,
        mode: Literal["up", "down"] = "up",
        limit: float | None = None,
        flag=False,
    ):
        received.update(locals())
        return x

    attribute_text = 'count = 1, raw = "r", sizes = [1, 2], names = ["a"], table = float[1] {3}, flag = 1'
    node = f"local.It <{attribute_text}, body = b () => (z) {{ z = Neg(x) }} MORE> (x)"
    model = f"g (float[n] x) => (y) {{ y = {node} }}"
    create_session_with(model.replace("MORE", ""), function, provider=REFERENCE).run(None, FEEDS)
    names = ["count", "raw", "sizes", "names", "mode", "limit"]
    assert [received[name] for name in names] == [1, b"r", (1, 2), ["a"], "up", None]
    assert received["flag"] is True and received["table"].tolist() == [3] and isinstance(received["body"], Subgraph)
    with pytest.raises(tenonrt.InvalidGraph, match="'mode' is 'left', but must be Literal"):
        create_session_with(model.replace("MORE", ', mode = "left"'), function)
    with pytest.raises(tenonrt.InvalidGraph, match="attribute 'count' is required"):
        create_session_with(MODEL, function)


def test_a_function_may_take_any_attribute():
    function = define_operator(lambda xp, x, **attributes: x + sum(attributes.values()))
    assert_same(
        create_session_with(MODEL.replace("It", "It <a = 1.0, b = 2.0>"), function).run(None, FEEDS), [INPUT + 3]
    )


@on_both_providers
def test_variadic_inputs_and_several_outputs(provider):
    @define_operator
    def extremes(xp, *parts: Real) -> tuple[Real, Real, Annotated[Array, Formal("int64")]]:
        joined = xp.concatenate(parts, 0)
        return xp.min(joined, [0]), xp.max(joined, [0]), xp.constant(joined.shape[0], np.int64)

    def run_model(outputs):
        model = f"g (float[n] x) => ({outputs}) {{ z = Abs(x)  {outputs} = local.It(x, z, x) }}"
        return create_session_with(model, extremes, provider=provider, settings=build_no_fallback_options()).run(
            None, FEEDS
        )

    expected = [
        INPUT.min(keepdims=True),
        abs(INPUT).max(keepdims=True),
        to_int64(15),
    ]
    assert_same(run_model("a, b, c"), expected)
    assert_same(run_model("a"), expected[:1])
    with pytest.raises(tenonrt.InvalidGraph, match="4 outputs, but gives at most 3"):
        run_model("a, b, c, d")


def test_strings_and_data_dependent_shapes():
    @define_operator
    def words(xp, x: Text, *, separator: str = " ") -> tuple[Text, Array]:
        tokens = [word for text in x for word in text.split(separator)]
        return np.array(tokens, str), np.float32([len(word) for word in tokens])

    session = create_session_with(
        "g (string[n] x) => (string[m] w, float[m] y) { w, l = local.It(x)  y = Neg(l) }", words
    )
    assert_same(session.run(None, {"x": ["é bc", "d"]}), [np.array(["é", "bc", "d"], object), np.float32([-1, -2, -1])])
    assert_same(session.run(None, {"x": np.array([], object)}), [np.array([], object), np.float32([])])


def test_sequences_pass_through():
    session = create_session_with(
        "g (seq(float[n]) x) => (seq(float[n]) y) { y = local.It(x) }", define_operator(lambda xp, x: x[::-1])
    )
    assert_same(
        session.run(None, {"x": [generate_normal_floats(1), generate_normal_floats(2)]}),
        [[generate_normal_floats(2), generate_normal_floats(1)]],
    )


def test_a_rule_may_return_a_data_dependent_dim():
    function = define_operator(lambda xp, x: x[x > 0], shape=lambda x: TensorType(x.dtype, [unknown_dim()]))
    session = create_session_with("g (float[n] x) => (y) { a = local.It(x)  y = Sqrt(a) }", function)
    assert session.get_outputs()[0].shape == [None]
    assert_same(session.run(None, {"x": np.float32([4, -1, 9])}), [np.float32([2, 3])])


@pytest.mark.parametrize(("version", "factor"), [(1, 1), (2, 1), (3, 3), (9, 3)])
def test_the_opset_import_selects_the_version(version, factor):
    model = parse_model(MODEL)
    model.opset_import[1].version = version
    session = create_session_with(
        model, define_operator(lambda xp, x: x), define_operator(lambda xp, x: 3 * x, since=3)
    )
    assert_same(session.run(None, FEEDS), [factor * INPUT])


@on_both_providers
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [None, like_broadcast])
def test_low_precision_floats_are_computed_in_float32_and_rounded_once(provider, dtype, shape):
    function = define_operator(lambda xp, x, y=None: (x + 4096) - 4096, shape=shape)
    session = create_session_with(
        MODEL.replace("float", np.dtype(dtype).name), function, provider=provider, settings=build_no_fallback_options()
    )
    (y,) = session.run(None, {"x": np.array([1, 0.5], dtype)})
    assert (y.dtype, y.tolist()) == (dtype, [1, 0.5])


def test_a_result_that_is_declared_float32_is_not_rounded():
    @define_operator
    def widen(xp, x) -> Annotated[Array, Formal("float32")]:
        return x * 2

    assert_same(
        create_session_with(MODEL.replace("float", "float16"), widen).run(None, {"x": np.float16([6e4])}),
        [np.float32([12e4])],
    )


FUNCTIONS = {
    "comparison": lambda xp, x: xp.where(x > 0, x, 2**x) <= 1,
    "matmul": lambda xp, x: xp.matmul(xp.transpose(x, [1, 0]), x),
    "mean": lambda xp, x: x - xp.mean(x, [-1]),
    "windows": lambda xp, x: xp.windows(xp.pad(x, [0, 1], [0, 1], xp.constant(0, x.dtype)), 1, 4, 3, 1, 1),
    "gather": lambda xp, x: xp.take(x, xp.check_range(xp.reshape(xp.arange(2), [2, 1]), 3, "{0}"), 1),
    "cumulative sum": lambda xp, x: xp.accumulate("sum", xp.slice(x, 1, 1, 2)),
    "bitcast": lambda xp, x: xp.bitcast(x, np.int32) >> 31,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_without_a_rule_a_function_is_still_typed_and_compiled(function):
    session = create_session_with(
        "g (float[n, 4] x) => (y) { y = local.It(x) }", define_operator(function), settings=build_no_fallback_options()
    )
    for x in (generate_normal_floats(3, 4), generate_normal_floats(1, 4)):
        assert_same(session.run(None, {"x": x}), [function(tenonrt.plugin.NUMPY, x)])


def test_an_elementwise_operator_is_fused_into_a_matmul(monkeypatch):
    clip = define_operator(lambda xp, x, *, limit=2.0: limit * xp.tanh(x / limit))
    monkeypatch.setattr(
        tenonrt.SessionOptions, "build_operator_set", lambda _, base: type(base)({"mine": [clip]}, base)
    )

    def list_kernels(text):
        source = parse_model(
            f"g (float[n, 32] x) => (y) {{ {text} }}", w=generate_normal_floats(32, 48)
        ).SerializeToString()
        return list_scheduled_kernels(source, {"x": generate_normal_floats(9, 32)})

    ((kernel_kind, _),) = list_kernels("y = MatMul(x, w)")
    assert list_kernels("p = MatMul(x, w)  y = local.It(p)") == [(kernel_kind, {"MatMul", "It"})]


@pytest.mark.parametrize("shape", [None, like_input])
def test_an_impure_function_is_called_once_in_each_run(shape):
    counter = itertools.count()
    session = create_session_with(MODEL, define_operator(lambda xp, x: x + next(counter), shape=shape, pure=False))
    assert_same([session.run(None, FEEDS)[0] for _ in range(3)], [INPUT + run_index for run_index in range(3)])


def test_an_expansion_is_recognized_by_its_builder_annotation():
    @define_operator
    def twice(nodes: Builder, x: Real, other: Real | None, *, times: float = 2.0):
        return nodes.Mul(x if other is None else other, nodes.constant(times, np.float32))

    assert_same(create_session_with(MODEL, twice, settings=build_no_fallback_options()).run(None, FEEDS), [2 * INPUT])
    with pytest.raises(TypeError, match="It is an expansion"):
        twice.kernel(CPU)(abs)


def test_a_kernel_replaces_the_function_on_its_provider_only():
    function = define_operator(lambda xp, x, w, *, gain=2.0: x * w * gain)
    calls = []

    @function.kernel(CPU)
    def kernel(x, w, *, gain):
        calls.append(gain)
        return x * w * np.float32(gain)

    model = parse_model("g (float[n] x) => (y) { a = Abs(x)  b = local.It(a, w)  y = Neg(b) }", w=np.float32([3]))
    for provider, expected in ((REFERENCE, []), (CPU, [2.0])):
        session = create_session_with(model, function, provider=provider, settings=build_no_fallback_options())
        assert_same(session.run(None, FEEDS), [-6 * abs(INPUT)])
        assert (calls, session.get_providers()) == (expected, [provider])


def test_a_kernel_gets_its_devices_own_tensors_in_its_devices_context(plug):
    device = SecondDevice()
    function = define_operator(lambda xp, x, w: x * w)
    device.computing = lambda: contextlib.nullcontext(device.transfers.append("computing"))
    function.kernel("Second")(lambda x, w: RemoteTensor(x.array * w.array))
    plug(providers=[RemoteProvider("Neg", device=device).factory("Second")])
    model = parse_model("g (float[n] x) => (y) { a = Neg(x)  b = local.It(a, w)  y = Neg(b) }", w=np.float32([3]))
    session = create_session_with(model, function, provider="Second")
    device.transfers.clear()
    assert_same(session.run(None, FEEDS), [3 * INPUT])
    assert [move for move in device.transfers if move != "wait"] == ["up", "computing", "down"]


def test_foreign_nodes_run_once_they_are_registered():
    @operator("ATen", domain="org.pytorch.aten")
    def aten(xp, x, *, operator: Literal["flip"], overload_name: str = ""):
        return x[::-1]

    model = parse_model(
        'g (float[n] x) => (y) { a = aten.expm1(x)  y = org.pytorch.aten.ATen <operator = "flip"> (a) }'
    )
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in ("aten", "org.pytorch.aten"))
    with pytest.raises(tenonrt.NotImplemented, match=r"expm1 .*domain 'aten'.*register_custom_ops_library"):
        create_session(model)
    expm1 = operator("expm1", domain="aten")(lambda xp, x: xp.map("expm1", x))
    assert_same(create_session_with(model, aten, expm1).run(None, FEEDS), [np.expm1(INPUT)[::-1]])


def test_errors_in_a_definition_are_explained():
    with pytest.raises(TypeError, match="takes the name of the operator"):
        operator(lambda xp, x: x)

    @define_operator
    def ambiguous(xp, x: Annotated[Array, Formal("float")]):
        return x

    with pytest.raises(tenonrt.RuntimeException, match=r"It 'mine', from the plugin .*names a dtype in full"):
        create_session_with(MODEL, ambiguous)
