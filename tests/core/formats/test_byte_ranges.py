"""Tensors' bytes are the same whether one thread reads them or several."""

import io
import os
import threading

import numpy as np
import pytest

from tenonrt._formats.onnx import byte_ranges
from tenonrt._formats.onnx.byte_ranges import ByteRange, read_byte_ranges

CONTENTS = np.random.default_rng(0).bytes(10_000)
RANGES = [ByteRange(7000, 3000), ByteRange(5, 0), ByteRange(3, 4321), ByteRange(100, 1), ByteRange(0, 1000)]


@pytest.fixture(params=["file", "memory"])
def stream(request, tmp_path, monkeypatch):
    monkeypatch.setattr(byte_ranges, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(byte_ranges, "count_usable_cpus", lambda: 3)
    path = tmp_path / "data"
    path.write_bytes(CONTENTS)
    with path.open("rb") if request.param == "file" else io.BytesIO(CONTENTS) as opened:
        yield opened


def assert_reads_ranges(stream):
    actual = [array.tobytes() for array in read_byte_ranges(stream, RANGES)]
    assert actual == [CONTENTS[offset : offset + size] for offset, size in RANGES]


def test_each_array_has_its_range(stream):
    assert_reads_ranges(stream)


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="One thread reads on this system.")
@pytest.mark.parametrize("stream", ["file"], indirect=True)
def test_several_threads_read_a_file_and_continue_after_short_reads(stream, monkeypatch):
    threads = set()
    preadv = os.preadv

    def read_partially(descriptor, buffers, offset):
        threads.add(threading.current_thread())
        return preadv(descriptor, [buffers[0][:300]], offset)

    monkeypatch.setattr(os, "preadv", read_partially)
    assert_reads_ranges(stream)
    assert len(threads) == 3


@pytest.mark.parametrize("index", [0, len(RANGES)])
def test_a_range_past_the_end_is_an_error_on_any_thread(stream, index):
    ranges = [*RANGES[:index], ByteRange(9900, 101), *RANGES[index:]]
    with pytest.raises(ValueError, match="100 bytes were left where 101 should be"):
        read_byte_ranges(stream, ranges)
    assert "tenonrt-loader" not in [thread.name for thread in threading.enumerate()]
