"""The printed form of both IRs."""

from textwrap import dedent
from unittest import mock

import numpy as np
import onnx

import tenonrt
from tenonrt_loops import PassInstrumentation
from tenonrt_loops.ir.loop_printer import format_loop_ir
from tenonrt_loops.ir.tensor_printer import format_tensor_ir
from tests.support.compiler import CPU, build_model, build_unoptimized_options


def format_stages(source):
    """The text of the IR after each stage, by the stage's name."""
    texts = {}

    def record_tensor_ir(self, stage, outputs):
        texts[stage] = format_tensor_ir(outputs)

    def record_loop_ir(self, stage, program):
        texts[stage] = format_loop_ir(program)

    with mock.patch.multiple(PassInstrumentation, record_tensor_ir=record_tensor_ir, record_loop_ir=record_loop_ir):
        tenonrt.InferenceSession(source, build_unoptimized_options(), [CPU])
    return texts


def test_a_dense_layer_is_printed_at_both_levels():
    text = "(float[n,24] x) => (y) { p = MatMul(x, w) q = Add(p, b) y = Relu(q) }"
    texts = format_stages(build_model(text, w=(24, 16), b=(16,)))
    assert texts["traced"] == dedent("""\
        dim s0 = 'x[0]'
        %0 = input 0 : float32[s0, 24]
        %1 = reshape %0 : float32[s0, 1, 24]  // MatMul 'n0'
        %2 = constant : float32[24, 16]
        %3 = transpose %2[i1, i0] : float32[16, 24]  // MatMul 'n0'
        %4 = reshape %3 : float32[1, 16, 24]  // MatMul 'n0'
        %5 = contract %1, %4 rank=1 : float32[s0, 16]  // MatMul 'n0'
        %6 = constant : float32[16]
        %7 = broadcast %6[i1] : float32[s0, 16]  // Add 'n1'
        %8 = add %5, %7 : float32[s0, 16]  // Add 'n1'
        %9 = fill 0.0 : float32[s0, 16]  // Relu 'n2'
        %10 = maximum %8, %9 : float32[s0, 16]  // Relu 'n2'
        return %10
        """)
    assert texts["lowered"] == dedent("""\
        dim s0 = 'x[0]'
        buffer input0 : float32[24*s0]
        buffer output0 : float32[16*s0]
        buffer weight0 : float32[384]
        buffer weight1 : float32[16]

        kernel 0:  // MatMul 'n0', Add 'n1', Relu 'n2'
          for i0 < s0, i1 < 16:
            %2 = dot for k0 < 24 : float32
              %0 = load input0[24*i0 + k0] : float32
              %1 = load weight0[16*k0 + i1] : float32
              yield %0, %1
            %3 = load weight1[i1] : float32
            %4 = add %2, %3 : float32
            %5 = maximum %4, 0.0 : float32
            store output0[16*i0 + i1] = %5
        """)


def test_fused_attention_nests_the_score_reduction():
    text = "(float[n,8] x) => (y) { t = Transpose(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x) }"
    texts = format_stages(build_model(text))
    assert "reduce_max" in texts["traced"]
    assert "reduce_max" not in texts["attention-fusion"]
    assert "rank=1 softmax" in texts["attention-fusion"]
    assert texts["lowered"].endswith(
        dedent("""\
        kernel 0:  // MatMul 'n1', Transpose 'n0', MatMul 'n3', Softmax 'n2'
          for i0 < s0, i1 < 8:
            %4 = softmax_dot for k0 < s0 : float32
              %2 = dot for k1 < 8 : float32
                %0 = load input0[8*i0 + k1] : float32
                %1 = load input0[8*k0 + k1] : float32
                yield %0, %1
              %3 = load input0[8*k0 + i1] : float32
              yield %2, %3
            store output0[8*i0 + i1] = %4
        """)
    )


def test_a_value_is_printed_once_and_outside_the_loops_that_it_does_not_depend_on():
    text = format_stages(build_model("(float[n,8] x) => (y) { y = Softmax(x) }"))["lowered"]
    (maximum,) = [line for line in text.splitlines() if "reduce_max" in line]
    (total,) = [line for line in text.splitlines() if "reduce_sum" in line]
    assert maximum.index("%") == total.index("%")


def test_an_indirect_load_and_an_extern_kernel_are_printed():
    text = "(int64[n] i) => (y) { g = Gather(w, i) y = CumSum(g, axis) }"
    texts = format_stages(build_model(text, w=(10, 4), axis=np.array(1)))
    assert "%2 = gather %0, %1 axis=0 : float32[s0, 4]" in texts["traced"]
    assert "%2 = normalize_index %0, %1 checked : int64\n    %3 = load weight0[4*%2 + i1]" in texts["lowered"]
    assert "output0 = extern ScanParams(op=sum, exclusive=False, reverse=False) temp0" in texts["lowered"]


def test_a_sequential_loop_encloses_its_kernels():
    texts = format_stages(
        build_model("""(float[n] x, int64 m) => (float[] y) { y = Loop (m, , x) <
        body = b (int64 i, bool on, float[] p) => (bool again, float[] q) { again = Identity(on)  q = Neg(p) }> }""")
    )
    assert " while state0[t0 % 2]\n" in texts["traced"]
    assert "= negative %10 : float32[s0] in region0" in texts["traced"]
    assert " while temp1[t0 % 2]:\n  kernel 2:" in texts["lowered"]
    assert "\nkernel 4:" in texts["lowered"]


def test_the_text_is_the_same_for_each_session():
    text = "(float[n,3,h,w] x) => (y) { c = Conv <pads=[1,1,1,1]> (x, f) y = GlobalAveragePool(c) }"
    source = build_model(text, f=(8, 3, 3, 3))
    assert format_stages(source) == format_stages(source)


def test_names_from_the_model_cannot_add_lines():
    model = onnx.load_from_string(build_model("(float[n] x) => (y) { y = Neg(x) }"))
    line_counts = [text.count("\n") for text in format_stages(model.SerializeToString()).values()]
    model.graph.node[0].name = "a\nreturn %0"
    model.graph.node[0].input[0] = model.graph.input[0].name = "b\nreturn %0"
    assert [text.count("\n") for text in format_stages(model.SerializeToString()).values()] == line_counts
