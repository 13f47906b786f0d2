"""The Gradient operator. It refers to a region of its graph by value names, which a pass extracts as a subgraph."""

from collections.abc import Sequence

import onnx_ir as ir

from tenonrt.plugin import (
    Array,
    InvalidArgument,
    Namespace,
    Rewrite,
    Subgraph,
    TensorType,
    compute_backward_slice,
    like_input,
    operator,
)
from tenonrt_ops.training.tape import Tape

GRADIENT = ("ai.onnx.preview.training", "Gradient")
_DOMAIN = "tenonrt"


def infer_gradient_shape(*inputs: TensorType, output_count: int) -> list[TensorType]:
    return [like_input(x) for x in inputs[:output_count]]


@operator("SubgraphGradient", domain=_DOMAIN, shape=infer_gradient_shape)
def subgraph_gradient(xp: Namespace, *inputs: Array, body: Subgraph, results: Sequence[object]) -> tuple[Array, ...]:
    """Returns the gradients of the sum of `body`'s output with respect to the first `len(results)` inputs."""
    tape = Tape()
    variables = [tape.constant(xp.library.asarray(x), x.dtype) for x in inputs]
    (y,) = body.apply(tape, *variables)
    gradients = tape.compute_gradients(y, variables[: len(results)])
    return tuple(xp.cast(gradient, x.dtype) for gradient, x in zip(gradients, inputs))


def extract_gradients(rewrite: Rewrite) -> bool:
    graph = rewrite.model.graph
    nodes = [node for node in graph if (node.domain, node.op_type) == GRADIENT]
    for node in nodes:
        xs, zs = (list(node.attributes.get_strings(name) or ()) for name in ("xs", "zs"))
        if len(xs + zs) != len(node.inputs) or len(node.outputs) > len(xs):
            raise InvalidArgument(
                f"Gradient {node.name!r} needs an input for each of {xs + zs}, and an output for each x"
            )
        body = _extract_subgraph(graph, xs + zs, node.attributes.get_string("y") or "")
        node.domain = _DOMAIN
        node.op_type = subgraph_gradient.op_type
        graph.opset_imports[_DOMAIN] = 1
        node.attributes.clear()
        node.attributes.add(ir.AttrGraph("body", body))
    return bool(nodes)


def _extract_subgraph(graph: ir.Graph, input_names: Sequence[str], output_name: str) -> ir.Graph:
    """Copies the nodes that compute `output_name` from `input_names`. Other values are captured from `graph`."""
    values = ir.convenience.create_value_mapping(graph)
    for name in (*input_names, output_name):
        if name not in values:
            raise InvalidArgument(f"a Gradient names {name!r}, which the graph does not have")
    copies = {values[name]: ir.Value(name=f"gradient/{name}") for name in input_names}
    subgraph_inputs = list(copies.values())
    output = values[output_name]

    nodes = []
    for index, node in enumerate(compute_backward_slice(graph, [output], available=copies.keys())):
        outputs = [ir.Value(name=value.name and f"gradient/{index}/{value.name}") for value in node.outputs]
        inputs = [value and copies.get(value, value) for value in node.inputs]
        nodes.append(
            ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, name=node.name)
        )
        copies = dict(zip(node.outputs, outputs)) | copies  # A subgraph input overrides the node that produces it.
    identity = ir.node("Identity", [copies.get(output, output)], outputs=[ir.Value(name="gradient/")])
    return ir.Graph(subgraph_inputs, identity.outputs, nodes=[*nodes, identity], name="gradient")
