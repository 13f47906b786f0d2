"""`tenonrt plugins`: the installed plugins, their distributions, and their load errors and conflicts."""

import logging
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table

from tenonrt import SessionOptions
from tenonrt.plugin import CONTRACT_VERSION, Plugin, ProviderFactory, ProviderSettings, conflicts, installed_plugins
from tenonrt_tools.model_queries import format_operator_name

_logger = logging.getLogger("tenonrt")
_MAX_LISTED_NAMES = 4


def describe_plugins() -> dict[str, Any]:
    """Instantiates each provider, which is the only test of whether it works on this machine."""
    previous_level = _logger.level
    _logger.setLevel(logging.ERROR)  # The report already contains all of the registry's warnings.
    try:
        plugins = installed_plugins()
    finally:
        _logger.setLevel(previous_level)
    return {
        "contract": CONTRACT_VERSION,
        "plugins": list(map(_describe_plugin, plugins)),
        "conflicts": conflicts(plugins),
    }


def _describe_plugin(plugin: Plugin) -> dict[str, Any]:
    entry_point = plugin.entry_point
    return {
        "name": entry_point.name,
        "module": entry_point.value,
        "distribution": entry_point.dist and entry_point.dist.name,
        "version": entry_point.dist and entry_point.dist.version,
        "status": _get_status(plugin),
        "failure": plugin.failure,
        "providers": [
            {"name": factory.name, "unavailable": _find_unavailable_reason(factory)} for factory in plugin.providers
        ],
        "passes": [graph_pass.name for graph_pass in plugin.passes],
        "operators": sorted({format_operator_name(operator.domain, operator.op_type) for operator in plugin.operators}),
        "formats": [model_format.name for model_format in plugin.formats],
        "libraries": [library.name for library in plugin.libraries],
    }


def _get_status(plugin: Plugin) -> str:
    if plugin.disabled:
        return "disabled"
    return "failed" if plugin.failure else "loaded"


def _find_unavailable_reason(factory: ProviderFactory) -> str | None:
    try:
        factory.start(ProviderSettings({}, SessionOptions(), _logger))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None if factory.is_available() else "it can be instantiated, but is_available() returns False"


def print_report(report: dict[str, Any]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in ("plugin", "distribution", "status", "registers"):
        table.add_column(heading, overflow="fold")
    problems: list[str] = []
    for plugin in report["plugins"]:
        distribution = f"{plugin['distribution']} {plugin['version']}"
        table.add_row(plugin["name"], distribution, plugin["status"], "\n".join(_format_registrations(plugin)))
        problems += _format_problems(plugin)
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    for problem in [*problems, *report["conflicts"]]:
        console.print(f"\n{problem}", soft_wrap=True)


def _format_registrations(plugin: dict[str, Any]) -> Iterator[str]:
    for provider in plugin["providers"]:
        yield f"{provider['name']} (unavailable)" if provider["unavailable"] else provider["name"]
    for category in ("passes", "operators", "formats", "libraries"):
        names = plugin[category]
        if len(names) > _MAX_LISTED_NAMES:
            yield f"{len(names)} {category}"
        elif names:
            yield f"{category}: {', '.join(names)}"


def _format_problems(plugin: dict[str, Any]) -> Iterator[str]:
    if plugin["failure"]:
        yield f"{plugin['name']} ({plugin['module']}) was not loaded: {plugin['failure']}"
    for provider in plugin["providers"]:
        if provider["unavailable"]:
            yield f"{provider['name']} is unavailable: {provider['unavailable']}"
