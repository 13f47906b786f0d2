"""Checks that an optional dependency is installed."""

from importlib.util import find_spec


def require_extra(extra: str, module: str) -> None:
    if not find_spec(module):
        message = f"{module} is not installed. In tenonrt's directory, run: pip install '.[{extra}]'"
        raise ModuleNotFoundError(message, name=module)
