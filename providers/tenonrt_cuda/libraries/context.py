"""One GPU's cuBLASLt and cuDNN handles, and the cache of the algorithm selected for each problem."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping
from functools import cache, cached_property, partial
from typing import Any

from tenonrt_cuda.libraries.autotuner import select_algorithm
from tenonrt_cuda.libraries.driver import Driver, Stream, get_driver
from tenonrt_cuda.libraries.problem import Algorithm, AlgorithmCandidates, LibraryOperation, Problem
from tenonrt_cuda.lru_cache import LruCache

_MAX_PROBLEMS = 4096


class LibraryContext:
    """`lock` guards every library call, because all streams share the handles and descriptors."""

    def __init__(self, driver: Driver) -> None:
        self.lock = threading.RLock()
        self._driver = driver
        self._warn_once = cache(logging.getLogger("tenonrt.cuda").warning)
        self.algorithms: LruCache[Problem, Algorithm | None] = LruCache(_MAX_PROBLEMS)

    def get_algorithm(self, problem: Problem, addresses: Mapping[str, int], stream: Stream) -> Algorithm | None:
        """Returns None if `problem` is unsupported. Autotuning may overwrite the output at `addresses`."""
        with self.lock:
            if problem not in self.algorithms:
                self.algorithms.put(problem, self._choose_algorithm(problem, addresses, stream))
            return self.algorithms.find(problem)

    def _choose_algorithm(self, problem: Problem, addresses: Mapping[str, int], stream: Stream) -> Algorithm | None:
        measure = None if problem.precision.deterministic else partial(self._measure_algorithm, addresses, stream)
        description = f"{self._driver.name} {problem}"
        if problem.operation is LibraryOperation.GEMM:
            return select_algorithm(self._list_candidates(problem), description, measure)
        try:
            algorithm = select_algorithm(self._list_candidates(problem), description, measure)
        except (ImportError, OSError, RuntimeError) as error:
            self._warn_once(f"cuDNN failed, so {problem.operation} runs in much slower generated kernels: {error!r}")
            return None
        is_fused = len(problem.layouts) > 3 or dict(problem.settings).get("relu")
        if algorithm is None and problem.operation is LibraryOperation.CONVOLUTION and not is_fused:
            self._warn_once("cuDNN has no engine for a convolution, so it runs in a much slower generated kernel.")
        return algorithm

    def _list_candidates(self, problem: Problem) -> AlgorithmCandidates:
        match problem.operation:
            case LibraryOperation.GEMM:
                list_algorithms = self._cublaslt.list_gemms
            case LibraryOperation.CONVOLUTION:
                list_algorithms = self._cudnn.list_convolutions
            case LibraryOperation.ATTENTION:
                list_algorithms = self._cudnn.list_attentions
        return list_algorithms(dict(problem.layouts), problem.precision, **dict(problem.settings))

    def _measure_algorithm(self, addresses: Mapping[str, int], stream: Stream, algorithm: Algorithm) -> float:
        scratch = self._driver.allocate(algorithm.scratch_bytes) if algorithm.scratch_bytes else None
        address = scratch.address if scratch else 0
        return self._driver.measure_launch(lambda stream: algorithm.execute(addresses, address, stream.ptr), stream)

    @cached_property
    def _cublaslt(self) -> Any:
        from tenonrt_cuda.libraries.cublaslt import CublasLt

        return CublasLt()

    @cached_property
    def _cudnn(self) -> Any:
        from tenonrt_cuda.libraries.cudnn import Cudnn  # The frontend imports torch if it is installed.

        return Cudnn()


@cache
def get_library_context(device_id: int) -> LibraryContext:
    return LibraryContext(get_driver(device_id))
