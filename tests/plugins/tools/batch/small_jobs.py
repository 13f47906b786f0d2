"""Small models and data sets, and functions that score them."""

from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq

import tenonrt
from tenonrt_tools.batch import CsvFormat, score

WEIGHTED_SUM_GRAPH = """(float[N, 3] X) => (float[N, 1] y) {
    weights = Constant<value = float[3, 1] {1, 10, 100}>()
    y = MatMul(X, weights)
}"""
EMBEDDING_GRAPH = """(int64[N, L] tokens) => (float[N, L, 2] vectors, float[N, 2] mean) {
    table = Constant<value = float[4, 2] {0, 1, 2, 3, 4, 5, 6, 7}>()
    vectors = Gather(table, tokens)
    mean = ReduceMean<axes = [1], keepdims = 0>(vectors)
}"""


def serialize_model(graph, opset=17):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3]> graph '
    return onnx.parser.parse_model(header + graph).SerializeToString()


@cache
def get_session(graph):
    return tenonrt.InferenceSession(serialize_model(graph))


def format_identity_graph(tensor_type):
    return f"({tensor_type} x) => ({tensor_type} y) {{ y = Identity(x) }}"


def score_columns(graph, columns, **options):
    """Scores `columns` from a Parquet file to a Parquet file, and returns the result as a dict of lists."""
    pq.write_table(pa.table(columns), "rows.parquet")
    score(get_session(graph), "rows.parquet", "scores.parquet", **options)
    return pq.read_table("scores.parquet").to_pydict()


def score_csv(content, graph=WEIGHTED_SUM_GRAPH, keep="id", fill=None, **csv_options):
    Path("rows.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    score(get_session(graph), "rows.csv", "scores.parquet", keep=keep, fill=fill, csv=CsvFormat(**csv_options))
    return pq.read_table("scores.parquet").to_pydict()


def build_digit_table(row_count):
    """Returns a table for which WEIGHTED_SUM_GRAPH computes exactly each row's id."""
    ids = np.arange(row_count)
    return pa.table({"id": ids, "a": ids % 10, "b": ids // 10 % 10, "c": ids // 100})
