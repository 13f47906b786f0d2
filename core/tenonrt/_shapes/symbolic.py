"""Symbolic dims: integer polynomials over symbols, floor divisions, minima and maxima, in a canonical form.

A `Dim` is a plain `int` whenever it is constant. `==` is structural: equal forms have equal values, but different forms
may have equal values too. `tenonrt._shapes.guards` compares values.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache

from tenonrt.errors import Unknown

type Dim = int | Expr
type Monomial = tuple[Atom, ...]

_NO_SYMBOLS: frozenset[Symbol] = frozenset()
_INFINITE_SIZE = 1 << 62  # No dim reaches it. Slice uses such constants for "to the end".
_MAX_INFIX_TERMS = 200  # Python's compiler recurses once for each plus sign.
_MAX_PROOF_BRANCHES = 6  # The minima in one proof, each of which doubles its cost.
_memoize = lru_cache(4096, typed=True)  # A graph has few distinct dims, and repeats the same operations on them.


class Atom(str):
    """A factor that is not itself a polynomial. It is its own canonical text, so it hashes and sorts natively."""

    op: str  # "symbol", "floordiv", "min" or "max"
    args: tuple[Dim, ...]
    symbols: frozenset[Symbol]
    is_nonnegative: bool
    upper_bounds: tuple[Dim, ...]  # inclusive
    symbol: Symbol  # only when `op` is "symbol"


class Expr:
    """A dim that is known only at run time: a sum of monomials with integer coefficients."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return _NO_SYMBOLS.union(*[atom.symbols for monomial in self.terms for atom in monomial])

    @cached_property
    def _coefficients(self) -> dict[Symbol, Dim | None]:
        """The coefficient of each symbol, or None where the expression is not linear in it."""
        cofactors: dict[Symbol, dict[Monomial, int]] = {}
        nonlinear_symbols: set[Symbol] = set()
        for monomial, coefficient in self.terms.items():
            for index, atom in enumerate(monomial):
                if atom.op != "symbol" or monomial.count(atom) > 1:
                    nonlinear_symbols |= atom.symbols
                else:
                    cofactors.setdefault(atom.symbol, {})[monomial[:index] + monomial[index + 1 :]] = coefficient
        coefficients = {symbol: _make_polynomial(terms) for symbol, terms in cofactors.items()}
        return coefficients | dict.fromkeys(nonlinear_symbols)

    @cached_property
    def complexity(self) -> tuple[int, int]:
        """The number of factors in the expression tree, and its depth. Each 64 bits of a coefficient count as one."""
        atoms = [atom for monomial in self.terms for atom in monomial]
        nested = [arg.complexity for atom in atoms for arg in atom.args if isinstance(arg, Expr)]
        coefficient_words = sum(coefficient.bit_length() // 64 for coefficient in self.terms.values())
        factor_count = len(atoms) + coefficient_words + sum(nested_count for nested_count, _ in nested)
        depth = max((nested_depth + 1 for _, nested_depth in nested), default=0)
        return factor_count, depth

    @cached_property
    def _text(self) -> str:
        return _format_polynomial(self, str)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr):
            return self is other or self.terms == other.terms
        if type(other) is not int and getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented  # A traced array compares elementwise, as NumPy's would with an int.
        return False

    def __bool__(self) -> bool:
        raise Unknown(f"the size {self} is known only at run time")

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int:
            return _add(self, other) if other else self
        return _add(self, other) if isinstance(other, _DIM_TYPES) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int:
            if other == 1:
                return self
            return _multiply(self, other) if other else 0
        return _multiply(self, other) if isinstance(other, _DIM_TYPES) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


class Symbol(Expr):
    """A named non-negative dim, which may be 0 or 1. With an `extent` it is a loop index in `range(extent)`."""

    def __init__(self, name: str, extent: Dim | None = None) -> None:
        self.name = name
        self.extent = extent
        atom = Atom(repr(name) if extent is None else f"{name!r}<({extent})")
        super().__init__({(atom,): 1})
        self.symbols = frozenset([self])
        atom.op = "symbol"
        atom.args = ()
        atom.symbol = self
        atom.symbols = self.symbols
        atom.is_nonnegative = True
        atom.upper_bounds = () if extent is None else (extent - 1,)


