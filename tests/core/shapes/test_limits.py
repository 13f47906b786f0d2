"""Over each limit the error names that limit, and just below it the model runs."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import tenonrt
from tenonrt import limits
from tenonrt.dims import Symbol, evaluator, total
from tenonrt_cpu.llvm import ir
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_loops.passes import constant_folding as compiled_constants
from tenonrt_passes import constant_folding
from tests.support.compiler import REFERENCE, build_unoptimized_options
from tests.support.models import create_session, format_function, generate_normal_floats, parse_model, to_int64

CPU = "CPUExecutionProvider"
on_both_providers = pytest.mark.parametrize("provider", [CPU, REFERENCE])


def format_nested_calls(depth, call_count):
    """Each function calls the previous one `call_count` times."""
    bodies = ["F0 (v0) => (y) { y = Neg(v0) }"]
    for level in range(1, depth):
        steps = " ".join(f"v{n + 1} = local.F{level - 1}(v{n})" for n in range(call_count))
        bodies.append(f"F{level} (v0) => (v{call_count}) {{ {steps} }}")
    return f"g (float[2] x) => (y) {{ y = local.F{depth - 1}(x) }}" + "".join(map(format_function, bodies))


def format_nested_ifs(depth):
    body = "y0 = Neg(x)"
    for n in range(depth):
        other = f"e () => (z{n}) {{ z{n} = Abs(x) }}"
        body = f"y{n + 1} = If (c) <then_branch = t () => (y{n}) {{ {body} }}, else_branch = {other}>"
    return f"g (float[2] x, bool c) => (y{depth}) {{ {body} }}"


def format_nested_loops(depth):
    body = "y0 = Neg(x0)"
    for n in range(depth):
        body = f"y{n + 1} = Loop (one, c, x{n + 1}) <body = b (i{n}, c{n}, x{n}) => (c{n}, y{n}) {{ {body} }}>"
    return f"g (float[2] x{depth}, bool c) => (y{depth}) <int64 one = {{1}}> {{ {body} }}"


def format_chain(first, step, count):
    steps = " ".join(f"v{n + 1} = {step.format(f'v{n}')}" for n in range(count))
    return f"=> (v{count}) {{ {first} {steps} }}"


def test_exponential_function_calls_are_rejected_without_inlining():
    with pytest.raises(tenonrt.NotImplemented, match="over 1,000,000 nodes once its functions are expanded"):
        create_session(format_nested_calls(25, 2))


def test_exponential_graph_attribute_references_are_rejected():
    twice_function = "F <g> (c) => (y) { y = If (c) <then_branch: graph = @g, else_branch: graph = @g> }"
    body = "y0 = Not(c)"
    for n in range(9):
        body = f"y{n + 1} = local.F <g = t () => (y{n}) {{ {body} }}> (c)"
    model = parse_model(f"g (bool c) => (y9) {{ {body} }}" + format_function(twice_function))
    model.functions[0].node.extend([model.functions[0].node[0]] * 3)
    with pytest.raises(tenonrt.NotImplemented, match="over 1,000,000 nodes"):
        create_session(model)


@pytest.mark.parametrize(
    ("format_model", "limit", "message"),
    [
        (lambda depth: format_nested_calls(depth, 1), limits.MAX_NESTING, "subgraphs and functions over 30 deep"),
        (format_nested_ifs, limits.MAX_NESTING, "subgraphs and functions over 30 deep"),
        (format_nested_loops, limits.MAX_LOOP_NESTING, "loops over 8 deep"),
    ],
)
def test_nesting_limits(format_model, limit, message):
    session = create_session(format_model(limit), [CPU])
    x = generate_normal_floats(2)
    feeds = {arg.name: np.array(True) if arg.name == "c" else x for arg in session.get_inputs()}
    np.testing.assert_array_equal(session.run(None, feeds)[0], -x)
    with pytest.raises(tenonrt.NotImplemented, match=message):
        create_session(format_model(limit + 1))


def test_a_long_chain_of_functions_does_not_exhaust_the_stack():
    with pytest.raises(tenonrt.NotImplemented, match="over 30 deep"):
        create_session(format_nested_calls(1100, 1))


def test_nested_types():
    model = parse_model("g (float x) => (y) { y = Identity(x) }")
    type_proto = helper.make_tensor_type_proto(1, [])
    for _ in range(limits.MAX_TYPE_NESTING + 1):
        type_proto = helper.make_sequence_type_proto(type_proto)
    model.graph.input[0].type.CopyFrom(type_proto)
    with pytest.raises(tenonrt.InvalidGraph, match="over 8 deep"):
        create_session(model)


@pytest.mark.parametrize(("shape", "message"), [([1 << 32, 0, 1 << 32], "2..48 elements"), ([1] * 33, "33 axes")])
def test_a_static_shape_that_is_too_large(shape, message):
    with pytest.raises(tenonrt.InvalidGraph, match=f"Expand.*{message}"):
        create_session(parse_model("g (float[1] x) => (y) { y = Expand(x, shape) }", shape=to_int64(shape)))


@on_both_providers
def test_offset_overflow_in_a_tensor_that_is_never_materialized(provider):
    text = """g (float[n] x) => (y) { n = Shape(x)  shape = Concat <axis=0> (n, n, n, n)
        wide = Expand(x, shape)  flat = Reshape(wide, all)  y = Slice(flat, all, end) }"""
    session = create_session(parse_model(text, all=to_int64([-1]), end=to_int64([2**63 - 1])), [provider])
    for _ in range(2):  # The second run takes the fast path.
        assert session.run(None, {"x": generate_normal_floats(3)})[0] == generate_normal_floats(3)[-1]
        with pytest.raises(tenonrt.InvalidArgument, match=r"too large: the limit is 2\*\*48"):
            session.run(None, {"x": generate_normal_floats(100_000)})


@on_both_providers
@pytest.mark.parametrize("shape", [(1, 1 << 50), (1 << 50, 0)])
def test_a_huge_broadcast_feed_is_rejected(provider, shape):
    session = create_session("g (float[a,b] x) => (y) { y = ReduceSum(x) }", [provider])
    session.run(None, {"x": generate_normal_floats(2, 2)})
    with pytest.raises(tenonrt.InvalidArgument, match=r"shape.*1125899906842624.* 2\*\*48 elements"):
        session.run(None, {"x": np.broadcast_to(np.float32(1), shape)})


@on_both_providers
@pytest.mark.parametrize("step", ["Mul({0}, {0})", "Max({0}, two) ", "Mod({0}, two)"])
def test_a_value_over_the_complexity_limit_is_computed_at_run_time(provider, step):
    first = "s = Shape(x)  a = Gather(s, zero)  b = Gather(s, one)  v0 = Sub(a, b)"
    text = "g (float[a,b] x) " + format_chain(first, step, 60)
    session = create_session(parse_model(text, zero=to_int64(0), one=to_int64(1), two=to_int64(2)), [provider])
    assert session.run(None, {"x": generate_normal_floats(3, 2)}) == [2 if "Max" in step else 1]


def test_a_shape_over_the_complexity_limit_is_computed_at_run_time():
    steps = " ".join(f"s{n} = Slice(v{n}, one, end)  v{n + 1} = Concat <axis=0> (s{n}, two)" for n in range(250))
    model = parse_model(
        f"g (int64[n] v0) => (v250) {{ {steps} }}", one=to_int64([1]), end=to_int64([1000]), two=to_int64([2])
    )
    np.testing.assert_array_equal(create_session(model).run(None, {"v0": to_int64([5, 6])})[0], [2, 2])


def test_a_sum_of_thousands_of_dims():
    sizes = {Symbol(f"s{n}"): n for n in range(5000)}
    assert evaluator([total(sizes)])(sizes) == [sum(sizes.values())]


def test_a_string_that_doubles_is_not_computed_while_loading():
    text = "g () " + format_chain('v0 = Constant <value_string = "ab"> ()', "StringConcat({0}, {0})", 60)
    assert len(tenonrt.optimize_model(parse_model(text)).model.graph) > 40


def test_folding_stops_when_the_model_has_grown_by_the_limit(monkeypatch):
    monkeypatch.setattr(constant_folding, "MAX_FOLDED_BYTES", 10_000)
    fills = " ".join(f"y{n} = ConstantOfShape <value = float[1] {{{n}}}> (shape)" for n in range(5))
    model = parse_model(f"g () => (y0, y1, y2, y3, y4) {{ {fills} }}", shape=to_int64([1000]))
    assert [node.op_type for node in tenonrt.optimize_model(model).model.graph].count("ConstantOfShape") == 3


@pytest.mark.parametrize(("limit", "expected_count"), [(1 << 30, 1), (1000, 0)])
def test_the_compiler_does_not_fold_a_constant_over_the_limit(monkeypatch, limit, expected_count):
    folded_arrays = []
    weight_class = compiled_constants.Weight
    monkeypatch.setattr(compiled_constants, "MAX_FOLDED_BYTES", limit)
    monkeypatch.setattr(compiled_constants, "Weight", lambda array: folded_arrays.append(array) or weight_class(array))
    text = "g (int64[n] at) => (y) { r = Range(zero, end, one)  s = Mul(r, r)  y = Gather(s, at) }"
    session = create_session(
        parse_model(text, zero=to_int64(0), end=to_int64(5000), one=to_int64(1)), [CPU], build_unoptimized_options()
    )
    assert session.run(None, {"at": to_int64([7])}) == [49]
    assert len(folded_arrays) == expected_count


def test_a_sparse_tensor_whose_dense_size_is_over_the_limit():
    model = parse_model("g () => (y) { y = Neg(w) }")
    values = onnx.numpy_helper.from_array(generate_normal_floats(1), "w")
    indices = onnx.numpy_helper.from_array(to_int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1 << 29]))
    with pytest.raises(tenonrt.InvalidGraph, match=r"'w'.*1 GiB in all"):
        create_session(model)


def test_a_kernel_cannot_exceed_the_stack_limit():
    builder = FunctionBuilder(ir.Module(), "kernel", 0)
    builder.allocate_scratch(np.dtype(np.float32), limits.MAX_STACK_BYTES // 4)
    with pytest.raises(OverflowError, match="bytes of stack"):
        builder.allocate_scratch(np.dtype(np.float32), 1)


def test_every_limit_is_documented():
    page = (Path(__file__).parents[3] / "docs/limits.md").read_text()
    documented = {
        name: eval(text.replace(",", "")) for name, text in re.findall(r"\| `(MAX_\w+)` \| ([\d,*]+) \|", page)
    }
    assert documented == {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
