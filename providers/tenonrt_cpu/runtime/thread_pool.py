"""The process's worker threads: Python threads that spend their time in generated code, without the GIL."""

from __future__ import annotations

import ctypes
import threading
from contextlib import suppress

from tenonrt.platform import count_usable_cores, count_usable_cpus, create_native_lock, register_fork_hooks
from tenonrt.plugin import address_of, aligned_bytes
from tenonrt_cpu.abi import (
    GROUP_FIRST_QUEUE,
    MAILBOX_ACQUIRE_FUNCTION,
    MAILBOX_LOCK,
    MAILBOX_QUEUE,
    MAILBOX_RELEASE_FUNCTION,
    MAILBOX_SPIN_NANOSECONDS,
    MAILBOX_WORDS,
    QUEUE_GROUP,
    QUEUE_INDEX,
    QUEUE_MAILBOX,
    QUEUE_WORDS,
)
from tenonrt_cpu.runtime.driver_entry import Driver, get_driver

_SPIN_NANOSECONDS = 1_000_000
"""How long each worker may spin after a run, in case another follows."""
_WORD_BYTES = 8


def _allocate_words(count: int) -> tuple[memoryview, int]:
    """Zeroed int64 words and their address. They are never freed, because a late worker may still access them."""
    memory = aligned_bytes(_WORD_BYTES * count)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    return memory.data.cast("q"), address_of(memory)


class _Worker:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._mailbox, self.mailbox_address = _allocate_words(MAILBOX_WORDS)
        lock = create_native_lock()
        self._mailbox[MAILBOX_LOCK] = lock.handle
        self._mailbox[MAILBOX_ACQUIRE_FUNCTION] = lock.acquire_address
        self._mailbox[MAILBOX_RELEASE_FUNCTION] = lock.release_address
        self._thread = self._create_thread()
        self._starter_id = 0

    def assign_queue(self, queue_address: int, spin_nanoseconds: int) -> None:
        """The driver wakes the thread, once the run has released the GIL."""
        self._mailbox[MAILBOX_SPIN_NANOSECONDS] = spin_nanoseconds
        self._mailbox[MAILBOX_QUEUE] = queue_address
        if self._thread.ident is None:
            self._starter_id = threading.get_native_id()
            with suppress(RuntimeError):  # If the system allows no more threads, the others steal this queue's chunks.
                self._thread.start()

    def release(self) -> None:
        self._mailbox[MAILBOX_QUEUE] = 0

    def _create_thread(self) -> threading.Thread:
        return threading.Thread(target=self._run_loop, name="tenonrt-worker", daemon=True)

    def _run_loop(self) -> None:
        if threading.get_native_id() == self._starter_id:  # A green thread would block its starter forever.
            return
        self._driver.run_worker(self.mailbox_address)
        self._thread = self._create_thread()  # This one got no scratch buffer, so the next run tries another.


class _ThreadGroup:
    """The work queues of one run's threads."""

    def __init__(self, thread_count: int) -> None:
        word_count = GROUP_FIRST_QUEUE + thread_count * QUEUE_WORDS
        words, self.address = _allocate_words(word_count)
        starts = range(GROUP_FIRST_QUEUE, word_count, QUEUE_WORDS)
        self.queues = [words[start : start + QUEUE_WORDS] for start in starts]
        self.queue_addresses = [self.address + _WORD_BYTES * start for start in starts]
        for index, queue in enumerate(self.queues):
            queue[QUEUE_GROUP] = self.address
            queue[QUEUE_INDEX] = index

    def release(self) -> None:
        """There is nothing to reset: its queues are empty whenever Python runs."""


class ThreadPool:
    """Its only mutable state is `busy`, which changes atomically, so it needs no lock and no signal can corrupt it."""

    def __init__(self, thread_count: int, core_count: int | None = None) -> None:
        self.thread_count = thread_count
        self.core_count = core_count or thread_count
        """The most active threads, unless a run asks for more, and so for several hardware threads of a core."""
        self.busy: dict[_Worker | _ThreadGroup, object] = {}
        """The run that owns each worker or group. A group represents its caller, so this counts the active threads."""
        self.driver = get_driver()
        self._workers = [_Worker(self.driver) for _ in range(thread_count - 1)]
        self._groups: list[_ThreadGroup] = []

    def acquire_workers(self, run: object, max_thread_count: int, spin: bool = True) -> tuple[int, int]:
        """The address and size of a thread group for `run`. It gets workers only for cores that no run is using."""
        busy = self.busy
        group = self._acquire_group(run)
        spin_nanoseconds = _SPIN_NANOSECONDS if spin else 0
        max_busy_count = min(max(self.core_count, max_thread_count), self.thread_count)
        group_size = 1
        for worker in self._workers:
            if group_size == max_thread_count or len(busy) >= max_busy_count:
                break
            if busy.setdefault(worker, run) is run:
                group.queues[group_size][QUEUE_MAILBOX] = worker.mailbox_address
                worker.assign_queue(group.queue_addresses[group_size], spin_nanoseconds)
                group_size += 1
        return group.address, group_size

    def release_workers(self, run: object) -> None:
        """It is idempotent."""
        for resource, owner in self.busy.copy().items():
            if owner is run:
                resource.release()
                del self.busy[resource]

    def _acquire_group(self, run: object) -> _ThreadGroup:
        for group in self._groups:
            if self.busy.setdefault(group, run) is run:
                return group
        self._groups.append(_ThreadGroup(self.thread_count))
        return self._acquire_group(run)


_pools: dict[int, ThreadPool] = {}


def get_shared_pool(thread_count: int = 0) -> ThreadPool:
    """Sessions share one pool, unless `set_global_thread_pool_sizes` has requested another size."""
    return _pools.get(thread_count) or _pools.setdefault(thread_count, _create_pool(thread_count))


def _create_pool(thread_count: int) -> ThreadPool:
    return ThreadPool(thread_count) if thread_count else ThreadPool(count_usable_cpus(), count_usable_cores())


register_fork_hooks(after_in_child=_pools.clear)
