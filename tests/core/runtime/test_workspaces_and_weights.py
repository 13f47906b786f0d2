"""Workspaces, and weights that are resident once."""

import tracemalloc
import weakref
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from tenonrt import RuntimeException
from tenonrt.plugin import Weight, aligned_bytes
from tests.support.models import RecordingProvider, assert_same, create_session, generate_normal_floats, parse_model

MIB = 1 << 20


@pytest.mark.parametrize("size", [0, 1, 1000, 5 * MIB])
def test_memory_is_aligned_and_zeroed(size):
    memory = aligned_bytes(size)
    assert (memory.size, memory.any()) == (size, False)
    assert size == 0 or memory.ctypes.data % 64 == 0


def test_a_workspace_is_released_after_a_failed_run(plug):
    blocks = []
    provider = RecordingProvider()
    provider.compile = lambda part: lambda inputs, call: blocks.append(call.workspace(10)) or 1 / 0
    plug(providers=[provider.build_factory("A")])
    session = create_session("g (float x) => (y) { y = Neg(x) }", "A")
    for _ in range(2):
        with pytest.raises(RuntimeException, match="ZeroDivisionError"):
            session.run(None, {"x": generate_normal_floats()})
    assert blocks[0].address == blocks[1].address


@dataclass(frozen=True)
class ReversedPacking:
    is_invertible: bool

    def pack(self, array):
        return array.ravel()[::-1].copy()

    def keeps_all(self, size):
        return self.is_invertible

    def unpack(self, packed, size):
        return packed[::-1].copy()


@pytest.mark.parametrize("is_invertible", [True, False])
def test_a_packed_form_replaces_the_original_only_if_it_can_restore_it(is_invertible):
    weight = Weight(generate_normal_floats(2, 3))
    original = weakref.ref(weight.numpy())
    assert weight.packed(ReversedPacking(is_invertible)) is weight.packed(ReversedPacking(is_invertible))
    assert (original() is None) == is_invertible
    assert_same(weight.numpy(), generate_normal_floats(2, 3))


def test_plans_and_subgraphs_share_one_weight(recorder):
    graph = """g (bool c, float[n] x) => (y, z) { y = Add(x, w)
        z = If (c) <then_branch = a () => (u) { u = Mul(x, w) }, else_branch = b () => (v) { v = Sub(x, w) }> }"""
    session = create_session(parse_model(graph, w=generate_normal_floats(500)), ["Recorder"])
    for c, size in [(True, 500), (False, 1)]:
        session.run(None, {"c": np.array(c), "x": generate_normal_floats(size)})
    weights = [weight for part in recorder.partitions for weight in part.weights.values()]
    assert len(weights) >= 4
    assert len(set(map(id, weights))) == 1


def test_loading_holds_a_weight_once(tmp_path):
    onnx.save(
        parse_model("g (float[n] x) => (y) { y = Add(x, w) }", w=generate_normal_floats(2 * MIB)), tmp_path / "m.onnx"
    )
    create_session("g (float x) => (y) { y = Neg(x) }")
    tracemalloc.start()
    try:
        create_session(tmp_path / "m.onnx")
        assert 8 * MIB < tracemalloc.get_traced_memory()[1] < 10 * MIB
    finally:
        tracemalloc.stop()
