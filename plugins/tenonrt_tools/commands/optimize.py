"""`tenonrt optimize`: runs passes on a model, and writes the result."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tenonrt
from tenonrt_tools.config import SessionConfig
from tenonrt_tools.errors import CommandError
from tenonrt_tools.inputs.shapes import parse_dims, parse_shapes
from tenonrt_tools.model_queries import count_operators, group_changes_by_pass
from tenonrt_tools.sessions import build_session_options
from tenonrt_tools.terminal import print_line, print_table


@dataclass(frozen=True)
class Pipeline:
    """The unparsed pass options, in execution order. The optimization level's passes precede `last_passes`."""

    first_passes: Sequence[str]
    dims: Sequence[str]
    shapes: Sequence[str]
    disabled_passes: Sequence[str]
    last_passes: Sequence[str]


def optimize_file(
    input_path: Path, output_path: Path, pipeline: Pipeline, config: SessionConfig, external_data: str | None
) -> dict[str, Any]:
    _validate_disabled_passes(pipeline.disabled_passes)
    first_passes = list(map(_parse_pass, pipeline.first_passes))
    last_passes = list(map(_parse_pass, pipeline.last_passes))
    if pipeline.dims or pipeline.shapes:
        parameters = {"dims": parse_dims(pipeline.dims), "shapes": parse_shapes(pipeline.shapes)}
        first_passes.append(("InputDimFixing", parameters))
    model = tenonrt.apply_passes(input_path).model  # Unlike load_model, this accepts a model that needs a repair pass.
    original_counts = count_operators(model)
    changes = tenonrt.apply_passes(model, *first_passes).changes
    options = build_session_options(config)
    changes += tenonrt.optimize_model(model, options, disabled_optimizers=pipeline.disabled_passes).changes
    changes += tenonrt.apply_passes(model, *last_passes).changes
    tenonrt.save_model(model, output_path, external_data=external_data)
    return {
        "output": str(output_path),
        "before": original_counts,
        "after": count_operators(model),
        "changes": group_changes_by_pass(changes),
    }


def _validate_disabled_passes(names: Sequence[str]) -> None:
    available_names = sorted({name for graph_pass in tenonrt.get_available_passes() for name in graph_pass.names})
    for name in names:
        if name not in available_names:
            raise CommandError(f"There is no pass {name!r} to disable. The passes are {', '.join(available_names)}.")


def _parse_pass(text: str) -> tuple[str, dict[str, Any]]:
    """Parses `NAME` or `NAME=JSON` into the pass's name and parameters."""
    name, _, parameter_text = text.partition("=")
    try:
        parameters = json.loads(parameter_text or "{}")
    except ValueError:
        parameters = None
    if not isinstance(parameters, dict):
        example = """'FloatConversion={"dtype": "bfloat16"}'"""
        raise CommandError(f"The parameters in {text!r} must be a JSON object, as in {example}.")
    return name, parameters


def print_report(report: dict[str, Any]) -> None:
    counts_before = report["before"]
    counts_after = report["after"]
    print_table(["pass", ">changes"], [(name, len(changes)) for name, changes in report["changes"].items()])
    rows = [(name, counts_before.get(name, 0), counts_after.get(name, 0)) for name in counts_before | counts_after]
    changed_rows = [(name, before, after) for name, before, after in rows if before != after]
    print_table(["operator", ">before", ">after"], changed_rows)
    total_before = sum(counts_before.values())
    total_after = sum(counts_after.values())
    print_line(f"Wrote {report['output']}: {total_before:,} nodes became {total_after:,}.")
