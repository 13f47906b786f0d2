"""Finds the installed plugins, and holds what they register."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import Any

import pluggy

from tenonrt._formats.format import ModelFormat
from tenonrt._ops.libraries import Library, LibraryFormat, LoadedLibrary, load_library
from tenonrt._ops.operator import Operator, OperatorSet, operators_in
from tenonrt._plugins import hookspecs
from tenonrt._plugins.adapter import get_contract_version, has_function, is_plugin_disabled
from tenonrt._plugins.pass_manager import Pass
from tenonrt._plugins.provider_factory import ProviderFactory, index_factories

_HOOK_PREFIX = "tenonrt_"
_DEFINITION_CLASSES = {
    "providers": ProviderFactory,
    "passes": Pass,
    "operators": Operator,
    "formats": ModelFormat,
    "libraries": LibraryFormat,
}
_HOOK_NAMES = [_HOOK_PREFIX + category for category in _DEFINITION_CLASSES]
_LOG = logging.getLogger("tenonrt")


@dataclass(frozen=True)
class Plugin:
    """An entry point, with the definitions that it registers, or the reason why it failed to load."""

    entry_point: EntryPoint
    providers: Sequence[ProviderFactory] = ()
    passes: Sequence[Pass] = ()
    operators: Sequence[Operator] = ()
    formats: Sequence[ModelFormat] = ()
    libraries: Sequence[LibraryFormat] = ()
    failure: str | None = None
    disabled: bool = False
    """Whether TENONRT_DISABLED_PLUGINS names it, so that it was not imported."""

    def __str__(self) -> str:
        return f"{self.entry_point.name} ({self.entry_point.value})"


class Registry:
    """The definitions of a set of plugins. They load in order of name, and a failure affects only its plugin."""

    def __init__(self, plugins: Iterable[EntryPoint]) -> None:
        ordered = sorted(set(plugins), key=lambda entry_point: (entry_point.name, entry_point.value))
        self.plugins = list(map(_load_plugin, ordered))
        self.failures = {str(plugin): plugin.failure for plugin in self.plugins if plugin.failure}
        for label, failure in self.failures.items():
            _LOG.warning("The plugin %s was not loaded: %s", label, failure)
        for conflict in conflicts(self.plugins):
            _LOG.warning("%s", conflict)
        self.providers = index_factories(factory for plugin in self.plugins for factory in plugin.providers)
        self.passes = [graph_pass for plugin in self.plugins for graph_pass in plugin.passes]
        self.formats = [model_format for plugin in self.plugins for model_format in plugin.formats]
        self.libraries = [library_format for plugin in self.plugins for library_format in plugin.libraries]
        self.operators = OperatorSet({str(plugin): plugin.operators for plugin in self.plugins})

    def load_library(self, library: Library) -> LoadedLibrary:
        return load_library(library, self.libraries, _get_module_operators)


def _get_module_operators(module: ModuleType) -> Sequence[Operator]:
    """Returns the result of the hook if `module` is a plugin, and otherwise its top-level operators."""
    if get_contract_version(module) is None:
        return operators_in(module)
    return _collect_definitions(module)["operators"]


@cache
def get_registry() -> Registry:
    return Registry(entry_points(group="tenonrt"))


def installed_plugins() -> list[Plugin]:
    """Returns every plugin that an installed distribution declares, in order of name, whether it loaded or not."""
    return list(get_registry().plugins)


def conflicts(plugins: Iterable[Plugin]) -> list[str]:
    """Returns a message for each provider, pass or operator that has more than one definition."""
    owners_by_label: dict[str, dict[int, Plugin]] = {}
    for plugin in plugins:
        for label, definition in _label_definitions(plugin):
            owners_by_label.setdefault(label, {})[id(definition)] = plugin
    hint = "Uninstall one of them, or name it in TENONRT_DISABLED_PLUGINS."
    return [
        f"The plugins {' and '.join(map(str, owners.values()))} both define {label}. {hint}"
        for label, owners in owners_by_label.items()
        if len(owners) > 1
    ]


def _label_definitions(plugin: Plugin) -> Iterator[tuple[str, object]]:
    for factory in plugin.providers:
        yield f"the provider {factory.name}", factory
    for graph_pass in plugin.passes:
        yield f"the pass {graph_pass.name}", graph_pass
    for operator in plugin.operators:
        yield f"version {operator.since} of {operator.op_type} of domain {operator.domain!r}", operator


def _load_plugin(entry_point: EntryPoint) -> Plugin:
    if is_plugin_disabled(entry_point.name):
        return Plugin(entry_point, disabled=True)
    try:
        return Plugin(entry_point, **_collect_definitions(entry_point.load()))
    except (Exception, SystemExit) as error:
        return Plugin(entry_point, failure=f"{type(error).__name__}: {error}")


def _collect_definitions(module: ModuleType) -> Mapping[str, Any]:
    """Calls the hooks of `module`, and returns their definitions by category."""
    _validate_contract_version(module)
    manager = pluggy.PluginManager("tenonrt")
    manager.add_hookspecs(hookspecs)
    _validate_hooks(module, manager)
    manager.register(module)
    manager.check_pending()
    hooks = vars(manager.hook)
    return {
        category: _call_hook(hooks[_HOOK_PREFIX + category], expected)
        for category, expected in _DEFINITION_CLASSES.items()
    }


def _validate_contract_version(module: ModuleType) -> None:
    actual = get_contract_version(module)
    expected = hookspecs.CONTRACT_VERSION
    if not isinstance(actual, int):
        raise ValueError(f"it does not say which contract it was written for. Set TENONRT_CONTRACT = {expected} in it")
    if actual != expected:
        outdated = "the plugin" if actual < expected else "tenonrt"
        raise ValueError(f"its TENONRT_CONTRACT is {actual}, but this tenonrt has {expected}. Upgrade {outdated}")


def _validate_hooks(module: ModuleType, manager: pluggy.PluginManager) -> None:
    """pluggy ignores a function without its marker, so the plugin would silently register nothing."""
    for name in dir(module):
        options = manager.parse_hookimpl_opts(module, name)
        if options is None and not (name.startswith(_HOOK_PREFIX) and has_function(module, name)):
            continue
        hook_name = (options and options["specname"]) or name
        if hook_name not in _HOOK_NAMES:
            raise ValueError(f"it has the unknown hook {hook_name!r}. The hooks are {', '.join(_HOOK_NAMES)}")
        if options is None:
            raise ValueError(f"its hook {name} lacks the decorator @tenonrt.plugin.hookimpl")


def _call_hook(hook: pluggy.HookCaller, expected_class: type) -> list[Any]:
    results = hook()
    requirement = f"{hook.name} must return {expected_class.__name__} objects in a list"
    if len(results) < len(hook.get_hookimpls()):  # pluggy drops each None.
        raise TypeError(f"{requirement}, but returned None")
    definitions: list[Any] = []
    for result in results:
        if not isinstance(result, Iterable):
            raise TypeError(f"{requirement}, but returned a single {type(result).__name__}")
        definitions += result
    for definition in definitions:
        if not isinstance(definition, expected_class):
            raise TypeError(f"{requirement}, but returned {definition!r}")
    return definitions
