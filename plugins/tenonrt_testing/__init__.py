"""Conformance tests for any provider, pass or operator: ONNX's node cases, samples and the plugin contract."""

from tenonrt_testing.checks import Check
from tenonrt_testing.comparison import Tolerance, assert_matches
from tenonrt_testing.node_cases import NodeCase, check_node_case, node_cases, without_fallback
from tenonrt_testing.operands import extremes, literal, sequence, tensor
from tenonrt_testing.pass_suite import pass_checks
from tenonrt_testing.provider_suite import provider_checks
from tenonrt_testing.sample import Sample
from tenonrt_testing.trials import Trial, check_trials, trials_of

__all__ = [
    "Check",
    "NodeCase",
    "Sample",
    "Tolerance",
    "Trial",
    "assert_matches",
    "check_node_case",
    "check_trials",
    "extremes",
    "literal",
    "node_cases",
    "pass_checks",
    "provider_checks",
    "sequence",
    "tensor",
    "trials_of",
    "without_fallback",
]
