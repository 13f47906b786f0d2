import numpy as np

from tests.plugins.tools.cli_runner import run_for_json, run_for_lines, write_model


def test_a_valid_model():
    write_model()
    report = run_for_json("inspect model.onnx")
    assert report["inputs"] == [{"name": "x", "type": "tensor(float)", "shape": ["batch", 4]}]
    assert report["operators"] == {"MatMul": 1, "Add": 1, "Identity": 1, "Relu": 1}
    assert [(parameter["name"], parameter["nbytes"]) for parameter in report["parameters"]] == [("w", 48), ("b", 12)]
    expected = {"y tensor(float) [batch, 3]", "4 nodes; 15 parameters in 0.0 MiB", "No problems found."}
    assert expected <= set(run_for_lines("inspect model.onnx"))


def test_every_unknown_operator_is_an_error():
    write_model("g (float[2] x) => (float[2] y) { a = local.First(x)  y = local.Second(a) }")
    problems = run_for_json("inspect model.onnx", 1)["problems"]
    assert {problem["severity"] for problem in problems} == {"error"}
    assert "No installed plugin defines Second of the domain 'local'." in [problem["message"] for problem in problems]


def test_an_invalid_node_is_an_error_and_the_report_is_still_printed():
    write_model("g (float[2] x, int64[2] n) => (float[2] y) { [sum] y = Add(x, n) }")
    lines = run_for_lines("inspect model.onnx", 1)
    assert "n tensor(int64) [2]" in lines
    assert [line.startswith("Error: Add 'sum'") for line in lines if line.startswith("Error")] == [True]


def test_unused_values_nan_and_overridable_initializers_are_warnings():
    model = "g (float[1] x, float[1] unused_input, float[1] w) => (float[1] y) { y = Add(x, w) }"
    write_model(model, w=np.float32([np.nan]), unused_weight=np.float32([1]))
    assert run_for_lines("inspect model.onnx")[-4:] == [
        "Warning: These inputs are unused: 'unused_input'.",
        "Warning: These initializers are unused: 'unused_weight'.",
        "Warning: These initializers contain NaN: 'w'.",
        "Warning: These initializers are inputs too, so no pass folds them: 'w'.",
    ]
