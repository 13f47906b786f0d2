"""`tenonrt new`: creates a plugin package from the templates."""

import importlib.util
import keyword
import re
from importlib.resources import files
from pathlib import Path
from string import Template

from tenonrt.plugin import CONTRACT_VERSION
from tenonrt_tools.sessions import find_provider

_SEPARATOR = "[-_.]"
_FIELDS_BY_PLUGIN_TYPE = {
    "provider": {"description": "An execution provider for tenonrt", "guide": "writing-providers.md"},
    "operators": {"description": "Operators for tenonrt", "guide": "writing-operators.md"},
    "pass": {"description": "A pass for tenonrt", "guide": "writing-passes.md"},
}


def create_package(plugin_type: str, name: str, parent_directory: Path) -> Path:
    """Returns the new directory. Raises `ValueError` if `name` is invalid, and never overwrites a file."""
    _validate_name(plugin_type, name)
    module = _to_module_name(name)
    fields = {"name": name, "module": module, "title": _to_pascal_case(name), **_FIELDS_BY_PLUGIN_TYPE[plugin_type]}
    template_names = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"src/{module}/__init__.py": f"{plugin_type}/plugin.py",
        f"tests/test_{plugin_type}.py": f"{plugin_type}/tests.py",
    }
    directory = parent_directory / name
    directory.mkdir(parents=True)
    for relative_path, template_name in template_names.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_read_template(template_name).substitute(fields, contract=CONTRACT_VERSION), encoding="utf-8")
    return directory


def _validate_name(plugin_type: str, name: str) -> None:
    if not re.fullmatch(f"[A-Za-z][A-Za-z0-9]*({_SEPARATOR}[A-Za-z0-9]+)*", name):
        raise ValueError(f"{name!r} must start with a letter, and be letters and digits joined by '-', '_' or '.'.")
    module = _to_module_name(name)
    if keyword.iskeyword(module) or importlib.util.find_spec(module):
        raise ValueError(f"{module!r} is a keyword or an existing module. Try 'my-{name}'.")
    if plugin_type == "provider":
        existing_provider = find_provider(name)
        if existing_provider:
            raise ValueError(f"--provider {name} already selects {existing_provider}. Try 'my-{name}'.")


def _to_module_name(name: str) -> str:
    return re.sub(_SEPARATOR, "_", name).lower()


def _to_pascal_case(name: str) -> str:
    """Keeps existing capitals, so `acme-NPU` becomes `AcmeNPU`."""
    return "".join(word[0].upper() + word[1:] for word in re.split(_SEPARATOR, name))


def _read_template(name: str) -> Template:
    return Template(files("tenonrt_tools").joinpath(f"templates/{name}.template").read_text(encoding="utf-8"))
