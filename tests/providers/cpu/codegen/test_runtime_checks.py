"""Generated code checks data-dependent indices and divisors, and the session stays usable after the error."""

import numpy as np
import pytest

import tenonrt
from tests.support.compiler import build_model, create_compiled_session, generate_floats

GATHER = "(float[r,c] x, int64[n] at) => (float[] y) {{ y = Gather <axis={axis}> (x, at) }}"


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("index", [40, -41, 2**62, -(2**63)])
def test_an_index_out_of_range_is_reported(axis, index, unit):
    session = create_compiled_session(build_model(GATHER.format(axis=axis)), unit)
    x = generate_floats(40, 40)
    with pytest.raises(tenonrt.InvalidArgument, match=f"Gather 'n0': index {index} is outside axis {axis} of size 40"):
        session.run(None, {"x": x, "at": np.array([3, 39, index, -40])})
    np.testing.assert_array_equal(session.run(None, {"x": x, "at": np.array([39, -40])})[0], x.take([39, 0], axis))


def test_every_index_is_out_of_range_for_an_empty_axis():
    with pytest.raises(tenonrt.InvalidArgument, match="index 0 is outside axis 0 of size 0"):
        create_compiled_session(build_model(GATHER.format(axis=0))).run(
            None, {"x": generate_floats(0, 4), "at": np.array([0])}
        )


def test_threads_report_the_first_failed_check():
    session = create_compiled_session(build_model(GATHER.format(axis=0)))
    indices = np.zeros(50_000, np.int64)
    indices[[20_000, 25_001, 49_999]] = 77, 88, 99
    for _ in range(20):
        with pytest.raises(tenonrt.InvalidArgument, match="index 77 "):
            session.run(None, {"x": generate_floats(9, 64), "at": indices})


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_an_undefined_integer_division_is_reported(dtype, unit):
    session = create_compiled_session(
        build_model(f"({dtype}[n] a, {dtype}[n] b) => ({dtype}[n] y) {{ y = Div(a, b) }}"), unit
    )
    for a, b in [(7, 0), (np.iinfo(dtype).min, -1)]:
        with pytest.raises(tenonrt.InvalidArgument, match=f"Div 'n0': the integer division {a} / {b} has no result"):
            session.run(None, {"a": np.array([1, a, 1], dtype), "b": np.array([1, b, 1], dtype)})
    assert session.run(None, {"a": np.array([-7, 7], dtype), "b": np.array([2, -2], dtype)})[0].tolist() == [-3, -3]


def test_braces_in_a_node_name_are_not_formatted():
    source = build_model(GATHER.format(axis=0)).replace(b"n0", b"{}")
    with pytest.raises(tenonrt.InvalidArgument, match=r"Gather '\{\}': index 5"):
        create_compiled_session(source).run(None, {"x": generate_floats(2, 2), "at": np.array([5])})


def test_a_result_too_large_for_memory_is_an_error():
    session = create_compiled_session(build_model("(float[n,1] a, float[1,m] b) => (float[n,m] y) { y = Add(a, b) }"))
    with pytest.raises(tenonrt.Fail, match="not enough memory"):
        session.run(None, {"a": generate_floats(8_000_000, 1), "b": generate_floats(1, 8_000_000)})
    assert session.run(None, {"a": [[1]], "b": [[2]]})[0].tolist() == [[3]]


def test_strided_unaligned_and_read_only_feeds():
    session = create_compiled_session(build_model("(float[a,b] x) => (float[a,b] y) { y = Neg(x) }"))
    x = generate_floats(9, 14)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for feed in (x.T, x[::-2, 1::3], unaligned, np.broadcast_to(x[0], (5, 14))):
        np.testing.assert_array_equal(session.run(None, {"x": feed})[0], -feed)


def test_an_unknown_vector_unit_is_rejected():
    with pytest.raises(tenonrt.InvalidArgument, match="vector_unit must be one of"):
        create_compiled_session(build_model(GATHER.format(axis=0)), "mmx")
