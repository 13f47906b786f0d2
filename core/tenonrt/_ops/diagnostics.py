"""Explains why an operator's function cannot be traced, and finds misspelled `Namespace` methods in it."""

from __future__ import annotations

import difflib
import dis
import inspect
import traceback
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from tenonrt._ops.namespace import FLOAT_FUNCTIONS, Namespace
from tenonrt._ops.numpy_namespace import NumpyNamespace
from tenonrt.errors import Error, Fail, Unknown

_DIM_CLASS_NAMES = ("Symbol", "Expr")
_FEATURE_TESTS = frozenset(["hasattr", "isinstance"])


def find_source_location(function: Callable[..., Any], error: BaseException | None = None) -> str:
    """Returns `file:line` of the innermost frame of `error` in the file of `function`, or else of `function` itself."""
    code = _get_code(function)
    if code is None:
        return repr(function)
    frames = traceback.walk_tb(error.__traceback__) if error else ()
    lines = [line for frame, line in frames if frame.f_code.co_filename == code.co_filename]
    return f"{code.co_filename}:{lines[-1] if lines else code.co_firstlineno}"


def describe_trace_error(error: Exception) -> str:
    """Returns the cause of an `error` that a function raised during tracing, as a clause about its node."""
    if isinstance(error, Unknown):
        return str(error)
    cause = f"its function cannot be traced ({type(error).__name__}: {error})"
    if not isinstance(error, Error) and any(name in str(error) for name in _DIM_CLASS_NAMES):
        cause += "; convert a symbolic dim with xp.constant(dim, dtype) first"
    return cause


def check_attribute_error(function: Callable[..., Any], error: Exception) -> None:
    """Raises `Fail` if `error` shows that `function` used an attribute that it cannot use at run time either."""
    if not isinstance(error, AttributeError) or not isinstance(error.obj, Namespace):
        return
    if error.name and not hasattr(NumpyNamespace, error.name):
        raise _make_missing_method_error(error.name, find_source_location(function, error)) from None


@lru_cache(4096)
def check_namespace_attributes(function: Callable[..., Any]) -> None:
    """Raises `Fail` if `function` reads an attribute of its first parameter that the NumPy namespace lacks.

    This reads the bytecode, since a function that is impure or has a shape rule may not be called until a run.
    """
    if not inspect.isfunction(function) or not function.__code__.co_argcount:
        return
    code = function.__code__
    for name, line in _find_attribute_reads(code, code.co_varnames[0]):
        if not hasattr(NumpyNamespace, name):
            raise _make_missing_method_error(name, f"{code.co_filename}:{line}")


def _find_attribute_reads(code: CodeType, variable: str) -> Iterator[tuple[str, int | None]]:
    """Yields the name and line of each `variable.name`, unless `code` may rebind `variable` or test its class."""
    if not _FEATURE_TESTS.isdisjoint(code.co_names):
        return
    reads = []
    is_top_of_stack = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":
            continue
        if variable in _get_stored_variables(instruction):
            return
        if is_top_of_stack and instruction.opname == "LOAD_ATTR":
            reads.append((instruction.argval, instruction.positions.lineno if instruction.positions else None))
        is_variable_load = "LOAD_FAST" in instruction.opname or instruction.opname == "LOAD_DEREF"
        is_top_of_stack = is_variable_load and _get_variables(instruction)[-1] == variable
    yield from reads
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and variable in constant.co_freevars:
            yield from _find_attribute_reads(constant, variable)


def _get_variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """A superinstruction, such as STORE_FAST_LOAD_FAST, has two."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _get_stored_variables(instruction: dis.Instruction) -> tuple[str, ...]:
    store_count = instruction.opname.count("STORE_FAST") + instruction.opname.count("STORE_DEREF")
    return _get_variables(instruction)[:store_count]


def _make_missing_method_error(name: str, location: str) -> Fail:
    spellings = {function: f'xp.map("{function}", x)' for function in FLOAT_FUNCTIONS}
    spellings |= {method: f"xp.{method}" for method in vars(Namespace) if not method.startswith("_")}
    close_names = [name] if name in spellings else difflib.get_close_matches(name, sorted(spellings))
    message = f"its function uses xp.{name} at {location}, but Namespace has no such method."
    if close_names:
        message += f" Did you mean {' or '.join(spellings[close_name] for close_name in close_names)}?"
    return Fail(f"{message} docs/namespace.md lists the methods, and xp.library has the rest of NumPy, uncompiled.")


def _get_code(function: Callable[..., Any]) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)
