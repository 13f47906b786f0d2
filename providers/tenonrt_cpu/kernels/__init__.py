"""The kernel generators: Python that emits LLVM IR for any vector width. Other plugins may build on them.

`scheduler` selects a generator for each loop IR kernel, and `fusion` then merges scheduled kernels. A generator is a
dataclass that implements `codegen.schedule.KernelSchedule`, and a `schedule_*` function creates it.
"""
