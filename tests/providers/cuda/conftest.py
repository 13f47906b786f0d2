import gc
from contextlib import nullcontext

import pytest

import tenonrt
from tests.support.simulated_gpu import simulate_gpu
from tests.support.simulated_gpu.sessions import CUDA

HAS_GPU = CUDA in tenonrt.get_available_providers()


@pytest.fixture
def gpu():
    """The simulated GPU. Its `GpuSimulator` records the CUDA calls."""
    with simulate_gpu() as simulator:
        yield simulator


@pytest.fixture
def any_gpu(cache):
    """A real GPU if there is one. On the simulated GPU, NVRTC must also compile each kernel of the test."""
    with nullcontext() if HAS_GPU else simulate_gpu() as simulator:
        yield
        if simulator:
            simulator.compile_with_nvrtc(cache.mkdir("nvrtc"))


@pytest.fixture
def garbage_collected():
    """For tests that count the memory in use."""
    gc.collect()


def pytest_itemcollected(item):
    if "any_gpu" in item.fixturenames:
        item.add_marker("on_any_gpu")
