"""The `Device` for one GPU: allocation, transfers and stream ordering. Its tensors are CuPy arrays."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenonrt.plugin import (
    HOST,
    Allocator,
    Block,
    Device,
    DType,
    InvalidArgument,
    Lease,
    Memory,
    Run,
    Unpooled,
    type_name,
)
from tenonrt_cuda.codegen.writer import VECTOR_BYTES
from tenonrt_cuda.libraries.driver import Stream
from tenonrt_cuda.runtime.buckets import round_bytes_to_bucket
from tenonrt_cuda.runtime.stream_queue import StreamQueue, get_shared_state
from tenonrt_loops.ir.dtypes import SUPPORTED_DTYPES

_MAX_STAGED_BYTES = 32 << 20
"""A larger transfer uses pageable memory directly, without a page-locked staging buffer."""
_MAX_UPLOADS_IN_FLIGHT = 256
_MAX_BYTES_IN_FLIGHT = 128 << 20


class CudaDevice(Device):
    """Allocates tensors from `allocator`, or by default directly from CUDA, and staging buffers from `staging`."""

    allocator: Allocator

    def __init__(
        self,
        device_id: int,
        allocator: Allocator | None = None,
        staging: Allocator | None = None,
        user_stream: int = 0,
        *,
        has_own_stream: bool = False,
    ) -> None:
        self.memory = Memory("cuda", device_id)
        self.shared = get_shared_state(device_id)
        self.driver = self.shared.driver
        self.queue = (
            StreamQueue(self.driver, self.driver.create_stream()) if has_own_stream else self.shared.default_queue
        )
        self.allocator = allocator or Unpooled(self)
        self._staging = staging or self.shared.staging
        self._user_stream = self.driver.wrap_external_stream(user_stream) if user_stream else None

    def allocate(self, size: int) -> Block:
        return self.driver.allocate(size)

    def empty(self, shape: Sequence[int], dtype: DType) -> Any:
        block = self.lease_block(math.prod(shape) * dtype.itemsize)
        return self.wrap(block.address, shape, dtype, block.owner)

    def upload(self, value: Any) -> Any:
        """The copy may be asynchronous, but the caller may modify `value` as soon as this returns."""
        # The size is bucketed, so that inputs of similar sizes leave the workspace at the same address.
        block = self.lease_block(round_bytes_to_bucket(value.nbytes))
        tensor = self.wrap(block.address, value.shape, value.dtype, block.owner)
        if value.nbytes > _MAX_STAGED_BYTES:
            contiguous = np.ascontiguousarray(value)
            self._copy_bytes(self.address(tensor), HOST.address(contiguous), contiguous.nbytes)
            self._synchronize_queue()
            return tensor
        queue = self.queue
        pending_bytes = sum(upload.nbytes for upload in queue.pending_uploads)
        if len(queue.pending_uploads) >= _MAX_UPLOADS_IN_FLIGHT or pending_bytes > _MAX_BYTES_IN_FLIGHT:
            self._synchronize_queue()
        staging = self._allocate_staging(value)
        np.copyto(staging, value)
        with queue.lock:
            self._copy_bytes(self.address(tensor), HOST.address(staging), value.nbytes)
            queue.pending_uploads.append(staging)
        return tensor

    def download(self, value: Any) -> Any:
        return self.download_all([value])[0]

    def download_all(self, values: Sequence[Any]) -> list[Any]:
        """A copy to pageable memory blocks, so several downloads use staging buffers, up to `_MAX_STAGED_BYTES`."""
        results = [HOST.empty(value.shape, value.dtype) for value in values]
        targets = []
        free_bytes = _MAX_STAGED_BYTES
        for result in results:
            if len(results) > 1 and result.nbytes <= free_bytes:
                targets.append(self._allocate_staging(result))
                free_bytes -= result.nbytes
            else:
                targets.append(result)
        try:
            for target, source in zip(targets, map(self.ensure_aligned, values)):
                self._copy_bytes(HOST.address(target), self.address(source), target.nbytes)
        finally:
            self.synchronize()
        for result, target in zip(results, targets):
            if target is not result:
                np.copyto(result, target)
        return results

    def upload_weight(self, weight: NDArray[Any]) -> Any:
        """Uploads `weight` outside any arena. Equal weights are deduplicated across plans and sessions."""
        contiguous = np.ascontiguousarray(weight)
        key = weight.dtype, weight.shape, hashlib.sha256(contiguous.reshape(-1).view(np.uint8).data).digest()
        tensor = self.shared.weights.get(key)
        if tensor is None:
            block = self.allocate(contiguous.nbytes)
            self._copy_bytes(block.address, HOST.address(contiguous), contiguous.nbytes)
            self._synchronize_queue()
            tensor = self.wrap(block.address, weight.shape, weight.dtype, block.owner)
            self.shared.weights[key] = tensor
        return tensor

    def download_weight(self, tensor: Any) -> NDArray[Any]:
        """Unlike `download`, it leaves a failed runtime check for the next synchronization to raise."""
        weight = HOST.empty(tensor.shape, tensor.dtype)
        self._copy_bytes(HOST.address(weight), self.address(tensor), weight.nbytes)
        self._synchronize_queue()
        return weight

    def copy(self, target: Any, source: Any) -> None:
        """Copies on the default stream, so that later runs of every session see the result."""
        self._copy_tensor(target, source, self.driver.default_stream)

    def copy_on_session_stream(self, target: Any, source: Any) -> None:
        self._copy_tensor(target, source, self.queue.stream)

    def is_aligned(self, tensor: Any) -> bool:
        """Whether `tensor` is contiguous, and aligned for vector loads."""
        return tensor.flags.c_contiguous and tensor.data.ptr % VECTOR_BYTES == 0

    def ensure_aligned(self, tensor: Any) -> Any:
        if self.is_aligned(tensor):
            return tensor
        result = self.empty(tensor.shape, tensor.dtype)
        self.copy_on_session_stream(result, tensor)
        return result

    def wrap(self, address: int, shape: Sequence[int], dtype: DType, owner: Any) -> Any:
        if dtype not in SUPPORTED_DTYPES and dtype.kind != "c":
            raise InvalidArgument(f"A CUDA device cannot hold {type_name(dtype)}. Keep that value on the CPU.")
        return self.driver.wrap(address, shape, dtype, owner)

    def address(self, tensor: Any) -> int:
        return tensor.data.ptr

    def from_dlpack(self, source: Any) -> Any:
        with self.driver.select_device(), self.driver.default_stream:
            return self.driver.library.from_dlpack(source)

    def synchronize(self) -> None:
        """Waits for the stream, and raises a failed runtime check of this thread's kernels."""
        self._synchronize_queue()
        self.shared.status.raise_if_failed()

    def order_before_other_sessions(self, run: Run) -> None:
        """If `run` is asynchronous, orders it before later work of other sessions, which may read its outputs."""
        is_asynchronous = run.options.get_config_entry("disable_synchronize_execution_providers") == "1"
        if is_asynchronous and self.queue is not self.shared.default_queue:
            with self.driver.select_device():
                self.driver.default_stream.wait_event(self.queue.stream.record())

    @contextmanager
    def use_kernel_stream(self) -> Iterator[Stream]:
        """Yields the stream for kernels. Memory is reused in the queue's order, so a user stream is ordered with it."""
        queue = self.queue
        user_stream = self._user_stream
        with (
            queue.lock,
            self.driver.select_device(),
            nullcontext() if user_stream is None else _order_streams(user_stream, queue.stream),
        ):
            yield queue.stream if user_stream is None else user_stream

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Makes CuPy's functions use this device, its stream and its allocator."""
        with self._order_with_user_stream(), self.queue.stream, self.driver.use_allocator(self.lease_block):
            yield

    @contextmanager
    def _order_with_user_stream(self) -> Iterator[None]:
        user_stream = self._user_stream
        with (
            self.driver.select_device(),
            nullcontext() if user_stream is None else _order_streams(self.queue.stream, user_stream),
        ):
            yield

    def _copy_tensor(self, target: Any, source: Any, stream: Stream) -> None:
        if target.flags.c_contiguous and source.flags.c_contiguous:
            with self._order_with_user_stream():
                self.driver.copy_async(self.address(target), self.address(source), source.nbytes, stream)
        else:
            with self.computing(), stream:
                self.driver.library.copyto(target, source)

    def _synchronize_queue(self) -> None:
        with self.driver.select_device():
            self.queue.synchronize()

    def _allocate_staging(self, template: NDArray[Any]) -> NDArray[Any]:
        lease = Lease(self._staging, self._staging.take(template.nbytes))
        return HOST.wrap(lease.block.address, template.shape, template.dtype, lease)

    def lease_block(self, size: int) -> Block:
        lease = Lease(self.allocator, self.allocator.take(size))
        return Block(lease.block.address, size, lease)

    def _copy_bytes(self, target: int, source: int, size: int) -> None:
        with self.driver.select_device():
            self.driver.copy_async(target, source, size, self.queue.stream)


@contextmanager
def _order_streams(stream: Stream, other: Stream) -> Iterator[None]:
    """Orders the enclosed work on `stream` after all earlier work on `other`, and before all its later work."""
    stream.wait_event(other.record())
    try:
        yield
    finally:
        other.wait_event(stream.record())


@cache
def get_default_device(device_id: int) -> CudaDevice:
    """Returns the device for values and arenas that belong to no session."""
    return CudaDevice(device_id)
