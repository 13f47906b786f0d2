"""Small graphs that each isolate a pattern which is slow unless it is compiled. This project wrote these."""

import numpy as np

from tests.benchmarks.corpus.registry import register_model


def save_graph(path, graph_text, **initializers):
    import onnx

    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> graph {graph_text}')
    for name, value in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, path)


def save_string_pipeline(path, pipeline, column_count):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType

    model = to_onnx(pipeline, initial_types=[("x", StringTensorType([None, column_count]))], options={"zipmap": False})
    path.write_bytes(model.SerializeToString())


def generate_floats(*shape):
    return np.random.standard_normal(shape).astype(np.float32)


def generate_boxes(count):
    corners = np.random.uniform(0, 600, (count, 2))
    return np.hstack([corners, corners + np.random.uniform(20, 120, (count, 2))]).astype(np.float32)


@register_model("tabular")
def build_suppress_boxes(path):
    graph = """(float[1, n, 4] boxes, float[1, c, n] scores) => (int64[m, 3] y) {
        y = NonMaxSuppression(boxes, scores, max_count, iou_threshold, score_threshold) }"""
    save_graph(path, graph, max_count=[100], iou_threshold=np.float32([0.5]), score_threshold=np.float32([0.05]))
    return [{"boxes": generate_boxes(2000)[None], "scores": np.random.random((1, 20, 2000)).astype(np.float32) ** 20}]


@register_model("tabular")
def build_align_regions(path):
    graph = """(float[1, 16, h, w] x, float[n, 4] boxes, int64[n] indices) => (float[n, 16, 7, 7] y) {
        y = RoiAlign<output_height=7, output_width=7, sampling_ratio=2, spatial_scale=0.125>(x, boxes, indices) }"""
    save_graph(path, graph)
    return [{"x": generate_floats(1, 16, 90, 90), "boxes": generate_boxes(1000), "indices": np.zeros(1000, np.int64)}]


@register_model("tabular")
def build_pool_with_oversized_kernel(path):
    graph = """(float[1, 64, 7, 7] x) => (float[1, 64, 1, 1] y) {
        y = AveragePool<kernel_shape=[1280, 1280], strides=[1280, 1280], ceil_mode=1>(x) }"""
    save_graph(path, graph)
    return [{"x": generate_floats(1, 64, 7, 7)}]


@register_model("tabular")
def build_slice_by_loop_counter(path):
    graph = """(float[1000, 16] x) => (float[1, 16] y) {
        y = Loop(count, "", zeros) <body = body (int64 i, bool condition, float[1, 16] total)
                => (bool next_condition, float[1, 16] next_total) {
            next_condition = Identity(condition)
            start = Unsqueeze(i, axes)
            end = Add(start, one)
            row = Slice(x, start, end, axes)
            next_total = Add(total, row) }> }"""
    save_graph(path, graph, count=1000, zeros=np.zeros((1, 16), np.float32), axes=[0], one=[1])
    return [{"x": generate_floats(1000, 16)}]


@register_model("tabular")
def build_filter_by_class(path):
    """Each Compress has a data-dependent length."""
    classes = range(40)
    nodes = " ".join(f"mask{c} = Equal(labels, class{c}) part{c} = Compress<axis=0>(x, mask{c})" for c in classes)
    parts = ", ".join(f"part{c}" for c in classes)
    graph = f"(float[n] x, int64[n] labels) => (float[m] y) {{ {nodes} y = Concat<axis=0>({parts}) }}"
    save_graph(path, graph, **{f"class{c}": c for c in classes})
    return [{"x": generate_floats(500), "labels": np.random.randint(0, 40, 500, np.int64)}]


@register_model("tabular")
def build_classify_text(path):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    texts = np.array([" ".join(f"w{word}" for word in np.random.zipf(1.3, 60) % 3000) for _ in range(200)], object)
    pipeline = make_pipeline(TfidfVectorizer(lowercase=False), LogisticRegression())
    save_string_pipeline(path, pipeline.fit(texts, np.random.randint(0, 2, 200)), 1)
    return [{"x": texts[:1, None]}]


@register_model("tabular")
def build_classify_categories(path):
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    rows = np.random.choice([f"city{index}" for index in range(12)], (500, 6)).astype(object)
    pipeline = make_pipeline(OneHotEncoder(), RandomForestClassifier(31, max_depth=6, random_state=0))
    save_string_pipeline(path, pipeline.fit(rows, np.random.choice(["yes", "no"], 500)), 6)
    return [{"x": rows[:1]}]
