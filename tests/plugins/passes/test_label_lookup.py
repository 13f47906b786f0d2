import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import tenonrt
from tests.plugins.passes.harness import apply_and_check, format_op_types

ROWS = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
ESTIMATORS = [LogisticRegression(), SVC(), RandomForestClassifier(3, random_state=0)]


@pytest.mark.parametrize("labels", [["yes", "no"], ["oak", "ash", "élm"]], ids=len)
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def test_a_classifier_with_string_labels_is_compiled(estimator, labels, caplog):
    estimator.fit(ROWS, np.array(labels)[ROWS[:, : len(labels)].argmax(1)])
    source = to_onnx(estimator, ROWS[:1]).SerializeToString()
    session = tenonrt.InferenceSession(source, tenonrt.SessionOptions(log_severity_level=1))
    for rows in (ROWS, ROWS[:1], ROWS[5:]):
        assert session.run(None, {"X": rows})[0].tolist() == estimator.predict(rows).tolist()
    unsupported = [record.args[1].op_type for record in caplog.records if "refused" in record.msg]
    assert "Gather" in unsupported and not any("Classifier" in op_type for op_type in unsupported)


def test_integer_labels_need_no_lookup():
    source = to_onnx(ESTIMATORS[0].fit(ROWS, ROWS.argmax(1) * 7), ROWS[:1])
    assert "Gather" not in format_op_types(apply_and_check(source, "LabelLookup").graph)
