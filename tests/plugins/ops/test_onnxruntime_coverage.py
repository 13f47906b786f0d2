"""Every operator of onnxruntime's CPU provider is defined here, or listed with the reason why it is not."""

from onnxruntime.capi._pybind_state import get_all_opkernel_def

from tenonrt.plugin import installed_plugins

_BLOCKED_LAYOUT_OPERATORS = (
    "AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput Upsample"
)
UNSUPPORTED_OPERATORS = {
    **dict.fromkeys(
        [("com.microsoft.nchwc", op_type) for op_type in _BLOCKED_LAYOUT_OPERATORS.split()],
        "Its weights are blocked for the vector width of the processor that saved the model, which the file omits.",
    ),
    ("com.microsoft", "AttnLSTM"): "We know of no converter, optimizer or published model that uses it.",
    ("com.microsoft", "MaxpoolWithMask"): "Its schema says only that it is for internal use, and defines no result.",
}


def get_defined_operators():
    return {(operator.domain, operator.op_type) for plugin in installed_plugins() for operator in plugin.operators}


def get_onnxruntime_operators():
    kernels = [kernel for kernel in get_all_opkernel_def() if kernel.provider == "CPUExecutionProvider"]
    return {(kernel.domain, kernel.op_name) for kernel in kernels}


def test_every_onnxruntime_operator_is_defined_or_listed():
    missing = get_onnxruntime_operators() - get_defined_operators() - UNSUPPORTED_OPERATORS.keys()
    assert not missing, "Define these operators, or add them to UNSUPPORTED_OPERATORS with a reason."


def test_no_listed_operator_is_defined():
    assert not UNSUPPORTED_OPERATORS.keys() & get_defined_operators(), "Remove these from UNSUPPORTED_OPERATORS."


def test_every_listed_operator_is_in_onnxruntime():
    assert not UNSUPPORTED_OPERATORS.keys() - get_onnxruntime_operators(), "Remove these from UNSUPPORTED_OPERATORS."
