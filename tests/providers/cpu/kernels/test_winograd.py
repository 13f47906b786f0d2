"""An output of a Winograd convolution depends only on its own window, whatever else its patch holds."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tenonrt
from tenonrt_cpu.kernels import scheduler
from tenonrt_cpu.kernels.conv import winograd
from tenonrt_cpu.kernels.conv.winograd_guard import MAX_RATIO
from tenonrt_cpu.runtime import executable
from tenonrt_cpu.runtime.thread_pool import ThreadPool
from tests.support.compiler import REFERENCE, build_model, create_compiled_session, generate_floats

LOWEST = np.finfo(np.float32).min
OUTLIERS = [MAX_RATIO - 1, 300, -9999, 1e20, LOWEST, np.inf, -np.inf, np.nan]
CHANNEL_COUNT = 43
FILTER_COUNT = 37
WEIGHTS = generate_floats(FILTER_COUNT, CHANNEL_COUNT, 3, 3) / 400  # No sum of them times LOWEST overflows.
INPUT = f"float[n,{CHANNEL_COUNT},h,w] x"
REGIONS = {
    "one pixel": np.s_[0, :, 6, 6],
    "one element": np.s_[0, 17, 5, 4],
    "first corner": np.s_[0, 0, 0, 0],
    "last corner": np.s_[-1, -1, -1, -1],
    "large region": np.s_[0, :, 3:12, 2:],
    "large region of one channel": np.s_[1, 40, :9, 5:],
    "one column": np.s_[:, :, :, 8],
    "grid": np.s_[0, 3, 1::4, ::5],
}


@pytest.fixture(params=[winograd._Algorithm(2), winograd._Algorithm(4)], ids=["F(2x2)", "F(4x4)"], autouse=True)
def algorithm(request, monkeypatch):
    """Forces that algorithm, and checks that the test's model reached it."""
    schedules = []

    def record_schedules(*arguments):
        schedules.append(winograd.schedule_winograd(*arguments))
        return schedules[-1]

    monkeypatch.setattr(winograd, "_select_algorithm", lambda *arguments: request.param)
    monkeypatch.setattr(scheduler, "schedule_winograd", record_schedules)
    yield request.param
    assert any(schedules)


def build_convolution(weights=WEIGHTS, padding=1, model_input=INPUT):
    return build_model(f"({model_input}) => (y) {{ y = Conv <pads={[padding] * 4}> (x, f) }}", f=weights)


def convolve_exactly(x, weights, padding):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    with np.errstate(invalid="ignore"):
        return np.einsum("nchwij,fcij->nfhw", sliding_window_view(padded, (3, 3), (2, 3)), weights)


def assert_accurate(actual, x, weights=WEIGHTS, padding=1):
    """Each output is within 1e-5 of the most that its own window could give, or is the same NaN or infinity."""
    expected = convolve_exactly(x, weights, padding)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    largest_weights = np.broadcast_to(np.abs(weights).max((0, 2, 3), keepdims=True), (1, *weights.shape[1:]))
    tolerance = np.broadcast_to(1e-5 * convolve_exactly(np.abs(x), largest_weights, padding), expected.shape)
    assert np.all(np.abs(actual[finite] - expected[finite]) <= tolerance[finite])


def generate_input(region, value, shape=(14, 13)):
    x = generate_floats(2, CHANNEL_COUNT, *shape)
    x[region] = value
    return x


@pytest.mark.parametrize("outlier", OUTLIERS)
def test_an_outlier_reaches_only_the_windows_that_hold_it(outlier):
    session = create_compiled_session(build_convolution())
    for region in REGIONS.values():
        x = generate_input(region, outlier)
        assert_accurate(session.run(None, {"x": x})[0], x)


@pytest.mark.parametrize("padding", [0, 1, 3])
def test_every_vector_unit_and_partial_patch(unit, guard_pages, padding):
    session = create_compiled_session(build_convolution(padding=padding), unit)
    generator = np.random.default_rng(0)
    for height, width in [(3, 3), (4, 9), (5, 6), (10, 7), (8, 4)]:
        x = generate_floats(2, CHANNEL_COUNT, height, width)
        x.flat[generator.choice(x.size, 4)] = [-9999, 1e20, np.inf, np.nan]
        assert_accurate(session.run(None, {"x": guard_pages(x)})[0], x, padding=padding)


@pytest.mark.parametrize("algorithm", [winograd._Algorithm(4, transforms_filters_in_run=True)], indirect=True)
@pytest.mark.parametrize(("height", "width"), [(7, 7), (8, 5), (3, 4), (4, 11)])
def test_small_images_whose_filters_are_transformed_in_each_run(guard_pages, height, width):
    weights = generate_floats(48, CHANNEL_COUNT, 3, 3) / 400
    model_input = f"float[n,{CHANNEL_COUNT},{height},{width}] x"
    session = create_compiled_session(build_convolution(weights, model_input=model_input))
    x = generate_floats(len(OUTLIERS) + 2, CHANNEL_COUNT, height, width)
    for image, outlier in enumerate(OUTLIERS):
        x[image, 5 * image, image % height, image % width] = outlier
    (batch_result,) = session.run(None, {"x": guard_pages(x)})
    assert_accurate(batch_result, x, weights)
    np.testing.assert_array_equal(session.run(None, {"x": x[-1:]})[0], batch_result[-1:])
    assert session.run(None, {"x": x[:0]})[0].shape == (0, 48, height, width)


