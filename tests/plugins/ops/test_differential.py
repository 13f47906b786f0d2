"""Mutates the operator samples, and lists each model that onnxruntime runs and tenonrt refuses or computes differently.

Run one operator with `-m full -k Conv`. `TENONRT_MUTATION_SEED` selects other mutants.
"""

import os
import random
import zlib
from pathlib import Path

import pytest

from tenonrt_testing import Sample, tensor
from tenonrt_testing.samples import get_samples_by_operator
from tenonrt_testing.variants import generate_variants
from tests.support.compiler import CPU, REFERENCE
from tests.support.differential.findings import list_findings
from tests.support.differential.forked_oracle import ForkedOracle
from tests.support.differential.known_differences import KNOWN_DIFFERENCES, is_known_difference

SEED = os.environ.get("TENONRT_MUTATION_SEED", "0")
SAMPLES_BY_OPERATOR = get_samples_by_operator()
QUICK_OPERATORS = [operator for operator in SAMPLES_BY_OPERATOR if zlib.crc32(operator.encode()) % 5 == 0]
MUTANTS_PER_OPERATOR = 70
MIN_MUTANTS_PER_SAMPLE = 6


@pytest.fixture(scope="module")
def oracle():
    with ForkedOracle() as forked_oracle:
        yield forked_oracle


def assert_no_new_differences(samples, oracle, provider, mutant_count):
    findings = [
        finding
        for sample in samples
        for finding in list_findings(sample, oracle, provider, mutant_count, SEED)
        if not is_known_difference(sample.op_type, finding)
    ]
    if findings:
        pytest.fail("\n".join(findings), pytrace=False)


@pytest.mark.parametrize(
    ("provider", "operator"),
    [
        *((REFERENCE, operator) for operator in QUICK_OPERATORS),
        *(pytest.param(CPU, operator, marks=pytest.mark.full) for operator in SAMPLES_BY_OPERATOR),
    ],
)
def test_mutants_of_one_sample_match_onnxruntime(provider, operator, oracle):
    sample = random.Random(SEED + operator).choice(SAMPLES_BY_OPERATOR[operator])
    assert_no_new_differences([sample], oracle, provider, mutant_count=4)


@pytest.mark.full
@pytest.mark.parametrize("operator", SAMPLES_BY_OPERATOR)
def test_mutants_of_all_samples_match_onnxruntime(operator, oracle):
    samples = SAMPLES_BY_OPERATOR[operator]
    mutant_count = max(MUTANTS_PER_OPERATOR // len(samples), MIN_MUTANTS_PER_SAMPLE)
    assert_no_new_differences(samples, oracle, REFERENCE, mutant_count)


def test_refusals_and_different_results_are_reported(oracle):
    findings = list_findings(Sample("ArgMax", tensor(5)).opsets(7, 10), oracle, REFERENCE, count=99, seed=0)
    assert any("x0 has a NaN: the result[0] differs" in finding for finding in findings)
    assert any("x0 has shape []: refused" in finding for finding in findings)
    assert not any(is_known_difference("Relu", finding) for finding in findings)


def test_oracle_is_restarted_after_a_crash(oracle):
    variant = generate_variants(Sample("Neg", [1.5]))[0]
    arguments = variant.build_model(), variant.build_feeds()
    assert oracle.run_model(*arguments) == [-1.5]
    oracle._process.kill()
    assert oracle.run_model(*arguments) is None
    assert oracle.run_model(*arguments) == [-1.5]


@pytest.mark.parametrize("kind", KNOWN_DIFFERENCES)
def test_each_kind_of_difference_is_documented(kind):
    assert kind in (Path(__file__).parents[3] / "docs/migrating.md").read_text()
