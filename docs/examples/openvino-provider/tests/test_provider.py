import pytest
from openvino_provider import OPERATORS

from tenonrt_testing import provider_checks

# In these OpenVINO turns a NaN into a number. Only a run can see one, so `claim` cannot refuse it.
NAN_IS_LOST = [r"^(Relu|MaxPool)\(extremes", r"^Softmax\(\[\[nan"]


@pytest.mark.parametrize("check", provider_checks("OpenVINOExecutionProvider", OPERATORS, skip=NAN_IS_LOST), ids=str)
def test_provider(check):
    check()
