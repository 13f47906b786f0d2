"""Builds a Python function from lines of source."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from tenonrt._shapes.symbolic import Dim, Symbol, floordiv, format_dim


class CodeBlock:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def emit(self, line: str) -> None:
        self.lines.append(line)

    def emit_return_none_if(self, *conditions: str) -> None:
        """Emits a return of None if any of `conditions` is true."""
        self.emit(f"if {' or '.join(conditions)}: return None")

    def wrap_in_try(self, exception_class: str) -> None:
        """Makes the lines so far return None if they raise `exception_class`."""
        self.lines = ["try:", *(f"    {line}" for line in self.lines), f"except {exception_class}: return None"]


class SourceBuilder:
    """The source of a function over `symbols`, which are its local variables `s0`, `s1`, and so on.

    No text from a model enters the source: names and dtypes are passed through `add_constant`.
    """

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self.symbol_names = {symbol: f"s{index}" for index, symbol in enumerate(symbols)}
        self.prologue = CodeBlock()
        """Code that reads only the types, shapes and strides of the arguments."""
        self.body = CodeBlock()
        self._globals: dict[str, Any] = {"floordiv": floordiv}
        self._constant_names: dict[int, str] = {}
        self._hoisted_names: dict[str, str] = {}

    def add_constant(self, value: Any) -> str:
        """Returns the name of a global that holds `value`."""
        name = self._constant_names.setdefault(id(value), f"c{len(self._globals)}")
        self._globals[name] = value
        return name

    def hoist(self, expression: str) -> str:
        """Returns a variable that the prologue sets once to `expression`, whose symbols it must have assigned."""
        if expression not in self._hoisted_names:
            self._hoisted_names[expression] = f"t{len(self._hoisted_names)}"
            self.prologue.emit(f"{self._hoisted_names[expression]} = {expression}")
        return self._hoisted_names[expression]

    def format_dim(self, dim: Dim) -> str:
        return format_dim(dim, self.symbol_names.__getitem__)

    def format_shape(self, shape: Iterable[Dim]) -> str:
        return "(" + "".join(f"{self.format_dim(dim)}, " for dim in shape) + ")"

    def format_sizes(self) -> str:
        """Returns an expression for the dict of symbol values. Consecutive runs with equal values share one dict."""
        symbols = list(self.symbol_names)
        get_sizes = lru_cache(maxsize=1)(lambda *values: dict(zip(symbols, values)))
        return f"{self.add_constant(get_sizes)}({', '.join(self.symbol_names.values())})"

    def build_function(self, name: str, parameters: str) -> Any:
        return self._define_function(name, parameters, [*self.prologue.lines, *self.body.lines])

    def build_closure_factory(self, name: str, parameters: str) -> Any:
        """Returns a function that runs the prologue, and returns the body as a function without parameters."""
        closure = ["def run_body():", *(f"    {line}" for line in self.body.lines)]
        return self._define_function(name, parameters, [*self.prologue.lines, *closure, "return run_body"])

    def _define_function(self, name: str, parameters: str, lines: Sequence[str]) -> Any:
        exec("\n    ".join([f"def {name}({parameters}):", *lines]), self._globals)
        return self._globals.pop(name)  # A function in its own globals would be a reference cycle.
