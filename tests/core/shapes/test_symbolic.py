"""Symbolic dims against plain integers, on seeded random expressions."""

import operator
import random

import pytest

from tenonrt import dims
from tenonrt.dims import Expr, Symbol
from tenonrt.errors import Unknown

A, B, C = Symbol("a"), Symbol("b"), Symbol("c")
INDEX = Symbol("i", extent=A + 1)
SYMBOLS = [A, B, C, INDEX]
INTEGER_EQUIVALENTS = {dims.minimum: min, dims.maximum: max}
OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, dims.minimum, dims.maximum]


def generate_expression(rng, depth):
    """Returns a dim, and a function that computes its value with plain integers."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([*SYMBOLS, rng.randint(-4, 8), rng.randint(1, 4)])
        return leaf, lambda sizes: sizes[leaf] if isinstance(leaf, Expr) else leaf
    operation = rng.choice(OPERATIONS)
    a, compute_a = generate_expression(rng, depth - 1)
    b, compute_b = generate_expression(rng, depth - 1)
    if b == 0:
        return a, compute_a
    return operation(a, b), lambda sizes: INTEGER_EQUIVALENTS.get(operation, operation)(
        compute_a(sizes), compute_b(sizes)
    )


def generate_symbol_values(rng):
    for _ in range(12):
        sizes = {symbol: rng.choice([0, 1, 2, 3, 7, rng.randint(0, 100)]) for symbol in (A, B, C)}
        yield sizes | {INDEX: rng.choice([0, sizes[A], rng.randint(0, sizes[A])])}


def generate_cases(seed):
    """Yields each expression with (symbol values, expected value) samples that avoid division by zero."""
    rng = random.Random(seed)
    for _ in range(250):
        dim, compute = generate_expression(rng, 3)
        samples = []
        for sizes in generate_symbol_values(rng):
            try:
                samples.append((sizes, compute(sizes)))
            except ZeroDivisionError:
                continue
        yield dim, samples


@pytest.mark.parametrize("seed", range(4))
def test_simplification_preserves_the_value(seed):
    for dim, samples in generate_cases(seed):
        evaluate = dims.evaluator([dim])
        for sizes, value in samples:
            assert dims.substitute(dim, sizes) == value, (dim, sizes)
            assert evaluate(sizes) == [value], (dim, sizes)


@pytest.mark.parametrize("seed", range(4, 8))
def test_is_nonnegative_is_sound(seed):
    proved = [
        (dim, samples) for dim, samples in generate_cases(seed) if isinstance(dim, Expr) and dims.is_nonnegative(dim)
    ]
    assert len(proved) > 30
    for dim, samples in proved:
        assert all(value >= 0 for _, value in samples), dim


def test_substituting_an_expression_is_composition():
    for dim, samples in generate_cases(8):
        composed = dims.substitute(dim, {B: 2 * C + 1})
        for sizes, value in samples:
            if sizes[B] == 2 * sizes[C] + 1:
                assert dims.substitute(composed, sizes) == value, (dim, sizes)


def test_the_coefficient_is_the_finite_difference():
    linear = [(dim, samples) for dim, samples in generate_cases(9) if dims.get_coefficient(dim, B) not in (None, 0)]
    assert len(linear) > 10
    for dim, samples in linear:
        coefficient = dims.get_coefficient(dim, B)
        for sizes, value in samples:
            assert dims.substitute(dim, sizes | {B: sizes[B] + 1}) - value == dims.substitute(coefficient, sizes)


@pytest.mark.parametrize("dim", [B * B, B // 2, dims.minimum(B, 3)])
def test_a_nonlinear_dim_has_no_coefficient(dim):
    assert dims.get_coefficient(dim, B) is None


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((A + B) * (A - B), A * A - B * B),
        (A - A + 3, 3),
        (A * B * 12 // (4 * B), 3 * A),
        ((2 * A + 1) // 2, A),
        ((B * (A + 1) + INDEX) * 4 % 4, 0),
        (INDEX // (A + 1), 0),
        (dims.minimum(A, A + 1), A),
        (dims.maximum(A, 0), A),
        (dims.minimum(A, 2**63 - 1), A),
        (dims.minimum(A, B), dims.minimum(B, A)),
    ],
)
def test_equal_dims_have_one_canonical_form(a, b):
    assert (a, hash(a), type(a)) == (b, hash(b), type(b))


def test_a_symbol_has_no_truth_value():
    with pytest.raises(Unknown):
        bool(A)


def test_any_text_can_name_a_symbol():
    symbol = Symbol("a') + (1\n")
    assert dims.evaluator([symbol + A])({symbol: 2, A: 3}) == [5]


def test_an_index_is_below_an_extent_whose_sign_is_unknown():
    extent = (4 * A - 4) // (B - 1)
    assert Symbol("j", extent) // extent == 0


def test_a_proof_with_many_minima_is_abandoned():
    pairs = [(Symbol(f"a{n}"), Symbol(f"b{n}")) for n in range(60)]
    assert not dims.is_nonnegative(2**48 - sum(dims.minimum(a, b) for a, b in pairs))
    assert dims.is_nonnegative(sum(b - dims.minimum(a, b) for a, b in pairs[:6]))
