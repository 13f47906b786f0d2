"""scikit-learn's estimators, through skl2onnx with its default options, which include ZipMap."""

import numpy as np

from tests.benchmarks.corpus.registry import register_model
from tests.benchmarks.corpus.tabular_data import (
    generate_classification_data,
    generate_regression_data,
    sample_feed_sets,
)


def convert_estimator(path, estimator, data, batch_size, **options):
    """Fits `estimator` to `data`, which is a pair of rows and targets."""
    from skl2onnx import to_onnx

    rows, targets = data
    path.write_bytes(to_onnx(estimator.fit(rows, targets), rows[:1], **options).SerializeToString())
    return sample_feed_sets("X", rows, batch_size)


@register_model("tabular")
def build_svc(path):
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    pipeline = make_pipeline(StandardScaler(), SVC(probability=True, random_state=0))
    return convert_estimator(path, pipeline, generate_classification_data(2000), 32)


@register_model("tabular")
def build_nearest_neighbors(path):
    from sklearn.neighbors import KNeighborsClassifier

    return convert_estimator(path, KNeighborsClassifier(), generate_classification_data(2000), 8)


@register_model("tabular")
def build_gradient_boosting(path):
    from sklearn.ensemble import GradientBoostingRegressor

    return convert_estimator(path, GradientBoostingRegressor(random_state=0), generate_regression_data(1000), 1000)


@register_model("tabular")
def build_isolation_forest(path):
    from sklearn.ensemble import IsolationForest

    estimator = IsolationForest(n_estimators=25, random_state=0)
    opsets = {"": 21, "ai.onnx.ml": 3}  # The converter rejects its own default version of ai.onnx.ml.
    return convert_estimator(path, estimator, generate_classification_data(2000), 100, target_opset=opsets)


@register_model("tabular")
def build_gaussian_mixture(path):
    from sklearn.decomposition import PCA
    from sklearn.mixture import GaussianMixture
    from sklearn.pipeline import make_pipeline

    pipeline = make_pipeline(PCA(12), GaussianMixture(8, random_state=0))
    return convert_estimator(path, pipeline, generate_classification_data(2000), 256)


@register_model("tabular")
def build_mixed_columns(path):
    """One row of a data frame, with missing numbers, string categories and string labels."""
    import pandas
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    rng = np.random.default_rng(0)
    numbers = {name: rng.lognormal(3, 1, 1000).astype(np.float32) for name in ("age", "income", "tenure")}
    numbers["age"][::3] = np.nan
    choices = {"plan": ["free", "team", "business"], "country": ["br", "de", "in", "jp", "ng", "us"]}
    categories = {name: rng.choice(values, 1000).astype(object) for name, values in choices.items()}
    columns = numbers | categories
    frame = pandas.DataFrame(columns).astype(dict.fromkeys(categories, object))
    transformer = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), list(numbers)),
        (OneHotEncoder(handle_unknown="ignore"), list(categories)),
    )
    labels = np.where((numbers["income"] > 20) & (categories["plan"] != "free"), "renewed", "cancelled")
    pipeline = make_pipeline(transformer, LogisticRegression()).fit(frame, labels)
    path.write_bytes(to_onnx(pipeline, frame[:1]).SerializeToString())
    return [{name: column[index : index + 1, None] for name, column in columns.items()} for index in range(4)]


@register_model("tabular")
def build_naive_bayes_text(path):
    """Counts of words and word pairs, for a batch of documents."""
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.pipeline import make_pipeline

    rng = np.random.default_rng(0)
    texts = np.array([" ".join(f"term{word}" for word in rng.zipf(1.3, 40) % 2000) for _ in range(400)], object)
    vectorizer = CountVectorizer(lowercase=False, ngram_range=(1, 2), min_df=2)
    pipeline = make_pipeline(vectorizer, MultinomialNB()).fit(texts, rng.choice(["news", "sport", "spam"], 400))
    path.write_bytes(to_onnx(pipeline, initial_types=[("X", StringTensorType([None, 1]))]).SerializeToString())
    return [{"X": texts[:32, None]}]
