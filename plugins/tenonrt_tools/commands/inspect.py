"""`tenonrt inspect`: a model's signature, operators and parameters, and its errors and warnings."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

import tenonrt
from tenonrt import NodeArg, errors
from tenonrt.plugin import graphs_in
from tenonrt_tools.config import SessionConfig
from tenonrt_tools.model_queries import count_operators, iterate_nodes
from tenonrt_tools.sessions import create_session
from tenonrt_tools.terminal import format_list, print_line, print_table
from tenonrt_tools.values import is_float

_MAX_LISTED_PARAMETERS = 5


def inspect_model(path: Path, config: SessionConfig) -> dict[str, Any]:
    model = tenonrt.load_model(path)
    outputs, error_messages = _validate_model(path, model, config)
    problems = [{"severity": "error", "message": message} for message in dict.fromkeys(error_messages)]
    problems += [{"severity": "warning", "message": message} for message in _find_warnings(model.graph)]
    parameters = tenonrt.apply_passes(model, "ParameterListing").findings["ParameterListing"]
    return {
        "producer": " ".join(filter(None, [model.producer_name, model.producer_version])),
        "ir_version": model.ir_version,
        "opsets": {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        "metadata": dict(model.metadata_props),
        "inputs": [asdict(NodeArg.of(value)) for value in model.graph.inputs if not value.is_initializer()],
        "outputs": list(map(asdict, outputs)),
        "operators": count_operators(model),
        "parameters": [parameter._asdict() for parameter in sorted(parameters, key=lambda parameter: -parameter.size)],
        "problems": problems,
    }


def _validate_model(path: Path, model: ir.Model, config: SessionConfig) -> tuple[list[NodeArg], list[str]]:
    """Returns the outputs, with inferred types if a session can be created, and the error messages."""
    outputs = list(map(NodeArg.of, model.graph.outputs))
    error_messages = []
    try:
        tenonrt.check_model(model)
    except errors.Error as error:
        error_messages.append(str(error))
    try:
        outputs = create_session(path, replace(config, providers=config.providers or ["reference"])).get_outputs()
    except errors.EPFail:
        raise  # A provider's failure is not an error in the model.
    except errors.Error as error:
        error_messages.append(str(error))
        if not config.libraries:
            error_messages += _describe_undefined_operators(model)
    return outputs, error_messages


def _describe_undefined_operators(model: ir.Model) -> list[str]:
    """Returns a message for each undefined operator. Session creation reports only the first."""
    defined = {(schema.domain, schema.name) for schema in tenonrt.get_all_operator_schema()}
    defined |= {(domain, name) for domain, name, _ in model.functions}
    defined |= {key for graph_pass in tenonrt.get_available_passes() for key in graph_pass.lowers}
    used = {(node.domain, node.op_type) for node in iterate_nodes(model)}
    return [
        f"No installed plugin defines {op_type} of the domain {domain or 'ai.onnx'!r}."
        for domain, op_type in sorted(used - defined)
    ]


def _find_warnings(graph: ir.Graph) -> Iterator[str]:
    initializers = [value for subgraph in graphs_in(graph) for value in subgraph.initializers.values()]
    required_inputs = [value for value in graph.inputs if not value.is_initializer()]
    values_by_warning = {
        "These inputs are unused": filter(_is_unused, required_inputs),
        "These initializers are unused": filter(_is_unused, initializers),
        "These initializers contain NaN": filter(_has_nan, initializers),
        "These initializers are inputs too, so no pass folds them": filter(ir.Value.is_initializer, graph.inputs),
    }
    for warning, values in values_by_warning.items():
        names = [repr(value.name) for value in values]
        if names:
            yield f"{warning}: {format_list(names)}."


def _is_unused(value: ir.Value) -> bool:
    return not value.uses() and not value.is_graph_output()


def _has_nan(value: ir.Value) -> bool:
    if value.const_value is None:
        return False
    array = value.const_value.numpy()
    return is_float(array.dtype) and bool(np.isnan(array).any())


def print_report(report: dict[str, Any]) -> None:
    producer = report["producer"] or "an unnamed producer"
    opsets = ", ".join(f"{domain} {version}" for domain, version in report["opsets"].items())
    print_line(f"Produced by {producer}; IR version {report['ir_version']}; opsets {opsets}")
    print_line()
    print_table(["metadata", "value"], [(key, f"{value:.100}") for key, value in report["metadata"].items()])
    print_table(["input", "type", "shape"], map(_format_signature_row, report["inputs"]))
    print_table(["output", "type", "shape"], map(_format_signature_row, report["outputs"]))
    print_table(["operator", ">nodes"], report["operators"].items())
    parameters = report["parameters"]
    parameter_rows = map(_format_parameter_row, parameters[:_MAX_LISTED_PARAMETERS])
    print_table(["largest parameters", "type", "shape", ">elements"], parameter_rows)
    node_count = sum(report["operators"].values())
    element_count = sum(parameter["size"] for parameter in parameters)
    byte_count = sum(parameter["nbytes"] or 0 for parameter in parameters)
    print_line(f"{node_count:,} nodes; {element_count:,} parameters in {byte_count / 2**20:,.1f} MiB")
    for problem in report["problems"]:
        print_line(f"{problem['severity'].capitalize()}: {problem['message']}")
    if not report["problems"]:
        print_line("No problems found.")


def _format_signature_row(arg: dict[str, Any]) -> tuple[str, ...]:
    return arg["name"], arg["type"], _format_shape(arg["shape"])


def _format_parameter_row(parameter: dict[str, Any]) -> tuple[str, ...]:
    return parameter["name"], parameter["dtype"], _format_shape(parameter["shape"]), f"{parameter['size']:,}"


def _format_shape(shape: Sequence[int | str | None]) -> str:
    dims = ["?" if dim is None else str(dim) for dim in shape]
    return f"[{', '.join(dims)}]"
