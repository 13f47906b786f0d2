import numpy as np
import onnxruntime
import pytest

from tests.support.compiler import CPU, REFERENCE, build_model, create_compiled_session, generate_floats
from tests.support.guard_pages import install_guard_pages
from tests.support.kernel_cases.regions import generate_region_feeds
from tests.support.models import create_session


def build_roi_align(attributes):
    inputs = "float[b,c,h,w] x, float[n,4] rois, int64[n] i"
    return build_model(f"({inputs}) => (float[] y) {{ y = RoiAlign <{attributes}> (x, rois, i) }}")


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("sampling_ratio", "scale"), [(0, 9.0), (3, 0.5)])
def test_it_matches_onnxruntime_on_regions_larger_than_the_image(mode, sampling_ratio, scale):
    source = build_roi_align(f'mode="{mode}", sampling_ratio={sampling_ratio}, output_height=2, spatial_scale={scale}')
    feeds = generate_region_feeds((2, 3, 5, 7), 30)
    feeds["rois"].sort(axis=1)
    feeds["rois"][:, :2] -= 4
    expected = onnxruntime.InferenceSession(source).run(None, feeds)[0]
    assert np.count_nonzero(expected) > 10
    np.testing.assert_allclose(create_compiled_session(source).run(None, feeds)[0], expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_a_huge_region_takes_bounded_time_and_stays_in_bounds(monkeypatch, sampling_ratio):
    relocate = install_guard_pages(monkeypatch, at_end=True)
    session = create_compiled_session(build_roi_align(f"sampling_ratio={sampling_ratio}, output_width=3"))
    corners = [-3e38, -1e19, -1e9, 0, 1e9, 1e19, 3e38]
    rois = np.float32([[low, low, high, high] for low in corners for high in corners])
    feeds = {"x": relocate(generate_floats(1, 5, 4, 6)), "rois": rois, "i": np.zeros(len(rois), np.int64)}
    (y,) = session.run(None, feeds)
    assert np.abs(y).max() <= 1


@pytest.mark.parametrize("provider", [CPU, REFERENCE])
def test_a_sample_outside_the_image_reads_no_pixel(provider):
    feeds = {"x": np.full((1, 1, 2, 2), np.inf, np.float32), "rois": np.float32([[9, 9, 12, 12]]), "i": np.int64([0])}
    assert create_session(build_roi_align("sampling_ratio=2"), [provider]).run(None, feeds)[0].tolist() == [[[[0]]]]
