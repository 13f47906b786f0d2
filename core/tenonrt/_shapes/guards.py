"""Predicates on symbolic dims, and the guards that record their results.

During planning, a predicate that cannot be proved is evaluated on the size hints, which are the sizes of the current
feeds. Without hints it is assumed true. The result becomes a guard, and the plan serves only runs that satisfy its
guards. Outside planning, as in a pass, there is no `ShapeEnv`, and such a predicate raises `Unknown`.

No guard can use an unbacked symbol. A requirement on one becomes a `SizeCheck`, which generated code evaluates.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from tenonrt._shapes.symbolic import (
    Dim,
    Expr,
    Symbol,
    get_symbols,
    get_unbacked_symbols,
    is_nonnegative,
    maximum,
    minimum,
    substitute,
)
from tenonrt.errors import InvalidArgument, Unknown

_UNKNOWN_PREFIX = "\0"
_MAX_INLINE_SYMBOLS = 8
_LARGE_SIZE = 1 << 16
_unknown_dim_ids = itertools.count()
_SERIAL_NUMBER = r"#\d{9}"  # In the text of an unbacked symbol.


class Condition(NamedTuple):
    """`difference == 0` if `is_equality`, else `difference >= 0`."""

    difference: Expr
    is_equality: bool

    def is_satisfied(self, difference: int) -> bool:
        return difference == 0 if self.is_equality else difference >= 0


class SizeCheck(NamedTuple):
    """A requirement on unbacked symbols. A run in which `violation` is positive is invalid."""

    violation: Dim
    message: str
    """A format string, whose fields are the values of `operands`."""
    operands: tuple[Dim, Dim]
    is_lower_bound: bool


type SizeCheckHandler = Callable[[SizeCheck], bool]
"""Returns whether each run will evaluate the check."""


class ShapeEnv:
    """Records the guards of one plan."""

    def __init__(
        self,
        size_hints: Mapping[Symbol, int],
        has_dynamic_broadcasts: bool = False,
        input_symbols: Iterable[Symbol] = (),
    ) -> None:
        """With `has_dynamic_broadcasts`, guards require that dims broadcast, but do not fix which of them are 1."""
        self.size_hints = dict(size_hints)
        self.derived_symbols: dict[Dim, Symbol] = {}
        """By their definitions, each of which uses only input symbols and earlier derived ones."""
        self._plan_symbols = set(input_symbols)
        self.has_dynamic_broadcasts = has_dynamic_broadcasts
        self.broadcast_operands: dict[Dim, frozenset[Dim]] = {}
        """For the result of each dynamic broadcast, the dims that it combines."""
        self.guards: dict[Condition, bool] = {}
        """Each condition, with the result that the plan relies on."""

    def evaluate_condition(self, condition: Condition) -> bool:
        difference = substitute(condition.difference, self.size_hints)
        result = True if isinstance(difference, Expr) else condition.is_satisfied(difference)
        return self.guards.setdefault(condition, result)

    def derive_symbol(self, dim: Dim) -> Dim:
        """Returns a symbol that each run sets to the value of `dim` before it starts, or `dim` if it cannot."""
        if dim in self.derived_symbols:
            return self.derived_symbols[dim]
        if not get_symbols(dim) <= self._plan_symbols:
            return dim
        symbol = Symbol(f"sum {len(self.derived_symbols)}")
        self.derived_symbols[dim] = symbol
        self._plan_symbols.add(symbol)
        hint = substitute(dim, self.size_hints)
        if isinstance(hint, int):
            self.size_hints[symbol] = hint
        return symbol


_current_shape_env: ContextVar[ShapeEnv | None] = ContextVar("shape_env", default=None)


_undecided_conditions: ContextVar[list[Dim] | None] = ContextVar("undecided_conditions", default=None)


class track_undecided_conditions:
    """A context that lists the conditions on unbacked symbols which raised `Unknown`, even if that was caught.

    Code that is generated for a node with such a condition would be valid for only some values of the symbols.
    """

    def __enter__(self) -> list[Dim]:
        differences: list[Dim] = []
        self._token = _undecided_conditions.set(differences)
        return differences

    def __exit__(self, *exception_info: object) -> None:
        _undecided_conditions.reset(self._token)


_size_check_handler: ContextVar[SizeCheckHandler | None] = ContextVar("size_check_handler", default=None)


class handle_size_checks:
    """A context in which `handler` gets each requirement on unbacked symbols. With None, those stay undecided."""

    def __init__(self, handler: SizeCheckHandler | None) -> None:
        self._handler = handler

    def __enter__(self) -> None:
        self._token = _size_check_handler.set(self._handler)

    def __exit__(self, *exception_info: object) -> None:
        _size_check_handler.reset(self._token)


class use_shape_env:
    """A context in which `shape_env` records guards. With None, no guard may be added."""

    def __init__(self, shape_env: ShapeEnv | None) -> None:
        self._shape_env = shape_env

    def __enter__(self) -> None:
        self._token = _current_shape_env.set(self._shape_env)

    def __exit__(self, *exception_info: object) -> None:
        _current_shape_env.reset(self._token)


def has_shape_env() -> bool:
    return _current_shape_env.get() is not None


def assume_equal(a: Dim, b: Dim) -> bool:
    """Returns `a == b`, adding a guard unless it is provable. Raises `Unknown` if no guard can be added.

    Without size hints the result is True, so phrase the predicate to make that the likely case.
    """
    if a == b:
        return True
    difference = a - b
    if _is_nonzero(difference):
        return False
    canonical_difference = max(difference, -difference, key=str)
    return _add_guard(canonical_difference, is_equality=True)


def assume_at_least(a: Dim, b: Dim) -> bool:
    """Returns `a >= b`, with guards as in `assume_equal`."""
    difference = a - b
    if is_nonnegative(difference):
        return True
    if is_nonnegative(-difference - 1):
        return False
    return _add_guard(difference, is_equality=False)


def require_equal(a: Dim, b: Dim, description: str) -> Dim:
    """Requires `a == b` for the node to be valid, and returns the simpler of the two."""
    if a == b:
        return a
    if _can_check_at_run_time(a - b) and not _is_nonzero(a - b):
        message = _format_description(description) + " must be equal, but are {0} and {1}"
        if _add_size_check(SizeCheck(_absolute(a - b), message, (a, b), is_lower_bound=False)):
            return _select_simpler(a, b)
    try:
        if not assume_equal(a, b):
            raise InvalidArgument(f"{description} must be equal, but are {a} and {b}")
    except Unknown:
        pass
    return _select_simpler(a, b)


def require_at_least(a: Dim, b: Dim, description: str) -> None:
    """Requires `a >= b` for the node to be valid."""
    if _can_check_at_run_time(a - b) and not is_nonnegative(a - b) and not is_nonnegative(b - a - 1):
        message = _format_description(description) + " must be at least {1}, but is {0}"
        if _add_size_check(SizeCheck(b - a, message, (a, b), is_lower_bound=True)):
            return
    try:
        if not assume_at_least(a, b):
            raise InvalidArgument(f"{description} must be at least {b}, but is {a}")
    except Unknown:
        pass


def broadcast_dim(a: Dim, b: Dim) -> Dim | None:
    """Returns the dim that `a` and `b` broadcast to, or None if they are incompatible."""
    if a is b or a == 1 or b == 1:
        return b if a == 1 else a
    if a != b and _defer_broadcast(a, b, [a - b, a - 1, b - 1], "{0} and {1} must be equal or 1"):
        return _make_broadcast_dim(a, b)
    try:
        if _assume_broadcast(a, b):
            return b
        if _assume_broadcast(b, a):
            return a
        if assume_equal(a, b):
            return _select_simpler(a, b)
        if assume_equal(a, 1):
            return b
        return a if assume_equal(b, 1) else None
    except Unknown:
        return next((dim for dim in (a, b) if isinstance(dim, int)), unknown_dim())


def get_broadcast_stride(dim: Dim, target: Dim) -> Dim | None:
    """Returns the index into `dim` per index into `target`, or None if `dim` does not broadcast to `target`.

    It is 1 if they are equal, 0 if `dim` is 1, and symbolic if only a run decides that. It may raise `Unknown`.
    """
    if dim == 1:
        return 0
    if dim == target:
        return 1
    if _defer_broadcast(dim, target, [dim - target, dim - 1], "{0} must be 1 or {1}"):
        return minimum(maximum(dim - 1, 0), 1)
    if _assume_broadcast(dim, target):
        return 0
    if assume_equal(dim, target):
        return 1
    return 0 if assume_equal(dim, 1) else None


def abbreviate_dim(dim: Dim, max_symbol_count: int = _MAX_INLINE_SYMBOLS) -> Dim:
    """Replaces a non-negative `dim` of more than `max_symbol_count` symbols with one derived symbol, where it can.

    A kernel takes that as one argument, and its code does not depend on the definition.
    """
    shape_env = _current_shape_env.get()
    if shape_env is None or len(get_symbols(dim)) <= max_symbol_count:
        return dim
    return shape_env.derive_symbol(dim)


def get_derived_symbols() -> Iterable[Symbol]:
    shape_env = _current_shape_env.get()
    return shape_env.derived_symbols.values() if shape_env else ()


def unknown_dim() -> Symbol:
    """Returns a placeholder that a shape rule uses for a data-dependent dim."""
    return Symbol(f"{_UNKNOWN_PREFIX}{next(_unknown_dim_ids)}")


def is_unknown(dim: Dim) -> bool:
    """Whether `dim` contains a placeholder from `unknown_dim`."""
    if not isinstance(dim, Expr):
        return False
    return any(symbol.name[:1] == _UNKNOWN_PREFIX and symbol.name[1:].isdigit() for symbol in dim.symbols)


def _add_guard(difference: Dim, is_equality: bool) -> bool:
    shape_env = _current_shape_env.get()
    if shape_env is not None and not is_unknown(difference):
        if not get_unbacked_symbols(difference):
            assert isinstance(difference, Expr)
            return shape_env.evaluate_condition(Condition(difference, is_equality))
        undecided_conditions = _undecided_conditions.get()
        if undecided_conditions is not None:
            undecided_conditions.append(difference)
    raise Unknown(f"the size {difference} is known only at run time")


def _can_check_at_run_time(dim: Dim) -> bool:
    if isinstance(dim, int) or _size_check_handler.get() is None or _current_shape_env.get() is None:
        return False
    return bool(get_unbacked_symbols(dim)) and not is_unknown(dim)


def _add_size_check(check: SizeCheck) -> bool:
    handler = _size_check_handler.get()
    return handler is not None and handler(check)


def _format_description(description: str) -> str:
    """Returns `description` as part of a format string."""
    return re.sub(_SERIAL_NUMBER, "", description).replace("{", "{{").replace("}", "}}")


def _defer_broadcast(a: Dim, b: Dim, differences: Sequence[Dim], requirement: str) -> bool:
    """Requires that one of `differences` is 0, if the plan can leave it to each run which one. Returns whether so."""
    shape_env = _current_shape_env.get()
    if shape_env is None or not (shape_env.has_dynamic_broadcasts or get_unbacked_symbols(a, b)):
        return False
    distances = [_absolute(difference) for difference in differences if not _is_nonzero(difference)]
    if not distances or is_unknown(a) or is_unknown(b):
        return False
    violation = _reduce_balanced(minimum, sorted(distances, key=str))
    if not get_unbacked_symbols(violation):
        return assume_equal(violation, 0)
    message = f"the shapes do not broadcast: {requirement}"
    return _add_size_check(SizeCheck(violation, message, (a, b), is_lower_bound=False))


def _assume_broadcast(dim: Dim, target: Dim) -> bool:
    """Assumes `dim == 1` if that is likelier than `dim == target`, as for `len(x[-1:])`. Returns whether so."""
    if dim == target or not _is_one_for_large_sizes(dim) or _is_one_for_large_sizes(target):
        return False
    return not get_unbacked_symbols(dim) and not is_unknown(dim) and assume_equal(dim, 1)


def _is_one_for_large_sizes(dim: Dim) -> bool:
    if isinstance(dim, int | Symbol):
        return dim == 1
    sizes = {symbol: _LARGE_SIZE * index for index, symbol in enumerate(sorted(dim.symbols, key=str), 1)}
    return substitute(dim, sizes) == 1


def _make_broadcast_dim(a: Dim, b: Dim) -> Dim:
    """Returns the largest operand, or 0 if one is 0. Nested broadcasts are flattened, so the size stays linear."""
    for dim in (a, b):
        if _is_nonzero(dim - 1):
            return dim
    shape_env = _current_shape_env.get()
    assert shape_env is not None
    known_operands = shape_env.broadcast_operands
    operands = known_operands.get(a, frozenset([a])) | known_operands.get(b, frozenset([b]))
    ordered = sorted(operands, key=str)
    result = _reduce_balanced(maximum, ordered) * _reduce_balanced(minimum, [1, *ordered])
    known_operands[result] = operands
    return result


def _reduce_balanced(combine: Callable[[Dim, Dim], Dim], dims: Sequence[Dim]) -> Dim:
    if len(dims) == 1:
        return dims[0]
    middle = len(dims) // 2
    return combine(_reduce_balanced(combine, dims[:middle]), _reduce_balanced(combine, dims[middle:]))


def _is_nonzero(dim: Dim) -> bool:
    """Whether `dim != 0` is provable."""
    return is_nonnegative(dim - 1) or is_nonnegative(-dim - 1)


def _absolute(dim: Dim) -> Dim:
    return maximum(dim, -dim)


def _select_simpler(a: Dim, b: Dim) -> Dim:
    """Prefers a constant, then a single symbol, then the shorter expression."""
    return min(a, b, key=lambda dim: (isinstance(dim, Expr), not isinstance(dim, Symbol), len(str(dim))))
