"""Subgraphs, sequences and optionals."""

import numpy as np
import onnx

from tests.benchmarks.sweep.case import Case
from tests.benchmarks.sweep.operands import (
    draw_floats,
    draw_sequence,
    feed,
)


def list_cases(size):
    rows = size.rows
    step_count = 8
    state = draw_floats(size.side, size.channels)
    sequence = draw_sequence(step_count, draw_floats(size.pixels // 4, size.channels))
    loop_body = """body(int64 i, bool condition, float[H, W] state) => (bool next_condition, float[H, W] next_state) {
        next_condition = Identity(condition)
        next_state = Tanh(state)
    }"""
    scan_body = """body(float[H, W] state, float[H, W] row) => (float[H, W] next_state, float[H, W] element) {
        next_state = Add(state, row)
        element = Relu(next_state)
    }"""
    branches = {
        f"{name}_branch": onnx.parser.parse_graph(
            f"{name}_body() => (float[A, B, C] {name}_result) {{{name}_result = {op_type}(input1)}}"
        )
        for name, op_type in [("then", "Relu"), ("else", "Neg")]
    }
    scanned = draw_floats(size.tokens, size.side, size.channels)
    return [
        Case("If", feed(True, bool), rows, **branches).replace(node_input_count=1),
        Case("Loop", feed(size.tokens, np.int64), True, state, body=onnx.parser.parse_graph(loop_body)),
        Case("Scan", state, scanned, body=onnx.parser.parse_graph(scan_body), num_scan_inputs=1).replace(
            output_count=2
        ),
        *(Case(name, rows) for name in ("Optional", "OptionalGetElement", "OptionalHasElement")),
        Case("SequenceEmpty"),
        Case("SequenceConstruct", rows, rows),
        Case("SequenceAt", sequence, 1),
        Case("SequenceInsert", sequence, draw_floats(size.pixels // 4, size.channels)),
        *(Case(name, sequence) for name in ("SequenceErase", "SequenceLength")),
        Case("ConcatFromSequence", sequence, axis=0),
        Case("SplitToSequence", rows, size.channels // 4, axis=2),
    ]
