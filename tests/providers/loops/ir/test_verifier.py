"""The verifier rejects each kind of malformed IR, and names the node."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import tenonrt
from tenonrt.dims import Symbol
from tenonrt.plugin import Weight
from tenonrt_loops import pipeline
from tenonrt_loops.ir import loop_verifier, tensor_verifier
from tenonrt_loops.ir.dtypes import BOOL, FLOAT32, INT8, INT32, INT64
from tenonrt_loops.ir.extern import TopKParams
from tenonrt_loops.ir.loop_ir import (
    Apply,
    Buffer,
    Dot,
    ExternKernel,
    IndexExpr,
    Kernel,
    Literal,
    Load,
    Program,
    Reduction,
    SequentialLoop,
    SoftmaxDot,
)
from tenonrt_loops.ir.loop_verifier import verify_loop_ir
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp
from tenonrt_loops.ir.tensor_ir import (
    Concat,
    Contraction,
    DimVector,
    Elementwise,
    ExternCall,
    Gather,
    Input,
    Iota,
    Reduce,
    Region,
    StateLoad,
    StateStore,
    Tensor,
    View,
)
from tenonrt_loops.ir.tensor_verifier import verify_tensor_ir
from tenonrt_loops.ir.verification import VerificationError
from tests.support.compiler import CPU, build_model

FLOAT16 = np.dtype(np.float16)
SOURCE_NODE = "Op 'broken'"


def create_input(*shape, dtype=FLOAT32):
    return Input(shape, dtype, input_index=0)


def create_elementwise(op, *operands, dtype=FLOAT32, **fields):
    return Elementwise((2, 3), dtype, operands, op=ElementwiseOp(op), **fields)


def create_view(shape, operand, map_index=lambda index: index, **fields):
    return View(shape, FLOAT32, (operand,), map_index=map_index, **fields)


def create_contraction(*operands, dtype=FLOAT32, **fields):
    return Contraction((2, 5), dtype, operands, contracted_rank=1, **fields)


X = create_input(2, 3)
INTEGERS = create_input(2, 3, dtype=INT32)
FLOAT16S = create_input(2, 3, dtype=FLOAT16)
LEFT = create_input(2, 1, 3)
RIGHT = create_input(1, 5, 3)
STORAGE = Tensor((2, 3), FLOAT32)
LOOP_VALUE = create_elementwise("abs", X, region=Region(Symbol("t"), 4, None))

MALFORMED_TENSORS = {
    "dtype complex64 is not supported": create_input(2, dtype=np.dtype(np.complex64)),
    "depends on a loop index": create_input(Symbol("i", 4)),
    "it has 1 operands, but must have 2": create_elementwise("add", X),
    r"operand 1 has shape \[3\], but must have \[2, 3\]": create_elementwise("add", X, create_input(3)),
    "the last operand has dtype int32": create_elementwise("add", X, INTEGERS),
    "the result has dtype float32, but must have bool": create_elementwise("less", X, X),
    "exp is not defined for int32": create_elementwise("exp", INTEGERS, dtype=INT32),
    "add is not defined for float16": create_elementwise("add", FLOAT16S, FLOAT16S, dtype=FLOAT16),
    "the condition has dtype float32": create_elementwise("where", X, X, X),
    "must go through float32": create_elementwise("cast", FLOAT16S, dtype=INT32),
    "float32 and int8 differ in size": create_elementwise("bitcast", X, dtype=INT8),
    "divide must have a runtime check": create_elementwise("divide", INTEGERS, INTEGERS, dtype=INT32),
    "abs must have no runtime check": create_elementwise("abs", X, error_message="negative"),
    "the operand has dtype int32": create_view((2, 3), INTEGERS),
    "cannot be reshaped": create_view((7,), X, is_reshape=True),
    "an index of rank 1": create_view((6,), X),
    "is not a permutation": create_view((2, 2), X, permutation=(0, 0)),
    r"must have \[3, 2\]": create_view((2, 3), X, permutation=(1, 0)),
    "the index operand has dtype int32": Gather((2, 3, 3), FLOAT32, (X, INTEGERS), axis=0),
    r"must have \[4, 3\]": Gather((4,), FLOAT32, (X, create_input(4, dtype=INT64)), axis=0),
    "axis 2 is outside rank 2": Reduce((2, 3), FLOAT32, (X,), op=ReductionOp.SUM, axes=(2,)),
    r"must have \[2, 1\]": Reduce((2,), FLOAT32, (X,), op=ReductionOp.SUM, axes=(1,)),
    "it cannot accumulate in float16": Reduce((2, 1), FLOAT16, (FLOAT16S,), op=ReductionOp.SUM, axes=(1,)),
    r"sizes \[3\] and \[4\] differ": create_contraction(LEFT, create_input(1, 5, 4)),
    r"cannot give shape \[2, 5\]": create_contraction(LEFT, create_input(1, 6, 3)),
    "an operand of float32 cannot accumulate in int32": create_contraction(LEFT, RIGHT, dtype=INT32),
    "the zero point has shape": create_contraction(LEFT, RIGHT, X),
    "it has 3 operands, but must have 2": create_contraction(LEFT, RIGHT, create_input(), has_softmax=True),
    r"operand 1 at \[3, 0\] is outside": Concat((4, 3), FLOAT32, (X, X), offsets=((0, 0), (3, 0))),
    "its operands have 12 elements": Concat((5, 3), FLOAT32, (X, X), offsets=((0, 0), (2, 0))),
    "its storage has shape": StateStore((4, 3), FLOAT32, (X,), offsets=((0, 0),), storage=STORAGE),
    "must be StateStores": StateLoad((2, 3), FLOAT32, (X,), storage=STORAGE),
    "a region that does not enclose it": create_elementwise("abs", LOOP_VALUE),
    r"cannot be reshaped to \[2, 4\]": ExternCall((2, 1), INT64, (X,), params=TopKParams(1), input_shapes=((2, 4),)),
    "must be a vector": Iota((2, 2), INT64),
    r"must have \[1\]": DimVector((2,), INT64, values=(Symbol("n"),)),
}


@pytest.mark.parametrize("message", MALFORMED_TENSORS)
def test_a_malformed_tensor_is_rejected(message):
    tensor = dataclasses.replace(MALFORMED_TENSORS[message], source_node=SOURCE_NODE)
    node = rf"%\d \({type(tensor).__name__}\) of {SOURCE_NODE}"
    with pytest.raises(VerificationError, match=f"tensor IR after stage 'test': {node}: .*{message}"):
        verify_tensor_ir([tensor], "test")


def test_symbolic_dims_that_guards_may_make_equal_are_accepted():
    contraction = create_contraction(create_input(2, 1, Symbol("n")), create_input(1, 5, Symbol("m")))
    verify_tensor_ir([contraction, LOOP_VALUE], "test")


I0 = Symbol("i", 4)
K0 = Symbol("k", 4)
INPUT = Buffer(FLOAT32, 4)
OUTPUT = Buffer(FLOAT32, 4)
TEMPORARY = Buffer(FLOAT32, 4)
ONE = Literal(FLOAT32, value=np.float32(1))
LOOP = SequentialLoop(Symbol("t"), 3)


def create_load(offset, buffer=INPUT):
    return Load(FLOAT32, buffer=buffer, offset=offset)


def create_kernel(value=ONE, **fields):
    return dataclasses.replace(Kernel((I0,), OUTPUT, I0, value, (SOURCE_NODE,)), **fields)


def create_sum(operand, *loops):
    return Reduction(FLOAT32, (operand,), op=ReductionOp.SUM, loops=loops)


MALFORMED_KERNELS = {
    r"no loop binds the indices \['k'\] of its value": [create_kernel(create_load(K0))],
    r"no loop binds the indices \['k'\] of its store": [create_kernel(offset=K0)],
    "the loop n has no extent": [create_kernel(loops=(Symbol("n"),))],
    "the loop k occurs twice": [create_kernel(create_sum(ONE, K0, K0))],
    "are bound again": [create_kernel(create_sum(create_load(I0), I0))],
    "store to the same element": [create_kernel(loops=(I0, K0))],
    "a load reaches offsets 1 to 4 of a buffer of 4": [create_kernel(create_load(I0 + 1))],
    "a store reaches offsets -1 to 2": [create_kernel(offset=2 - I0)],
    "the stored value has dtype int64": [create_kernel(IndexExpr(INT64, dim=I0))],
    "an index expression has dtype float32": [create_kernel(IndexExpr(FLOAT32, dim=I0))],
    "a load has dtype float32, but must have int32": [create_kernel(create_load(I0, Buffer(INT32, 4)))],
    "an indirect index has dtype float32": [
        create_kernel(Load(FLOAT32, (ONE,), buffer=INPUT, offset=K0, indirect_indices=(K0,)))
    ],
    "it has 1 operands, but must have 2$": [create_kernel(Apply(FLOAT32, (ONE,), op=ElementwiseOp.ADD))],
    "it has 1 operands, but must have 2 or 3": [create_kernel(Dot(FLOAT32, (ONE,), loops=(K0,)))],
    "it has 3 operands, but must have 2": [create_kernel(SoftmaxDot(FLOAT32, (ONE, ONE, ONE), loops=(K0,)))],
    "kernel 0.*before any kernel writes it": [
        create_kernel(create_load(I0, TEMPORARY)),
        create_kernel(buffer=TEMPORARY),
    ],
    "it reads a buffer of float32": [ExternKernel(TopKParams(1), (TEMPORARY,), ((1, 4),), OUTPUT, (SOURCE_NODE,))],
    "it writes to an input": [create_kernel(buffer=INPUT)],
    "it writes to an input or a weight": [create_kernel(buffer=Buffer(FLOAT32, 4, Weight(np.zeros(4, np.float32))))],
    "kernel 2.*not consecutive": [
        create_kernel(enclosing_loop=LOOP),
        create_kernel(),
        create_kernel(enclosing_loop=LOOP),
    ],
    "the condition of its loop has dtype float32": [
        create_kernel(enclosing_loop=dataclasses.replace(LOOP, condition=INPUT))
    ],
    "the condition of its loop is not written": [
        create_kernel(enclosing_loop=dataclasses.replace(LOOP, condition=Buffer(BOOL, 2)))
    ],
}


@pytest.mark.parametrize("message", MALFORMED_KERNELS)
def test_a_malformed_kernel_is_rejected(message):
    with pytest.raises(VerificationError, match=message) as error:
        verify_loop_ir(Program({0: INPUT}, [OUTPUT], MALFORMED_KERNELS[message]), "test")
    error.match(rf"loop IR after stage 'test': kernel \d of {SOURCE_NODE}: ")


def test_an_unwritten_output_is_rejected():
    with pytest.raises(VerificationError, match="no kernel writes output 1"):
        verify_loop_ir(Program({}, [OUTPUT, TEMPORARY], [create_kernel()]), "test")


def test_a_well_formed_program_is_accepted():
    producer = create_kernel(create_sum(create_load(K0), K0), buffer=TEMPORARY)
    consumer = create_kernel(create_load(3 - I0, TEMPORARY), enclosing_loop=LOOP)
    verify_loop_ir(Program({0: INPUT}, [OUTPUT], [producer, consumer]), "test")


NEGATION = build_model("(float[n] x) => (y) { y = Neg(x) }")


def test_strict_mode_names_the_pass_that_broke_the_ir(monkeypatch):
    def change_output_dtype(outputs):
        outputs[0].dtype = INT32

    monkeypatch.setattr(pipeline, "fuse_attention", change_output_dtype)
    with pytest.raises(tenonrt.errors.CompileError, match=r"after stage 'attention-fusion': %1 .* of Neg 'n0'"):
        tenonrt.InferenceSession(NEGATION, providers=[CPU])


def test_the_verifier_does_not_run_by_default(monkeypatch):
    monkeypatch.delenv("TENONRT_STRICT_COMPILE")
    with (
        mock.patch.object(tensor_verifier, "verify_tensor_ir") as tensor_spy,
        mock.patch.object(loop_verifier, "verify_loop_ir") as loop_spy,
    ):
        tenonrt.InferenceSession(NEGATION, providers=[CPU])
    tensor_spy.assert_not_called()
    loop_spy.assert_not_called()
