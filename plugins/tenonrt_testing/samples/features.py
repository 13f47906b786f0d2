"""The operators of ai.onnx.ml that prepare features: numeric ones, encoders and mappers."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, extremes, tensor
from tenonrt_testing.float_outputs import expect_float32_result

WORDS = np.array([["tenon", "", "größe"], ["other", "a", "tenon"]])
CATEGORIES = {"cats_strings": ["a", "tenon", "größe"], "cats_int64s": [2, -1, 1]}
FAMILIES: dict[str, tuple[list[Any], Any]] = {
    "strings": (["a", "tenon", ""], WORDS),
    "int64s": ([2, -1, 1 << 40], np.array([[2, 0], [1 << 40, -1]])),
    "floats": ([2.5, -1.0, np.inf], np.array([2.5, 0, np.inf, -1, np.nan], np.float32)),
}


def make_ml_sample(op_type: str, *operands: Any, **attributes: Any) -> Sample:
    return Sample(f"ai.onnx.ml::{op_type}", *operands, **attributes)


def trust_onnxruntime(because: str, *samples: Sample) -> list[Sample]:
    return [sample.trusting("onnxruntime", because=because) for sample in samples]


_FLOAT_OUTPUTS = [
    *(
        make_ml_sample("Scaler", tensor(*shape), offset=[1.0, -2.0, 0.5], scale=[0.5, 3.0, -1.0])
        for shape in [(4, 3), (3,), (0, 3)]
    ),
    make_ml_sample("Scaler", tensor(2, 3, 2), offset=[0.25], scale=[3.0]),
    make_ml_sample("Scaler", extremes(12), offset=[0.5], scale=[0.25]).over(np.float32, np.int64, np.int32),
    make_ml_sample("Scaler", tensor(2, 3), offset=[1.0, 2.0], scale=[1.0, 2.0]).refused("'offset' has shape"),
    *(
        make_ml_sample("Normalizer", x, norm=norm)
        for norm in ("L1", "L2")
        for x in (tensor(4, 5), tensor(0, 2), [[0, 0], [3, -4]])
    ),
    make_ml_sample("Normalizer", tensor(4, 5, low=0)),
    *trust_onnxruntime(
        "'Max: Y = X / max(X)', and 'if the divisor is zero, Y == X'",
        *(make_ml_sample("Normalizer", x) for x in ([[-4, 2], [-1, -2], [0, -1]], tensor(7))),
    ),
    make_ml_sample("Normalizer", tensor(2, 2), norm="L3").refused("norm is 'L3'"),
    make_ml_sample("Normalizer", tensor(2, 2, 2)).refused("must be"),
    make_ml_sample("FeatureVectorizer", tensor(2, 3), tensor(2, 1), inputdimensions=[3, 1]),
    make_ml_sample("FeatureVectorizer", tensor(2, 3), tensor(2, 1), inputdimensions=[2, 4]),
    *trust_onnxruntime(
        "'1-D tensors are treated as [1,C]'",
        make_ml_sample("FeatureVectorizer", tensor(3), tensor(1, 2), inputdimensions=[3, 2]),
        make_ml_sample("FeatureVectorizer", tensor(2, 2, 3), inputdimensions=[6]),
    ),
    make_ml_sample("FeatureVectorizer", tensor(2, 3), tensor(1, 3), inputdimensions=[3, 3]).refused("numbers of rows"),
    make_ml_sample("FeatureVectorizer", tensor(2, 3), inputdimensions=[3, 3]).refused("entries in 'inputdimensions'"),
]

SAMPLES = [
    *map(expect_float32_result, _FLOAT_OUTPUTS),
    *(make_ml_sample("Binarizer", tensor(*shape), threshold=-0.5) for shape in [(3, 4), (0,), (2, 1, 3)]),
    make_ml_sample("Binarizer", extremes(12)).gives(
        lambda x: x > 0, because="'values greater than this are mapped to 1, others to 0'"
    ),
    *(
        make_ml_sample("Imputer", extremes(4, 3), imputed_value_floats=values, replaced_value_float=replaced).over(
            np.float32, np.float64
        )
        for values in ([7.0], [7.0, 8.0, 9.0])
        for replaced in (np.nan, 0.0, np.inf)
    ),
    make_ml_sample("Imputer", extremes(4, 3), imputed_value_int64s=[7, 8, 9], replaced_value_int64=-1).over(
        np.int64, np.int32
    ),
    make_ml_sample("Imputer", tensor(2, 3), imputed_value_int64s=[7])
    .over(np.float32)
    .refused("needs .*imputed_value_floats"),
    *(
        make_ml_sample("ArrayFeatureExtractor", tensor(*shape), [3, 0, 3])
        for shape in [(4,), (2, 4), (2, 3, 4), (0, 4)]
    ),
    *(make_ml_sample("ArrayFeatureExtractor", tensor(3, 4), indices) for indices in (2, [[1], [0]])),
    make_ml_sample("ArrayFeatureExtractor", tensor(2, 4), [4]).refused("index 4 is outside"),
    *(
        make_ml_sample("LabelEncoder", x, **{f"keys_{source}": keys, f"values_{target}": values}).trusting(
            "onnxruntime", because="a missing key gives 'the default_* that matches the specified values_* attribute'"
        )
        for source, (keys, x) in FAMILIES.items()
        for target, (values, _) in FAMILIES.items()
    ),
    *(
        make_ml_sample(
            "LabelEncoder", tensor(*shape), keys_tensor=keys, values_tensor=values, default_tensor=values[:1] * 2
        )
        .over(keys.dtype)
        .gives(
            lambda x, k=keys, v=values: (
                np.where(x == k[0], v[0], np.where(x == k[1], v[1], v[:1] * 2)).reshape(x.shape).astype(v.dtype)
            ),
            because="each key is 'mapped to the i-th value', and all else to the default",
        )
        for shape in [(), (0, 2), (5, 4)]
        for keys in (np.array([2, -1], np.int16), np.array([0, 1], np.int32), np.array(["a", "木"], object))
        for values in (np.array([3, 4], np.int16), np.array([0.1, 0.2]), np.array(["x", "größe"], object))
    ),
    make_ml_sample(
        "LabelEncoder",
        np.array([np.nan, 1, -np.nan, 2], np.float32),
        keys_floats=[1.0, np.nan, 1.0],
        values_int64s=[5, 6, 7],
    ).gives(
        [6, 7, 6, -1],
        because="NaN keys 'match any input NaN', and 'if a key is repeated, the last key takes precedence'",
    ),
    make_ml_sample("LabelEncoder", WORDS, keys_strings=["a"], values_int64s=[1, 2]).refused(
        "numbers of keys and of values"
    ),
    make_ml_sample("LabelEncoder", WORDS, keys_int64s=[1], values_int64s=[1]).refused(r"its keys are tensor\(int64\)"),
    make_ml_sample("LabelEncoder", WORDS, keys_strings=["a"], values_int64s=[1], default_tensor=np.ones(1)).refused(
        "no default"
    ),
    *trust_onnxruntime(
        "the input's type chooses the direction, and the reference lacks these",
        make_ml_sample("LabelEncoder", WORDS, classes_strings=["a", "tenon"], default_int64=9),
        make_ml_sample("LabelEncoder", np.array([1, -1, 0, 2]), classes_strings=["a", "tenon"], default_string="?"),
        *(make_ml_sample("CategoryMapper", tensor(*shape), **CATEGORIES) for shape in [(), (0,), (4, 5)]),
    ),
    make_ml_sample("CategoryMapper", WORDS, cats_strings=["a"], cats_int64s=[1, 2]).refused(
        "numbers of keys and of values"
    ),
    *(make_ml_sample("OneHotEncoder", x, cats_int64s=[2, -1, 0]) for x in ([2, 0, 1], [[-1, 3], [2, 2]], np.zeros(0))),
    make_ml_sample("OneHotEncoder", WORDS, cats_strings=["tenon", "", "b"]),
    make_ml_sample("OneHotEncoder", [[2, 0]], cats_int64s=[0, 2], zeros=0),
    *trust_onnxruntime(
        "floats 'will be cast to integers'", make_ml_sample("OneHotEncoder", [1.5, -0.5], cats_int64s=[0, 1])
    ),
    make_ml_sample("OneHotEncoder", [np.nan], cats_int64s=[0, 1]).trusting(
        "reference", because="NaN is cast to no integer"
    ),
    make_ml_sample("OneHotEncoder", [2, 5], cats_int64s=[0, 2], zeros=0).refused(
        r"5(\.0)? is not among its categories"
    ),
    make_ml_sample("OneHotEncoder", WORDS, cats_strings=["tenon"], zeros=0).refused("'' is not among its categories"),
    make_ml_sample("OneHotEncoder", WORDS, cats_int64s=[0]).refused("its keys are"),
]