class UnbackedSymbol(Symbol):
    """A dim that a step of the run computes from data, so that no guard can use it. It equals no other symbol.

    Proofs rely on `upper_bound`, which is inclusive and must not be negative.
    """

    _serial_numbers = itertools.count()

    def __init__(self, name: str, upper_bound: Dim | None = None) -> None:
        super().__init__(f"{name}#{next(self._serial_numbers):09}")
        self.name = name
        (((atom,), _),) = self.terms.items()
        atom.upper_bounds = () if upper_bound is None else (upper_bound,)


_DIM_TYPES = int, Expr


def get_terms(dim: Dim) -> Mapping[Monomial, int]:
    """Returns the coefficient of each monomial. The constant term has the empty monomial."""
    return dim.terms if isinstance(dim, Expr) else {(): dim}


def get_symbols(*dims: Dim) -> frozenset[Symbol]:
    symbol_sets = [dim.symbols for dim in dims if isinstance(dim, Expr)]
    return symbol_sets[0] if len(symbol_sets) == 1 else _NO_SYMBOLS.union(*symbol_sets)


def get_unbacked_symbols(*dims: Dim) -> frozenset[Symbol]:
    return frozenset([symbol for symbol in get_symbols(*dims) if isinstance(symbol, UnbackedSymbol)])


def get_coefficient(dim: Dim, symbol: Symbol) -> Dim | None:
    """Returns the coefficient of `symbol` in `dim`, or None if `dim` is not linear in `symbol`."""
    return dim._coefficients.get(symbol, 0) if isinstance(dim, Expr) else 0


def total(dims: Iterable[Dim]) -> Dim:
    """Returns the sum of `dims`, in time linear in their terms."""
    terms: dict[Monomial, int] = {(): 0}
    for dim in dims:
        if isinstance(dim, Expr):
            for monomial, coefficient in dim.terms.items():
                terms[monomial] = terms.get(monomial, 0) + coefficient
        else:
            terms[()] += dim
    return _make_polynomial(terms)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def floordiv(dividend: Dim, divisor: Dim) -> Dim:
    """Floor division. A divisor of 0 gives 0: it occurs only in the index arithmetic of empty tensors."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor else 0
    return _divide(dividend, divisor)


def ceil_div(dividend: Dim, divisor: Dim) -> Dim:
    return (dividend + divisor - 1) // divisor


def minimum(a: Dim, b: Dim) -> Dim:
    return _make_extremum("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return _make_extremum("max", a, b)


def is_nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` is provable. False means only that no proof was found."""
    return dim >= 0 if isinstance(dim, int) else _prove_nonnegative(dim)


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if isinstance(dim, int):
        return dim
    pairs = [(symbol, values[symbol]) for symbol in dim.symbols if symbol in values]
    return _substitute_symbols(dim, *pairs) if pairs else dim


def format_dim(dim: Dim, get_name: Callable[[Symbol], str]) -> str:
    """Formats `dim` as a Python expression whose text depends only on the names that `get_name` returns."""

    def format_atom(atom: Atom) -> str:
        if atom.op == "symbol":
            return get_name(atom.symbol)
        return f"{atom.op}({', '.join(format_dim(arg, get_name) for arg in atom.args)})"

    return _format_polynomial(dim, format_atom)


def evaluator(dims: Iterable[Dim]) -> Callable[[Mapping[Symbol, int]], Sequence[int]]:
    """Compiles a function from the symbols' values to those of `dims`.

    A symbol's name comes from the model, so it never appears in the generated source.
    """
    dims = list(dims)
    variables = {symbol: f"s{index}" for index, symbol in enumerate(get_symbols(*dims))}
    statements = [f"{variable} = sizes[key_{variable}]" for variable in variables.values()]
    statements.append(f"return [{', '.join(format_dim(dim, variables.__getitem__) for dim in dims)}]")
    generated_globals: dict[str, object] = {f"key_{variable}": symbol for symbol, variable in variables.items()}
    generated_globals["floordiv"] = floordiv
    exec("def evaluate(sizes): " + "; ".join(statements), generated_globals)
    return generated_globals["evaluate"]  # type: ignore[return-value]


