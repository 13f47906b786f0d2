"""The providers that ship keep the contract that we hold others to."""

import pytest

from tenonrt_testing import provider_checks

QUICK = ("Gemm-contract", "Gather-contract", "graph-0", "release")
OPERATORS = ["Add", "Concat", "Conv", "Dropout", "Gather", "Gemm", "LSTM", "NonZero", "Softmax", "SplitToSequence"]
IN_PLACE = ["TensorScatter"]


def list_checks(provider, operators):
    return [
        pytest.param(check, id=f"{provider}-{check}", marks=() if check.name in QUICK else pytest.mark.full)
        for check in provider_checks(provider, operators)
        if not check.name.endswith(("samples", "node-cases"))  # tests/plugins/ops runs those.
    ]


@pytest.mark.parametrize(
    "check",
    [
        *list_checks("ReferenceExecutionProvider", OPERATORS + IN_PLACE),
        *list_checks("CPUExecutionProvider", set(OPERATORS) - {"Dropout", "SplitToSequence"}),
    ],
)
def test_contract(check):
    check()
