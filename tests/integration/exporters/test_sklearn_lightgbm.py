"""scikit-learn through skl2onnx, and LightGBM through onnxmltools."""

import functools

import lightgbm
import numpy as np
import onnxmltools
import pytest
from onnxmltools.convert.common import data_types as lightgbm_types
from skl2onnx import to_onnx
from sklearn import (
    cluster,
    compose,
    decomposition,
    ensemble,
    gaussian_process,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline, make_union

from tests.integration.exporters.assertions import assert_matches_source_library, parametrize_providers

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
ROW_COUNT = 240
TRAINING_ROW_COUNT = 200


def make_float32_data(rng):
    rows = rng.standard_normal((ROW_COUNT, 6), np.float32)
    return rows, rows[:, 0] + rows[:, 1] * rows[:, 2] + 0.3 * rng.standard_normal(ROW_COUNT)


def make_float64_data(rng):
    rows, score = make_float32_data(rng)
    return np.float64(rows), score


def make_data_with_nans(rng):
    rows, score = make_float32_data(rng)
    return np.where(rng.random(rows.shape) < 0.15, np.float32("nan"), rows), score


def make_category_codes(rng):
    rows = rng.integers(0, 6, (ROW_COUNT, 3))
    return rows.astype(np.float32), np.sin(2 * rows[:, 0]) + rows[:, 1] % 2 + 0.3 * rng.standard_normal(ROW_COUNT)


def make_category_strings(rng):
    rows, score = make_category_codes(rng)
    return np.array(["red", "green", "blue", "grün", "", "dark red"], object)[rows.astype(int)], score


def make_sentences(rng):
    # No word has one letter: scikit-learn drops those, and the pattern that skl2onnx writes keeps them.
    words = np.array("The the quick brown Fox, fox jumps over an old dog. and runs far away 42".split())
    rows = np.array([" ".join(rng.choice(words, rng.integers(2, 12))) for _ in range(ROW_COUNT)], object)
    return rows, np.array([row.count("ox") - row.count("dog") for row in rows]) + 0.3 * rng.standard_normal(ROW_COUNT)


def to_two_classes(score):
    return (score > np.median(score)).astype(np.int64)


def to_three_classes(score):
    return np.digitize(score, np.quantile(score, [1 / 3, 2 / 3]))


def to_string_classes(score):
    return np.array(["low", "middle", "high"], object)[to_three_classes(score)]


def to_regression_target(score):
    return score


logistic = linear_model.LogisticRegression()
one_hot_and_ordinal = compose.make_column_transformer(
    (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0, 1]), (preprocessing.OrdinalEncoder(), [2])
)
base_estimators = [("linear", logistic), ("tree", tree.DecisionTreeClassifier(max_depth=3))]

