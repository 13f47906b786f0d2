"""Linear models and support vector machines."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, tensor
from tenonrt_testing.float_outputs import expect_float32_result

KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
X = tensor(9, 4)
ONLY_ONNXRUNTIME = "the attributes define this, and the reference leaves it out or gets it wrong"
TRANSFORM_APPLIES = "post_transform is 'the transform to apply to the scores', however many there are"


def make_floats(count: int, low: float = -1, high: float = 1) -> list[float]:
    return np.random.default_rng(count).uniform(low, high, count).tolist()


def make_linear_sample(op_suffix: str, x: Any, rows: int, **attributes: Any) -> Sample:
    return Sample(
        f"ai.onnx.ml::Linear{op_suffix}",
        x,
        **{"coefficients": make_floats(4 * rows), "intercepts": make_floats(rows)} | attributes,
    )


def make_svr_sample(x: Any, kernel: str, **changes: Any) -> Sample:
    attributes = {"n_supports": 5, "support_vectors": make_floats(20), "coefficients": make_floats(5), "rho": [0.25]}
    attributes |= {"kernel_type": kernel, "kernel_params": [0.25, 0.5, 3.0]}
    return Sample("ai.onnx.ml::SVMRegressor", x, **attributes | changes)


def make_svc_sample(x: Any, kernel: str, counts: list[int], probabilities: bool = False, **changes: Any) -> Sample:
    classes = len(counts)
    pairs = len(counts) * (len(counts) - 1) // 2
    attributes = {
        **{
            "vectors_per_class": counts,
            "support_vectors": make_floats(4 * sum(counts)),
            "rho": make_floats(pairs, -0.2, 0.2),
        },
        **{
            "coefficients": make_floats((classes - 1) * sum(counts)),
            "kernel_type": kernel,
            "kernel_params": [0.25, 0.5, 2.0],
        },
        **({"prob_a": make_floats(pairs, -3, -1), "prob_b": make_floats(pairs)} if probabilities else {}),
        **({} if "classlabels_strings" in changes else {"classlabels_ints": [7 - 3 * i for i in range(classes)]}),
    }
    return Sample("ai.onnx.ml::SVMClassifier", x, **attributes | changes).outputs(2)


_SAMPLES = [
    *(make_linear_sample("Regressor", X, targets, targets=targets) for targets in (1, 3)),
    make_linear_sample("Regressor", tensor(0, 4), 2, targets=2),
    *(
        sample.trusting("onnxruntime", because=ONLY_ONNXRUNTIME)
        for sample in (
            *(make_linear_sample("Regressor", X, 3, targets=3, post_transform=name) for name in TRANSFORMS),
            make_linear_sample("Regressor", tensor(4), 1),
            Sample("ai.onnx.ml::LinearRegressor", X, coefficients=make_floats(4)),
            make_linear_sample("Classifier", tensor(4), 3, classlabels_ints=[1, 2, 3]).outputs(2),
            make_linear_sample("Classifier", X, 1, classlabels_ints=[5, 7]).outputs(2),
            make_svr_sample(X, "RBF", one_class=1, rho=[-0.05]),
            make_svr_sample(tensor(4), "POLY"),
            *(make_svc_sample(tensor(0, 4), "RBF", [2, 1, 2], probabilities) for probabilities in (False, True)),
            make_svc_sample(X, "RBF", [2, 0, 3]),
            *(make_svc_sample(X, "RBF", counts, True) for counts in ([1, 2, 2], [3, 1, 2, 4, 2])),
            Sample(
                "ai.onnx.ml::SVMClassifier",
                X,
                coefficients=make_floats(12),
                rho=[0.5],
                classlabels_ints=[4, 5, 6],
                kernel_params=[0.0] * 3,
            ).outputs(2),
        )
    ),
    make_linear_sample("Regressor", [[0, 0, 0, 0]], 1, intercepts=[0.0], post_transform="LOGISTIC").gives(
        [[0.5]], because=TRANSFORM_APPLIES
    ),
    make_linear_sample("Regressor", tensor(2, 3), 1).refused("numbers of features .* are 3 and 4"),
    make_linear_sample("Regressor", X, 1, targets=3).refused("do not fill 3 equal rows"),
    make_linear_sample("Regressor", X, 1, post_transform="TANH").refused("post_transform is 'TANH'"),
    *(
        make_linear_sample("Classifier", X, 3, classlabels_ints=[9, 4, -7], post_transform=name).outputs(2)
        for name in TRANSFORMS
    ),
    make_linear_sample("Classifier", X, 2, classlabels_strings=["no", "yes"], multi_class=1).outputs(2),
    make_linear_sample("Classifier", X, 1, classlabels_strings=["no", "yes"], post_transform="LOGISTIC").outputs(2),
    make_linear_sample("Classifier", [[0, 0, 0, 0]], 3, intercepts=[0.0, 1.0, 1.0], classlabels_ints=[1, 2, 3]).outputs(
        2
    ),
    make_linear_sample("Classifier", X, 3, classlabels_ints=[1, 2])
    .outputs(2)
    .refused("3 intercepts, but 2 class labels"),
    make_linear_sample("Classifier", X, 3).outputs(2).refused("exactly one of"),
    *(make_svr_sample(X, kernel) for kernel in KERNELS),
    Sample("ai.onnx.ml::SVMRegressor", X, coefficients=make_floats(4), rho=[0.5], kernel_params=[0.0, 0.0, 0.0]),
    make_svr_sample(X, "CUBIC").refused("kernel_type is 'CUBIC'"),
    make_svr_sample(X, "RBF", n_supports=10).refused("'coefficients' must be at least 10, but is 5"),
    make_svr_sample(tensor(2, 5), "RBF").refused("numbers of features"),
    *(make_svc_sample(X, kernel, counts) for kernel in KERNELS for counts in ([2, 3], [3, 1, 2, 4])),
    make_svc_sample(X, "RBF", [2, 3], True),
    *(make_svc_sample(X, "POLY", counts, post_transform="LOGISTIC") for counts in ([2, 3], [1, 2, 2])),
    make_svc_sample(X, "SIGMOID", [1, 2, 2], classlabels_strings=["a", "b", "c"]),
    make_svc_sample(X, "RBF", [1, 2, 2], rho=[0.0, 0.0]).refused("'rho' must be at least 3, but is 2"),
    make_svc_sample(X, "RBF", [2, 3], prob_a=[1.0]).refused("'prob_b' has 0 entries"),
    make_svc_sample(X, "RBF", [6, -1]).refused("'vectors_per_class'"),
]
SAMPLES = list(map(expect_float32_result, _SAMPLES))
