"""The SequenceMap operator."""

from typing import Any

from tenonrt.plugin import (
    Array,
    InvalidArgument,
    Namespace,
    SequenceType,
    Subgraph,
    TensorType,
    ValueType,
    from_ir,
    operator,
    without_shape,
)
from tenonrt_ops.control_flow.subgraph_types import validate_output_count


def infer_sequence_map_shape(*operands: ValueType, body: Subgraph, output_count: int) -> list[SequenceType]:
    validate_output_count(body, output_count)
    inferred_types = body.infer(*(operand if isinstance(operand, TensorType) else None for operand in operands))
    declared_types = [from_ir(value.type) for value in body.graph.outputs]
    return [
        SequenceType(declared if inferred is None else without_shape(inferred))
        for inferred, declared in zip(inferred_types, declared_types)
    ]


@operator("SequenceMap", since=17, shape=infer_sequence_map_shape, arithmetic=False, pure=False, expandable=False)
def sequence_map(xp: Namespace, *operands: Any, body: Subgraph) -> tuple[list[Array], ...]:
    lengths = [len(operand) for operand in operands if isinstance(operand, list)]
    if len(set(lengths)) > 1:
        raise InvalidArgument(f"its sequences must be of one length, but have {lengths}")
    output_sequences: list[list[Array]] = [[] for _ in body.graph.outputs]
    for index in range(lengths[0]):
        inputs = [operand[index] if isinstance(operand, list) else operand for operand in operands]
        for sequence, output in zip(output_sequences, body(*inputs)):
            sequence.append(output)
    return tuple(output_sequences)
