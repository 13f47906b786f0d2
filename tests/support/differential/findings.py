"""Selects mutants, and reports those that onnxruntime runs and tenonrt refuses or computes differently."""

import random
import warnings
from dataclasses import dataclass

import numpy as np

import tenonrt
from tenonrt_testing import assert_matches
from tenonrt_testing.trials import get_constant_indices
from tenonrt_testing.variants import Variant, generate_variants
from tests.support.differential.mutations import MUTATIONS

MAX_OUTPUT_SIZE = 1 << 16
UNMUTATED = "nothing is mutated"


@dataclass(frozen=True)
class Mutant:
    variant: Variant
    description: str
    expected: list
    """onnxruntime's outputs."""

    def __str__(self):
        return f"{self.variant}, where {self.description}"


def list_findings(sample, oracle, provider, count, seed):
    """Returns a line for each difference on `sample` and on `count` of its mutants.

    A sample that cites the specification against onnxruntime's result is skipped, since its mutants inherit that.
    """
    findings = []
    for mutant in generate_mutants(sample, oracle, count, seed):
        difference = find_difference(mutant, provider)
        if difference and mutant.description == UNMUTATED and sample.reason and not difference.startswith("refused"):
            return []
        if difference:
            findings.append(f"{mutant}: {difference}")
    return findings


def generate_mutants(sample, oracle, count, seed):
    """Yields `sample` itself, and those of `count` random mutants that `oracle` runs. Other samples have no effect."""
    rng = random.Random(f"{seed} {sample}")
    original = _select_variant(sample, oracle, rng)
    if original is None:
        return
    candidates = []
    for mutate in MUTATIONS:
        candidates += _sample_at_most(list(mutate(original)), count, rng)
    for description, variant in [(UNMUTATED, original), *_sample_at_most(candidates, count, rng)]:
        expected = _run_oracle(oracle, variant)
        if expected is not None:
            yield Mutant(variant, description, expected)


def find_difference(mutant, provider):
    """Describes how `provider` differs from onnxruntime on `mutant`. Returns None if they agree."""
    variant = mutant.variant
    rng = random.Random(str(mutant))
    constant_indices = [index for index in get_constant_indices(variant.sample) if variant.inputs[index] is not None]
    constants = rng.choice([[], constant_indices])
    model = variant.build_model(symbolic=rng.choice([False, True]), constants=constants)
    try:
        session = tenonrt.InferenceSession(model.SerializeToString(), providers=[provider])
        with warnings.catch_warnings(action="ignore"):
            outputs = session.run(None, variant.build_feeds(constants))
    except tenonrt.errors.Error as error:
        return f"refused with {type(error).__name__}: {error}"
    try:
        assert_matches(list(map(_view_as_onnxruntime, outputs)), mutant.expected, _get_tolerance(variant))
    except AssertionError as error:
        return str(error)
    return None


def _view_as_onnxruntime(output):
    """onnxruntime returns the bits of an 8-bit float."""
    is_float8 = isinstance(output, np.ndarray) and output.dtype.name.startswith("float8")
    return output.view(np.uint8) if is_float8 else output


def _get_tolerance(variant):
    """A sample's tolerance is for its own dtypes, so float16 inputs get the default."""
    return None if np.dtype(np.float16) in variant.dtypes else variant.sample.tolerance


def _select_variant(sample, oracle, rng):
    """Returns the default dtypes at a random version that `oracle` runs, or None if it runs none."""
    variants_by_opset = {}
    for variant in generate_variants(sample):
        variants_by_opset.setdefault(variant.opset, variant)
    variants = rng.sample(list(variants_by_opset.values()), len(variants_by_opset))
    return next((variant for variant in variants if _run_oracle(oracle, variant) is not None), None)


def _run_oracle(oracle, variant):
    """Symbolic dims and fed operands bypass most of onnx's checks at load, so onnxruntime accepts the most."""
    outputs = oracle.run_model(variant.build_model(symbolic=True), variant.build_feeds())
    if outputs is None or any(getattr(output, "size", 0) > MAX_OUTPUT_SIZE for output in outputs):
        return None
    return outputs


def _sample_at_most(items, count, rng):
    return rng.sample(items, min(count, len(items)))
