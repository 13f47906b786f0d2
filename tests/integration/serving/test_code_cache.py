"""The cache on disk, which all providers share: its size, and what may happen to it."""

import gc
import hashlib
import itertools
import os
import resource
import signal

import numpy as np
import pytest

import tenonrt
from tenonrt_cpu.llvm import code_cache
from tenonrt_loops.disk_cache import load_or_build
from tests.integration.serving.harness import (
    assert_outputs_equal,
    inject_at_file_operation,
    kill_self,
    raise_read_only_error,
    start_forked_process,
    wait_for_exit_code,
)
from tests.support.compiler import build_model, create_compiled_session, generate_floats
from tests.support.memory_usage import MIB


@pytest.fixture
def code_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("TENONRT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TENONRT_CACHE_MIB", "1")
    return tmp_path / "code"


def make_key(index):
    return hashlib.sha256(str(index).encode()).hexdigest()


def fetch_entry(index, size=20_000):
    """Whether it had to be built."""
    built = []
    contents = np.random.default_rng(index).bytes(size)
    assert load_or_build(make_key(index), lambda: built.append(True) or contents) == contents
    return bool(built)


def get_directory_size(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


def build_add_model(addend):
    return create_compiled_session(build_model("(float[n] x) => (y) { y = Add(x, w) }", w=np.array(addend, np.float32)))


def test_it_stays_within_its_limit_and_keeps_what_is_used(code_directory):
    fetch_entry(0)
    for index in range(1, 150):
        assert fetch_entry(index)
        os.utime(
            code_directory / make_key(index), (index, index)
        )  # The file system's clock is too coarse to order them.
        assert not fetch_entry(0) and get_directory_size(code_directory) <= MIB
    assert get_directory_size(code_directory) > 0.8 * MIB and not fetch_entry(149) and fetch_entry(1)


def test_only_its_own_files_are_ever_removed(code_directory):
    fetch_entry(0)
    (code_directory / "notes.txt").write_bytes(bytes(2 * MIB))
    temporary_file = code_directory / f"{make_key(0)}.{'0' * 16}"
    temporary_file.write_bytes(b"left by a killed process")
    for path in code_directory.iterdir():
        os.utime(path, (0, 0))
    for index in range(1, 70):
        fetch_entry(index)
    assert (code_directory / "notes.txt").exists() and not temporary_file.exists()


@pytest.mark.parametrize(("limit", "size"), [("0", 10), ("1", 2 * MIB)])
def test_what_cannot_fit_is_not_written(code_directory, monkeypatch, limit, size):
    fetch_entry(0)
    monkeypatch.setenv("TENONRT_CACHE_MIB", limit)
    assert fetch_entry(1, size) and fetch_entry(1, size) and not fetch_entry(0)


def test_a_limit_that_is_no_number_is_named(code_directory, monkeypatch):
    monkeypatch.setenv("TENONRT_CACHE_MIB", "1G")
    with pytest.raises(tenonrt.InvalidArgument, match=r"TENONRT_CACHE_MIB must be a whole number .* not '1G'"):
        build_add_model(-71.5)


@pytest.mark.parametrize("damage", ["another's contents", "zeros", "a folder"])
def test_a_damaged_entry_is_never_used(code_directory, damage):
    fetch_entry(0), fetch_entry(1)
    entry = code_directory / make_key(0)
    other = (code_directory / make_key(1)).read_bytes()
    entry.unlink()
    entry.mkdir() if damage == "a folder" else entry.write_bytes(bytes(len(other)) if damage == "zeros" else other)
    assert fetch_entry(0)
    assert len(list(code_directory.iterdir())) == 2


@pytest.mark.parametrize("fault", [kill_self, raise_read_only_error])
def test_a_fault_at_each_file_operation(code_directory, fault):
    def fill(operation_index):
        reached = []
        inject_at_file_operation(operation_index, lambda: reached.append(True) or fault())
        fetch_entry(0), fetch_entry(100 + operation_index)
        os._exit(3 if reached else 0)

    fetch_entry(0)
    for operation_index in itertools.count():
        end = wait_for_exit_code(start_forked_process(fill, operation_index))
        assert end in (0, 3, -signal.SIGKILL) and not fetch_entry(0)
        if end == 0:
            break
        fetch_entry(100 + operation_index)
    assert operation_index >= 5 and not fetch_entry(100 + operation_index)


def test_a_full_disk_costs_only_time(code_directory):
    def load():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
        assert_outputs_equal(build_add_model(-72.5), {"x": generate_floats(9)}, [generate_floats(9) - 72.5])

    assert wait_for_exit_code(start_forked_process(load)) == 0
    assert not list(code_directory.iterdir())


def test_two_processes_fill_and_trim_one_cache(code_directory):
    def fill():
        for index in range(200):
            fetch_entry(index)
        for addend in np.arange(-80.5, -75):
            assert_outputs_equal(
                build_add_model(addend), {"x": generate_floats(9)}, [generate_floats(9) + np.float32(addend)]
            )

    assert list(map(wait_for_exit_code, [start_forked_process(fill), start_forked_process(fill)])) == [0, 0]
    assert get_directory_size(code_directory) <= MIB * (1 + 1 / 16) and not list(code_directory.glob("*.*"))
    assert not fetch_entry(199)


def test_code_is_unloaded_once_no_session_uses_it(monkeypatch):
    build_add_model(1)  # The driver is loaded once, and must not count.
    for name, value in {"_libraries": {}, "MAX_UNUSED_LIBRARIES": 2, "_LOADS_PER_EVICTION": 1}.items():
        monkeypatch.setattr(code_cache, name, value)
    kept = build_add_model(-90.5)
    for addend in np.arange(-100.5, -93):
        build_add_model(addend)
        gc.collect()
    assert len(code_cache._libraries) == 4
    for session, addend in [(kept, -90.5), (build_add_model(-100.5), -100.5)]:
        assert_outputs_equal(session, {"x": generate_floats(9)}, [generate_floats(9) + addend])
