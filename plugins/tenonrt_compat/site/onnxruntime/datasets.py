"""Small models with the names and signatures of those that onnxruntime's tutorials load."""

import tempfile
from functools import cache
from pathlib import Path

import onnx

_GRAPHS = {
    "sigmoid.onnx": "sigmoid(float[3, 4, 5] x) => (float[3, 4, 5] y) {y = Sigmoid(x)}",
    "mul_1.onnx": "mul(float[3, 2] X) => (float[3, 2] Y) <float[3, 2] W = {1, 2, 3, 4, 5, 6}> {Y = Mul(X, W)}",
    # scikit-learn's LogisticRegression, fitted to the length and width of the sepals in Fisher's irises.
    "logreg_iris.onnx": """iris(float[3, 2] float_input) => (int64[3] label, seq(map(int64, float)) probabilities) {
        label, scores = ai.onnx.ml.LinearClassifier<
            coefficients = [-2.709, 2.324, 0.613, -1.571, 2.096, -0.753], intercepts = [7.911, 1.847, -9.758],
            classlabels_ints = [0, 1, 2], post_transform = "SOFTMAX"
        >(float_input)
        probabilities = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(scores)
    }""",
}
_get_directory = cache(tempfile.TemporaryDirectory)


@cache
def get_example(name: str) -> str:
    """The path of a model, which lasts as long as the process."""
    if name not in _GRAPHS:
        raise FileNotFoundError(f"There is no example {name!r}. The examples are {list(_GRAPHS)}.")
    path = Path(_get_directory().name, name)
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]> {_GRAPHS[name]}'), path
    )
    return str(path)
