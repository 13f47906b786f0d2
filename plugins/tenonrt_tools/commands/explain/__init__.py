"""`tenonrt explain`: the outcome of each node of a model, and the time of each kernel."""

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

import tenonrt
from tenonrt.errors import Error
from tenonrt.plugin import graphs_in, values_defined
from tenonrt_loops.dump import DUMP_IR_DIRECTORY_KEY
from tenonrt_tools.commands.explain.outcomes import OutcomeTracker
from tenonrt_tools.commands.explain.report import Report
from tenonrt_tools.commands.explain.timeline import Timeline, build_timeline
from tenonrt_tools.config import InputConfig, SessionConfig
from tenonrt_tools.inputs import read_and_generate_feeds
from tenonrt_tools.inputs.synthetic import FeedGenerationError
from tenonrt_tools.model_queries import get_node_name, group_changes_by_pass
from tenonrt_tools.sessions import build_session_options, create_session
from tenonrt_tools.terminal import print_to_stderr
from tenonrt_tools.values import describe_types


def explain_with_input_config(
    path: Path, input_config: InputConfig, config: SessionConfig, run_count: int, dump_directory: Path | None
) -> Report:
    """If synthetic feeds cannot be generated or cannot run, it warns, and the report has no run."""
    try:
        supplied_feeds, synthetic_feeds = read_and_generate_feeds(path, input_config)
    except FeedGenerationError as error:
        report = explain_model(path, {}, config, run_count, dump_directory, run_error=str(error))
    else:
        feeds = supplied_feeds | synthetic_feeds
        report = explain_model(path, feeds, config, run_count, dump_directory, requires_run=not synthetic_feeds)
    if report.run_error:
        print_to_stderr(f"Warning: No run was profiled. Supply valid inputs with --input. {report.run_error}")
    return report


def explain_model(
    path: Path,
    feeds: dict[str, Any],
    config: SessionConfig,
    run_count: int,
    dump_directory: Path | None = None,
    *,
    requires_run: bool = True,
    run_error: str | None = None,
) -> Report:
    """Profiles `run_count` runs after one warm-up run, and reports the fastest.

    Unless `requires_run` is true, a failed run is reported and not raised. With a `run_error`, no run is attempted.
    """
    model = tenonrt.load_model(path)
    options = build_session_options(config)
    if dump_directory:
        options.add_session_config_entry(DUMP_IR_DIRECTORY_KEY, str(dump_directory))
    with tempfile.TemporaryDirectory() as directory:
        profiled_path = path
        if _make_names_unique(model):
            profiled_path = Path(directory, "model.onnx")
            tenonrt.save_model(model, profiled_path)
        tracker = OutcomeTracker(model)
        optimization = tenonrt.optimize_model(model, options)
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(directory, "profile"))
        session = create_session(profiled_path, config, options)
        try:
            for _ in range(0 if run_error else 1 + run_count):
                session.run(None, feeds)
        except Error as error:
            if requires_run:
                raise
            run_error = str(error)
        finally:
            trace_path = Path(session.end_profiling())
        events = json.loads(trace_path.read_bytes())
    has_run = run_error is None
    timeline = build_timeline(events, tracker.node_indices) if has_run else Timeline(0.0, tracker.node_indices)
    return Report(
        model=path.name,
        inputs=describe_types(feeds),
        providers=session.get_providers(),
        run_seconds=timeline.run_seconds,
        nodes=tracker.resolve_outcomes(optimization.removed, session.get_assignments(), timeline.kernels, has_run),
        changes=group_changes_by_pass(optimization.changes),
        kernels=timeline.kernels,
        timeline=timeline.spans,
        run_error=run_error,
    )


def _make_names_unique(model: ir.Model) -> bool:
    """Returns whether anything was renamed.

    A profile identifies nodes and values only by name, and the branches of an If often reuse names.
    """
    values = [value for graph in graphs_in(model.graph) for value in values_defined(graph)]
    has_renamed_values = _number_duplicates(values, [value.name for value in values])
    nodes = list(model.graph.all_nodes())
    has_renamed_nodes = _number_duplicates(nodes, list(map(get_node_name, nodes)))
    return has_renamed_values or has_renamed_nodes


def _number_duplicates(targets: Sequence[ir.Node | ir.Value], names: Sequence[str | None]) -> bool:
    """Renames the second of `targets` with a given name to `name (2)`, and so on. Returns whether there was any."""
    original_names = set(names)
    counts = Counter[str]()
    for target, name in zip(targets, names):
        if not name:
            continue
        counts[name] += 1
        if counts[name] == 1:
            continue
        while f"{name} ({counts[name]})" in original_names:
            counts[name] += 1
        target.name = f"{name} ({counts[name]})"
    return any(count > 1 for count in counts.values())