# name: (estimator, data generator, function from scores to targets)
ESTIMATORS = {
    "logistic": (make_pipeline(preprocessing.StandardScaler(), logistic), make_float32_data, to_three_classes),
    "ridge_polynomial": (
        make_pipeline(preprocessing.PolynomialFeatures(), linear_model.Ridge()),
        make_float32_data,
        to_regression_target,
    ),
    "imputed_linear": (
        make_pipeline(SimpleImputer(), preprocessing.Normalizer(), logistic),
        make_data_with_nans,
        to_two_classes,
    ),
    "binned_bayes": (
        make_pipeline(preprocessing.KBinsDiscretizer(encode="onehot-dense"), naive_bayes.BernoulliNB()),
        make_float32_data,
        to_two_classes,
    ),
    "gaussian_bayes": (naive_bayes.GaussianNB(), make_float32_data, to_string_classes),
    "calibrated_linear_svc": (CalibratedClassifierCV(svm.LinearSVC(), cv=2), make_float32_data, to_three_classes),
    "perceptron": (neural_network.MLPClassifier((9, 5), max_iter=30), make_float32_data, to_three_classes),
    "decision_tree": (tree.DecisionTreeClassifier(max_depth=4), make_float32_data, to_string_classes),
    "random_forest": (ensemble.RandomForestClassifier(7, max_depth=4), make_float32_data, to_two_classes),
    "extra_trees": (ensemble.ExtraTreesRegressor(7), make_float32_data, to_regression_target),
    "gradient_boosting": (ensemble.GradientBoostingClassifier(n_estimators=7), make_float32_data, to_three_classes),
    "histogram_boosting": (
        ensemble.HistGradientBoostingRegressor(max_iter=7),
        make_data_with_nans,
        to_regression_target,
    ),
    "adaboost": (ensemble.AdaBoostRegressor(n_estimators=5), make_float32_data, to_regression_target),
    "stacking": (ensemble.StackingClassifier(base_estimators), make_float32_data, to_two_classes),
    "svc_rbf": (svm.SVC(probability=True), make_float32_data, to_two_classes),
    "svc_polynomial": (svm.SVC(kernel="poly", probability=True), make_float32_data, to_three_classes),
    "svr": (svm.SVR(kernel="sigmoid"), make_float32_data, to_regression_target),
    "nearest_neighbors": (neighbors.KNeighborsClassifier(3), make_float32_data, to_two_classes),
    "gaussian_process": (gaussian_process.GaussianProcessRegressor(alpha=0.1), make_float64_data, to_regression_target),
    "gaussian_mixture": (GaussianMixture(3), make_float32_data, to_regression_target),
    "k_means": (cluster.KMeans(4), make_float32_data, to_regression_target),
    "feature_union": (
        make_union(decomposition.PCA(3), SelectKBest(k=2), preprocessing.Binarizer()),
        make_float32_data,
        to_two_classes,
    ),
    "categorical": (make_pipeline(one_hot_and_ordinal, logistic), make_category_strings, to_string_classes),
    "text_counts": (make_pipeline(CountVectorizer(), naive_bayes.MultinomialNB()), make_sentences, to_two_classes),
    "text_tfidf": (make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), logistic), make_sentences, to_string_classes),
    "lightgbm_binary": (lightgbm.LGBMClassifier(n_estimators=9, verbose=-1), make_data_with_nans, to_two_classes),
    "lightgbm_classes": (lightgbm.LGBMClassifier(n_estimators=9, verbose=-1), make_float32_data, to_three_classes),
    "lightgbm_categories": (
        lightgbm.LGBMRegressor(n_estimators=9, min_data_per_group=5, verbose=-1),
        make_category_codes,
        to_regression_target,
    ),
}
DEFAULT_RUN_ESTIMATORS = "logistic perceptron random_forest svc_rbf categorical text_tfidf lightgbm_binary".split()


def compute_expected_outputs(estimator, rows):
    """Returns the estimator's predictions, in the layout of the converted model's outputs."""
    if is_regressor(estimator):
        return [estimator.predict(rows).astype(rows.dtype)[:, None]]
    if not hasattr(estimator, "predict"):
        return [np.float32(estimator.transform(rows))]
    labels = estimator.predict(rows)
    if isinstance(estimator, cluster.KMeans):
        return [np.int64(labels), np.float32(estimator.transform(rows))]
    if not is_classifier(estimator):
        return [labels[:, None], np.float32(estimator.predict_proba(rows))]
    probabilities = [dict(zip(estimator.classes_.tolist(), row)) for row in estimator.predict_proba(rows)]
    return [labels.astype(object) if labels.dtype.kind == "U" else labels, probabilities]


@functools.cache
def export_estimator(name):
    estimator, make_data, to_target = ESTIMATORS[name]
    rows, score = make_data(np.random.default_rng(0))
    training_rows = rows[:TRAINING_ROW_COUNT]
    training_targets = to_target(score)[:TRAINING_ROW_COUNT]
    estimator = clone(estimator)
    estimator.set_params(**{key: 0 for key in estimator.get_params() if key.endswith("random_state")})
    if isinstance(estimator, lightgbm.LGBMModel):
        estimator.fit(
            training_rows, training_targets, categorical_feature=[0, 1] if make_data is make_category_codes else []
        )
        types = [("X", lightgbm_types.FloatTensorType([None, rows.shape[1]]))]
        model = onnxmltools.convert_lightgbm(estimator, initial_types=types)
    else:
        model = to_onnx(estimator.fit(training_rows, training_targets), rows[:1])
    test_batches = [rows[TRAINING_ROW_COUNT:], rows[-1:]]
    cases = [([batch], compute_expected_outputs(estimator, batch)) for batch in test_batches]
    return model.SerializeToString(), cases


@parametrize_providers
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in DEFAULT_RUN_ESTIMATORS else pytest.mark.full) for name in ESTIMATORS],
)
def test_converted_estimator_matches_its_library(name, provider):
    model, cases = export_estimator(name)
    assert_matches_source_library(model, provider, cases)
