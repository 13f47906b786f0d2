"""A kernel whose result is a literal in some rows does not read the operands of those rows."""

import ctypes
import mmap
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

from tests.support.compiler import assert_matches_reference, build_model, create_compiled_session, generate_floats
from tests.support.guard_pages import allocate_guarded_bytes

ROW_SIZE = mmap.PAGESIZE // 4
ROW_COUNT = 70
OPERATIONS = {"gemm": "MatMul(x, w)", "softmax": "Softmax(x)"}


def build_predicated_model(operation):
    text = f"""(float[n,{ROW_SIZE}] x, bool[n,1] is_live) => (float[] y) {{
        result = {OPERATIONS[operation]} y = Where(is_live, result, fill) }}"""
    return build_model(text, w=(ROW_SIZE, 37), fill=np.array(7, np.float32))


def check_dead_rows_are_unread():
    """Reading one of the protected rows ends the process."""
    is_live = np.ones((ROW_COUNT, 1), bool)
    is_live[10:60] = False
    x = allocate_guarded_bytes(ROW_COUNT * mmap.PAGESIZE, at_end=False).view(np.float32).reshape(ROW_COUNT, -1)
    readable = generate_floats(ROW_COUNT, ROW_SIZE)
    x[:] = readable
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(x[20].ctypes.data), 30 * mmap.PAGESIZE, 0) == 0
    for operation in OPERATIONS:
        session = create_compiled_session(build_predicated_model(operation))
        actual, expected = (session.run(None, {"x": feed, "is_live": is_live}) for feed in (x, readable))
        np.testing.assert_array_equal(actual, expected)


def test_dead_rows_are_not_read():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(check_dead_rows_are_unread).result()


@pytest.mark.parametrize("operation", OPERATIONS)
def test_dead_rows_hold_the_literal(operation):
    rows = np.arange(ROW_COUNT)[:, None]
    masks = [rows < 0, rows >= 0, rows == 0, rows == ROW_COUNT - 1, rows % 23 == 9, rows[:1] < 0, rows[:0] < 0]
    runs = [{"x": generate_floats(len(mask), ROW_SIZE), "is_live": mask} for mask in masks]
    assert_matches_reference(build_predicated_model(operation), runs)
