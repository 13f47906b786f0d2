"""Each check of the test library can fail."""

from dataclasses import replace

import numpy as np
import pytest

from tenonrt._plugins import registry
from tenonrt.plugin import TensorType, Unknown, assume_at_least
from tenonrt_testing import Sample, assert_matches, check_trials, extremes, node_cases, tensor, trials_of
from tenonrt_testing.node_cases import REFERENCE, collect_failures
from tenonrt_testing.variants import generate_variants

ONE = np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (ONE * 1.001, ONE),
        (ONE * np.nan, ONE),
        (ONE * np.inf, ONE * -np.inf),
        (ONE.astype(np.float64), ONE),
        (ONE[:1], ONE),
        (ONE[0], ONE[0]),
        (np.array(2**62 + 1), np.array(2**62)),
        (np.array(["a"], object), np.array(["b"])),
        ([ONE], [ONE, ONE]),
        ({1: 0.5}, {1: 0.6}),
        ({1: 0.5}, {2: 0.5}),
        (ONE, None),
    ],
)
def test_different_results_do_not_match(actual, expected):
    with pytest.raises(AssertionError):
        assert_matches(actual, expected)


def test_a_sample_covers_every_dtype_at_the_newest_version_and_each_older_version():
    variants = [(variant.opset, variant.dtypes[0].name) for variant in generate_variants(Sample("Relu", tensor(2)))]
    assert {dtype for opset, dtype in variants if opset == 14} == {
        *("float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64")
    }
    assert variants[-2:] == [(13, "float32"), (7, "float32")]


def test_a_literal_skips_the_dtypes_that_cannot_hold_it():
    names = {variant.dtypes[0].name for variant in generate_variants(Sample("Abs", [-40000]))}
    assert names == {"float16", "bfloat16", "float32", "float64", "int32", "int64"}


def test_a_sample_that_fits_no_version_is_an_error():
    with pytest.raises(ValueError, match="No version"):
        trials_of([Sample("Relu", tensor(2), alpha=1.0)])


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (Sample("Neg", [1]).gives([1], because="a wrong reading"), "differs in 1 of 1"),
        (Sample("Neg", [1]).refused("anything"), "must be refused"),
        (Sample("Add", tensor(2), tensor(3)).refused("another message"), "do not broadcast"),
        (Sample("ReduceMean", extremes(12, 1), [1]).over("int64"), "oracles differ"),
        (Sample("Softsign", tensor()).over("float64"), "no oracle"),
    ],
)
def test_a_bad_sample_fails(sample, message):
    with pytest.raises(AssertionError, match=message):
        check_trials(trials_of([sample]), REFERENCE)


def test_a_shape_rule_that_is_wrong_only_where_nothing_may_be_assumed_is_caught(monkeypatch):
    def rule(x):
        try:
            return TensorType(x.dtype, [x.size if assume_at_least(x.size, 1) else 0])
        except Unknown:
            return TensorType(x.dtype, [x.size + 1])

    operators = registry.get_registry().operators
    wrong = replace(operators.find_operator("", "Neg", 13), shape=rule)
    monkeypatch.setattr(operators, "find_operator", lambda *key: wrong)
    with pytest.raises(AssertionError, match="the shape rule gave"):
        check_trials(trials_of([Sample("Neg", tensor(2))]), REFERENCE)


def test_a_node_case_with_other_outputs_fails():
    case = next(case for case in node_cases() if case.name == "test_neg")
    wrong = replace(case, name="wrong", data_sets=[(inputs, inputs) for inputs, _ in case.data_sets])
    assert list(collect_failures([case, wrong], REFERENCE)) == ["wrong"]
