"""XGBoost through onnxmltools, and CatBoost through its own exporter."""

from tests.benchmarks.corpus.registry import register_model
from tests.benchmarks.corpus.tabular_data import (
    FEATURE_COUNT,
    generate_classification_data,
    generate_regression_data,
    sample_feed_sets,
)

CATBOOST_OPTIONS = {"iterations": 300, "random_seed": 0, "verbose": False, "allow_writing_files": False}


def convert_xgboost_model(path, model, data, batch_size):
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType

    rows, targets = data
    converted = convert_xgboost(model.fit(rows, targets), initial_types=[("X", FloatTensorType([None, FEATURE_COUNT]))])
    path.write_bytes(converted.SerializeToString())
    return sample_feed_sets("X", rows, batch_size)


def export_catboost_model(path, model, data, batch_size):
    rows, targets = data
    model.fit(rows, targets).save_model(str(path), format="onnx")
    return sample_feed_sets("features", rows, batch_size)


@register_model("tabular")
def build_xgboost_classifier(path):
    from xgboost import XGBClassifier

    return convert_xgboost_model(path, XGBClassifier(n_jobs=1), generate_classification_data(5000), 1000)


@register_model("tabular")
def build_xgboost_regressor(path):
    from xgboost import XGBRegressor

    return convert_xgboost_model(path, XGBRegressor(n_jobs=1), generate_regression_data(5000), 1)


@register_model("tabular")
def build_catboost_classifier(path):
    from catboost import CatBoostClassifier

    return export_catboost_model(path, CatBoostClassifier(**CATBOOST_OPTIONS), generate_classification_data(3000), 1)


@register_model("tabular")
def build_catboost_regressor(path):
    from catboost import CatBoostRegressor

    return export_catboost_model(path, CatBoostRegressor(**CATBOOST_OPTIONS), generate_regression_data(3000), 1000)
