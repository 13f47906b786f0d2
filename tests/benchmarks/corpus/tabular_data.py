"""Training data and feeds for the classical models."""

import numpy as np

FEATURE_COUNT = 20


def generate_classification_data(row_count, class_count=3):
    from sklearn.datasets import make_classification

    rows, labels = make_classification(
        row_count, FEATURE_COUNT, n_informative=12, n_classes=class_count, random_state=0
    )
    return rows.astype(np.float32), labels


def generate_regression_data(row_count):
    from sklearn.datasets import make_friedman1

    rows, targets = make_friedman1(row_count, FEATURE_COUNT, noise=0.5, random_state=0)
    return rows.astype(np.float32), targets


def sample_feed_sets(input_name, rows, batch_size):
    """Returns four batches of rows that are near `rows`, but were not in the training data."""
    rng = np.random.default_rng(0)
    batches = rng.choice(rows, (4, batch_size))
    batches += rng.normal(0, 0.1, batches.shape) * rows.std(axis=0)
    return [{input_name: batch} for batch in batches]
