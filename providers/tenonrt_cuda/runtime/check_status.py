"""Reports a kernel's failed runtime check to Python without an additional synchronization.

Each thread has a report in page-locked memory, which its kernels write only when a check fails. The thread reads it
whenever it synchronizes anyway. A flag in device memory admits only the first failure, and disables later scatters.
"""

from __future__ import annotations

import ctypes
import itertools
import threading
import weakref

from tenonrt.errors import InvalidOperand
from tenonrt_cuda.libraries.driver import Driver
from tenonrt_loops.ir.loop_ir import RuntimeCheck

_FailureReport = ctypes.c_int64 * 3
"""The check's ID and its two operands."""
_DeviceStatus = ctypes.c_int64 * 2
"""The flag and the report's address."""
_check_ids = itertools.count(1)
_checks: weakref.WeakValueDictionary[int, RuntimeCheck] = weakref.WeakValueDictionary()


def register_check(check: RuntimeCheck) -> int:
    """Returns a new ID, which identifies `check` until that is garbage-collected."""
    check_id = next(_check_ids)
    _checks[check_id] = check
    return check_id


class CheckStatus(threading.local):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._report_block = driver.allocate(ctypes.sizeof(_FailureReport), pinned=True)
        self._report = _FailureReport.from_address(self._report_block.address)
        self._device_block = driver.allocate(ctypes.sizeof(_DeviceStatus))
        self.address = self._device_block.address
        self._reset()

    def raise_if_failed(self) -> None:
        """Raises a failed check once. All of this thread's kernels must have finished."""
        if not self._report[0]:
            return
        check_id, *operands = self._report
        self._reset()
        check = _checks.get(check_id)
        if check is not None:
            raise InvalidOperand(f"{check.source_node}: {check.message_template.format(*operands)}")

    def _reset(self) -> None:
        driver = self._driver
        status = _DeviceStatus(0, self._report_block.address)
        with driver.select_device():
            driver.copy_async(self.address, ctypes.addressof(status), ctypes.sizeof(status), driver.default_stream)
            driver.default_stream.synchronize()
        self._report[0] = 0
