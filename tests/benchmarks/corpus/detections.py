"""Aligns two runtimes' detections, whose order differs where scores are equal to within rounding."""

import numpy as np


def align_detections(actual, expected):
    """Returns `actual` in the order of `expected`. Each is a list of arrays: boxes, scores, labels and any others.

    `actual` is returned unchanged unless each expected detection has its own nearest one.
    """
    if not len(expected[0]):
        raise ValueError("The oracle returned no detections, so the feeds do not test the model.")
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return actual
    actual_rows = np.column_stack(actual[:3])
    expected_rows = np.column_stack(expected[:3])
    distances = np.abs(expected_rows[:, None] - actual_rows).sum(axis=2)
    order = distances.argmin(axis=1)
    if len(set(order)) < len(order):
        return actual
    return [array[order] for array in actual]
