import pytest

from tests.benchmarks.batch import FORMATS, measure_in_subprocess, write_rows
from tests.plugins.tools.batch.small_jobs import serialize_model

L1_NORM_GRAPH = "(float[N, 30] X) => (float[N, 1] y) { y = ReduceL1<axes = [1]>(X) }"
MAX_GROWTH_MIB = 60


@pytest.mark.full
@pytest.mark.parametrize(("suffix", "use_dask"), [*((suffix, False) for suffix in FORMATS), ("parquet", True)])
def test_peak_memory_does_not_grow_with_the_row_count(suffix, use_dask, tmp_path):
    """The larger data set holds 170 MiB of floats."""
    small_source = tmp_path / f"small.{suffix}"
    large_source = tmp_path / f"large.{suffix}"
    write_rows(small_source, 150_000)
    write_rows(large_source, 1_500_000)
    small, large = measure_in_subprocess(serialize_model(L1_NORM_GRAPH), [small_source, large_source], use_dask)
    large_source.unlink()
    assert large.peak_mib - small.peak_mib < MAX_GROWTH_MIB
    assert large.worker_peak_mib - small.worker_peak_mib < MAX_GROWTH_MIB