def test_an_outlier_is_found_at_every_position():
    x = generate_floats(81, CHANNEL_COUNT, 9, 9)
    for index in range(len(x)):
        x[index, index % CHANNEL_COUNT].flat[index] = -1e7
    assert_accurate(create_compiled_session(build_convolution()).run(None, {"x": x})[0], x)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_scale_of_the_input_does_not_matter(scale):
    x = generate_input(REGIONS["one pixel"], 1e6) * np.float32(scale)
    assert_accurate(create_compiled_session(build_convolution()).run(None, {"x": x})[0], x)


@pytest.mark.parametrize("weight_factor", [1e-6, 0])
def test_a_channel_in_large_units_hides_no_outlier(weight_factor):
    weights = WEIGHTS.copy()
    weights[:, 0] *= weight_factor
    x = generate_input(REGIONS["one element"], -1e6)
    x[:, 0] *= 1e6
    assert_accurate(create_compiled_session(build_convolution(weights)).run(None, {"x": x})[0], x, weights)


def test_a_channel_without_weights_cannot_overflow_the_transform():
    weights = WEIGHTS.copy()
    weights[:, 40] = 0
    x = generate_input(REGIONS["large region of one channel"], LOWEST)
    assert_accurate(create_compiled_session(build_convolution(weights)).run(None, {"x": x})[0], x, weights)


def test_a_window_of_zeros_gives_zero():
    x = generate_input(np.s_[:, :, 2:9, 3:], 0)
    y = create_compiled_session(build_convolution()).run(None, {"x": x})[0]
    assert not y[:, :, 3:8, 4:].any()
    assert_accurate(y, x)


def test_results_depend_on_neither_the_batch_nor_the_thread_count(monkeypatch):
    pool = ThreadPool(3)
    monkeypatch.setattr(executable, "get_shared_pool", lambda threads: pool)
    x = generate_floats(3, CHANNEL_COUNT, 30, 29)
    x[1, 5, ::7, ::9] = -9999
    x[2] *= 1e12
    x[2, :, 9, 9] = np.nan
    single_threaded = create_compiled_session(build_convolution(), threads=1)
    expected = np.concatenate([single_threaded.run(None, {"x": image[None]})[0] for image in x])
    for thread_count in (1, 2, 3):
        actual = create_compiled_session(build_convolution(), threads=thread_count).run(None, {"x": x})[0]
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("shape", [(16, 16), (13, 14), (15, 5), (1, 1)])
def test_sparse_activations_take_no_fallback(shape, monkeypatch):
    """With the fallback's kernel left out, a flagged patch would be wrong."""
    schedule_winograd = scheduler.schedule_winograd

    def schedule_without_fallback(*arguments):
        input_transform, batched_gemm, _, output_transform = schedule_winograd(*arguments)
        return [input_transform, batched_gemm, output_transform]

    monkeypatch.setattr(scheduler, "schedule_winograd", schedule_without_fallback)
    x = np.maximum(np.random.default_rng(0).standard_normal((8, CHANNEL_COUNT, *shape), np.float32) - 0.5, 0)
    x[:, :, 2::4, 2::4] = 0  # The bound from a patch's centre is 0, so its windows must be measured.
    assert_accurate(create_compiled_session(build_convolution()).run(None, {"x": x})[0], x)


CONV = "Conv <pads=[1,1,1,1]>"
FUSED_GRAPHS = {
    "bias and activation": f"c = {CONV} (x, f, b) y = Relu(c)",
    "residual": f"c = {CONV} (x, g) y = Add(c, x)",
    "chain": f"c = {CONV} (x, g) r = Relu(c) y = {CONV} (r, f)",
    "concatenation": f"c = {CONV} (x, f) y = Concat <axis=1> (x, c)",
    "pooling": f"c = {CONV} (x, f) y = AveragePool <kernel_shape=[3,3], pads=[1,1,1,1]> (c)",
    "transposed views": f"t = Transpose <perm=[0,1,3,2]> (x) c = {CONV} (t, f) y = Transpose <perm=[0,2,3,1]> (c)",
    "transposed convolution": "y = ConvTranspose <pads=[1,1,1,1]> (x, g)",
    "float16 weights": f"k = Cast <to=1> (half) y = {CONV} (x, k)",
}


@pytest.mark.parametrize("name", FUSED_GRAPHS)
def test_fused_graphs_agree_with_the_reference(name):
    square = generate_floats(CHANNEL_COUNT, CHANNEL_COUNT, 3, 3) / 20
    weights = {"f": WEIGHTS * 20, "g": square, "b": (FILTER_COUNT,), "half": square.astype(np.float16)}
    source = build_model(f"({INPUT}) => (y) {{ {FUSED_GRAPHS[name]} }}", **weights)
    session = create_compiled_session(source)
    reference = tenonrt.InferenceSession(source, providers=[REFERENCE])
    (clean,) = reference.run(None, {"x": generate_input(REGIONS["one element"], 0)})
    (marked,) = reference.run(None, {"x": generate_input(REGIONS["one element"], np.nan)})
    outside = ~np.isnan(marked)
    for outlier in (-9999, 1e20, LOWEST, np.inf, np.nan):
        (actual,) = session.run(None, {"x": generate_input(REGIONS["one element"], outlier)})
        np.testing.assert_allclose(actual[outside], clean[outside], atol=1e-5 * np.abs(clean).max(), rtol=0)
    np.testing.assert_array_equal(np.isnan(actual), ~outside)