def _format_polynomial(dim: Dim, format_atom: Callable[[Atom], str]) -> str:
    terms = []
    for monomial, coefficient in get_terms(dim).items():
        factors = sorted(map(format_atom, monomial))
        if coefficient != 1 or not factors:
            factors.insert(0, str(coefficient))
        terms.append("*".join(factors))
    terms.sort()
    return " + ".join(terms) if len(terms) < _MAX_INFIX_TERMS else f"sum([{', '.join(terms)}])"


def _make_polynomial(terms: dict[Monomial, int]) -> Dim:
    """Returns the canonical form: no zero terms, an `int` for a constant, and the `Symbol` itself for one symbol."""
    if 0 in terms.values():
        terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if len(terms) != 1:
        return Expr(terms) if terms else 0
    ((monomial, coefficient),) = terms.items()
    if not monomial:
        return coefficient
    is_symbol = coefficient == 1 and len(monomial) == 1 and monomial[0].op == "symbol"
    return monomial[0].symbol if is_symbol else Expr(terms)


def _make_call(op: str, args: tuple[Dim, ...], nonnegative: bool, upper_bounds: tuple[Dim, ...] = ()) -> Expr:
    atom = Atom(f"{op}{args}")
    atom.op = op
    atom.args = args
    atom.symbols = get_symbols(*args)
    atom.is_nonnegative = nonnegative
    atom.upper_bounds = upper_bounds
    return Expr({(atom,): 1})


@_memoize
def _add(a: Expr, b: Dim) -> Dim:
    return total((a, b))


@_memoize
def _multiply(a: Expr, b: Dim) -> Dim:
    terms: dict[Monomial, int] = {}
    for right, right_coefficient in get_terms(b).items():
        for left, left_coefficient in a.terms.items():
            monomial = tuple(sorted(left + right)) if right else left
            terms[monomial] = terms.get(monomial, 0) + left_coefficient * right_coefficient
    return _make_polynomial(terms)


@_memoize
def _prove_nonnegative(dim: Expr) -> bool:
    """Replaces each subtracted atom with one of its upper bounds, until no term is negative."""
    subtracted = [atom for monomial, coefficient in dim.terms.items() if coefficient < 0 for atom in monomial]
    branching_atoms = [atom for atom in subtracted if len(atom.upper_bounds) > 1]
    if len(branching_atoms) > _MAX_PROOF_BRANCHES:
        return False
    unknown_sign = {monomial for monomial in dim.terms if not all(atom.is_nonnegative for atom in monomial)}
    for monomial, coefficient in dim.terms.items():
        for index, atom in enumerate(monomial):
            if coefficient < 0 and atom.upper_bounds and monomial not in unknown_sign:
                cofactor = _make_polynomial({monomial[:index] + monomial[index + 1 :]: coefficient})
                other_terms = dim - Expr({monomial: coefficient})
                return any(is_nonnegative(other_terms + cofactor * bound) for bound in atom.upper_bounds)
    return not unknown_sign and all(coefficient > 0 for coefficient in dim.terms.values())


@_memoize
def _substitute_symbols(dim: Expr, *pairs: tuple[Symbol, Dim]) -> Dim:
    values = dict(pairs)
    terms = []
    for monomial, coefficient in dim.terms.items():
        factors = [_substitute_atom(atom, values) for atom in monomial]
        terms.append(product([coefficient, *factors]))
    return total(terms)


def _substitute_atom(atom: Atom, values: Mapping[Symbol, Dim]) -> Dim:
    if atom.op == "symbol":
        return values.get(atom.symbol, atom.symbol)
    a, b = (substitute(arg, values) for arg in atom.args)
    return floordiv(a, b) if atom.op == "floordiv" else _make_extremum(atom.op, a, b)


