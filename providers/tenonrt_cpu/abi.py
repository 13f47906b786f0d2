"""The binary interface between Python, the native driver and the generated kernels.

A frame is an array of int64 slots that holds the state of one run. Slot 0 holds 0, and the driver's slots follow. From
`FIRST_OPERAND_SLOT` on, it holds buffer addresses and the values of symbolic dims; `StepTable` assigns those.

A kernel is `status = kernel(frame, operands, chunk, error_values, scratch)`:

- `operands` holds a pair `(slot, addend)` for each operand, whose value is `frame[slot] + addend`. Buffer addresses
  come first, then dims. A constant uses slot 0.
- `chunk` selects a part of the kernel's parallel loop. For `CHUNK_COUNT_QUERY`, the kernel returns its chunk count.
  That call precedes the chunks, so it also runs the step's prologue, unless the step is resuming.
- A `status` above 0 is 1 + the index of a failed runtime check, whose two operands are stored in `error_values`.
- `scratch` is the calling thread's scratch buffer.
"""

KERNEL_SYMBOL = "kernel"
SCRATCH_KEY_SYMBOL = "scratch_key"
"""The driver's variable that holds the key of the threads' scratch buffers."""
CHUNK_COUNT_QUERY = -1

THREAD_COUNT_SLOT = 1
STATUS_SLOT = 2
ERROR_VALUES_SLOT = 3
"""The first of two slots."""
CANCEL_FLAG_SLOT = 5
"""The address of the run's cancellation flag."""
FLUSH_DENORMALS_SLOT = 6
RESUME_SLOT = 7
"""Where a paused step resumes: `PAUSED` for a parallel step, the next chunk for a serial one, and otherwise 0."""
FIRST_OPERAND_SLOT = 8

ENTRY_FRAME_WORDS = 256
ENTRY_WORKSPACE_BYTES = 128 << 10
"""The largest frame and workspace that `run_inline` supports."""
NO_SCRATCH = -1
"""The status of a run whose thread could not allocate its scratch buffer."""

# The int64 words of a thread group. Words that different threads write are 128 bytes apart, to avoid false sharing.
GROUP_COMPLETED_COUNT = 0
GROUP_HAS_FAILED = 1
GROUP_THREAD_COUNT = 2
GROUP_FIRST_QUEUE = 16
QUEUE_WORDS = 16

# The words of a queue, after its range. They share its cache line, so one transfer gives a thread the whole step.
QUEUE_GROUP = 1
QUEUE_INDEX = 2
QUEUE_FRAME = 3
QUEUE_STEP = 4
QUEUE_THREAD_COUNT = 5
QUEUE_PAUSED_RANGE = 6
QUEUE_MAILBOX = 7

# The words of a worker's mailbox.
MAILBOX_QUEUE = 0
MAILBOX_SPIN_NANOSECONDS = 1
MAILBOX_IS_ASLEEP = 2
MAILBOX_LOCK = 3
MAILBOX_ACQUIRE_FUNCTION = 4
MAILBOX_RELEASE_FUNCTION = 5
MAILBOX_WORDS = 16
