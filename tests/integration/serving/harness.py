"""Models, child processes and fault injection for the tests of a long-lived process."""

import errno
import inspect
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_equal  # Not lazily: a fork must not meet another thread in this import.

from tenonrt_cpu.llvm.loaded_functions import LoadedFunctions, ObjectCode
from tenonrt_cpu.llvm.machine import get_host_machine, link_object
from tests.support.compiler import build_model, generate_floats

MLP_MODEL = build_model(
    "(float[n,200] x) => (float[n,200] y) { p = MatMul(x, u) q = Tanh(p) r = MatMul(q, v) y = Add(r, x) }",
    u=(200, 333),
    v=(333, 200),
)
# Compiled code on both sides of a graph break, which a reduction along a computed axis causes. It is always 1.
# The first run plans the second stage, because that plan is specialized on the axis.
GRAPH_BREAK_MODEL = build_model(
    """(float[n,200] x) => (y) { p = MatMul(x, u) q = Tanh(p) s = ReduceMax <keepdims=0> (x, last) c = Greater(s, zero)
    r = Compress <axis=0> (q, c) t = Compress <axis=0> (p, c) a = Add(r, t)
    m = ReduceMax <keepdims=0> (s) f = Greater(m, zero) k = Cast <to=7> (f) axis = Max(k, last)
    mean = ReduceMean(a, axis) b = Sub(a, mean) y = MatMul(b, v) }""",
    u=(200, 333),
    v=(333, 200),
    last=np.array([1]),
    zero=np.zeros((), np.float32),
)
FEEDS = {"x": generate_floats(300, 200)}
_FILE_EVENTS = {"open", "os.rename", "os.link", "os.remove", "os.chmod", "os.utime"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc, or Linux's limits")


def build_uncached_model(text="(float[n] x) => (y) { y = Add(x, w) }"):
    """A model whose kernel no process has compiled, and its random scalar `w`."""
    addend = np.array(int.from_bytes(os.urandom(3)), np.float32)
    return build_model(text, w=addend), addend


def load_uncached(description, generate, *names):
    """Stands in for `code_cache.load_functions` where a test has patched a generator."""
    code = get_host_machine().compile(generate(get_host_machine()))
    library = link_object(code, *names)
    return LoadedFunctions(ObjectCode(code, names), [library[name] for name in names], library)


def start_forked_process(function, *arguments):
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments, daemon=True)
    child.start()
    return child


def wait_for_exit_code(child):
    """Returns the exit code of `child`, and kills it if it hangs."""
    child.join(120)
    if child.exitcode is None:
        child.kill()
    return child.exitcode


def run_in_new_process(function, *arguments):
    """Isolates the heap, address space and loaded code from other tests. A crash raises `BrokenProcessPool`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def assert_outputs_equal(session, feeds, expected):
    assert_equal(session.run(None, feeds), expected)


def inject_at_file_operation(index, action):
    """Calls `action` at the file operation with that `index`. The audit hook lasts until the process exits."""
    countdown = iter(range(index, -1, -1))
    sys.addaudithook(lambda event, arguments: event in _FILE_EVENTS and next(countdown, 1) == 0 and action())


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_read_only_error():
    raise OSError(errno.EROFS, os.strerror(errno.EROFS))


def _is_finalizer(frame):
    return frame.f_code.co_name == "__del__" or frame.f_code.co_flags & inspect.CO_GENERATOR


class ExceptionInjector:
    """Raises `error` at the point with that `index` among those where a signal can: function entries and C returns."""

    def __init__(self, index, error):
        self._remaining = index
        self._error = error

    def __enter__(self):
        sys.setprofile(self._count)

    def __exit__(self, error_type, error, traceback):
        sys.setprofile(None)

    def _count(self, frame, event, argument):
        is_product_code = frame.f_globals.get("__name__", "tenonrt's generated code").startswith("tenonrt")
        # Python prints and drops what a finalizer raises, and a generator that is being closed is one.
        dropped = any(map(_is_finalizer, filter(None, [frame, frame.f_back])))
        # From Python 3.14 a lock's `__enter__` is seen as a call, which returns before `with` can see an exception.
        entering = event == "c_return" and argument.__name__ == "__enter__"
        if is_product_code and event in ("call", "c_return") and not dropped and not entering:
            self._remaining -= 1
            if self._remaining == -1:
                raise self._error

    @property
    def has_raised(self):
        return self._remaining < 0