@_memoize
def _make_extremum(op: str, a: Dim, b: Dim) -> Dim:
    for low, high in ((a, b), (b, a)):
        if _is_ordered(low, high):
            return low if op == "min" else high
    args = tuple(sorted((a, b), key=str))
    if op == "min":
        return _make_call(op, args, all(map(is_nonnegative, args)), upper_bounds=args)
    return _make_call(op, args, any(map(is_nonnegative, args)))


def _is_ordered(low: Dim, high: Dim) -> bool:
    """Whether `low <= high` is provable."""
    if isinstance(low, Expr) and isinstance(high, int) and high >= _INFINITE_SIZE:
        return True
    if isinstance(high, Expr) and isinstance(low, int) and low <= -_INFINITE_SIZE:
        return True
    return is_nonnegative(high - low)


@_memoize
def _divide(dividend: Dim, divisor: Dim) -> Dim:
    if divisor == 0 or dividend == 0:
        return 0
    if isinstance(divisor, int) and divisor < 0:
        return floordiv(-dividend, -divisor)
    if dividend == divisor:
        return 1
    quotient, remainder = _divide_terms(dividend, divisor)
    if remainder == 0 or _is_in_range(remainder, divisor):
        return quotient
    if isinstance(divisor, int):
        common_factor = math.gcd(divisor, *get_terms(remainder).values())
        if common_factor > 1:
            return quotient + floordiv(remainder // common_factor, divisor // common_factor)
    nonnegative = is_nonnegative(remainder) and is_nonnegative(divisor)
    simplified = _simplify_division(remainder, divisor) if nonnegative else None
    if simplified is not None:
        return quotient + simplified
    return quotient + _make_call("floordiv", (remainder, divisor), nonnegative)


def _is_in_range(dim: Dim, stop: Dim) -> bool:
    """Whether `0 <= dim < stop` is provable."""
    return is_nonnegative(dim) and is_nonnegative(stop - 1 - dim)


def _simplify_division(dividend: Dim, divisor: Dim) -> Dim | None:
    """Applies one of two rules to non-negative operands, or returns None.

    `(a // b) // c` is `a // (b * c)`. `(high * stride + low) // (stride * c)` is `high // c` if `0 <= low < stride`.
    """
    match list(get_terms(dividend).items()):
        case [((Atom(op="floordiv", is_nonnegative=True, args=(inner_dividend, inner_divisor)),), 1)]:
            return floordiv(inner_dividend, inner_divisor * divisor)
    for monomial, coefficient in get_terms(dividend).items():
        size_factors = tuple(atom for atom in monomial if atom.op != "symbol" or atom.symbol.extent is None)
        stride = _make_polynomial({size_factors: coefficient})
        if coefficient <= 0 or stride == 1:
            continue
        reduced_divisor, divisor_remainder = _divide_terms(divisor, stride)
        if divisor_remainder != 0:
            continue
        high, low = _divide_terms(dividend, stride)
        if low != 0 and _is_in_range(low, stride):
            return floordiv(high, reduced_divisor)
    return None


def _divide_terms(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Divides the terms of `dividend` that are multiples of a one-term `divisor`. Returns quotient and remainder."""
    if len(get_terms(divisor)) > 1:
        return 0, dividend
    ((factors, scale),) = get_terms(divisor).items()
    quotient: dict[Monomial, int] = {}
    remainder: dict[Monomial, int] = {}
    for monomial, coefficient in get_terms(dividend).items():
        if not monomial and not factors:
            quotient[()], remainder[()] = divmod(coefficient, scale)
        elif coefficient % scale == 0 and all(monomial.count(atom) >= factors.count(atom) for atom in factors):
            cofactors = list(monomial)
            for atom in factors:
                cofactors.remove(atom)
            quotient[tuple(cofactors)] = coefficient // scale
        else:
            remainder[monomial] = coefficient
    return _make_polynomial(quotient), _make_polynomial(remainder)
