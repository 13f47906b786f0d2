"""All calls into LLVM's code generator and JIT linker."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from tenonrt.platform import list_processor_features, request_amx_permission
from tenonrt.plugin import InterruptibleLock
from tenonrt_cpu.llvm.ir import Module

LLVM_LOCK = InterruptibleLock(blocks_fork=True)
"""Held for one module at a time. llvmlite locks each call too, but that lock is unfair and ignores `terminate`."""
_LIBRARIES_PER_LINKER = 64
_ARM_FEATURES = {"atomics": "lse", "asimdhp": "fullfp16", "asimddp": "dotprod", "i8mm": "i8mm", "bf16": "bf16"}
"""LLVM's name for each of Linux's."""
_library_ids = itertools.count()


@dataclass(frozen=True)
class TargetMachine:
    """A processor to compile for. `cpu_name` only tunes instruction scheduling; `features` selects the instructions."""

    triple: str
    cpu_name: str
    features: str

    @property
    def enabled_features(self) -> frozenset[str]:
        return frozenset(feature[1:] for feature in self.features.split(",") if feature.startswith("+"))

    def create_llvm_machine(self) -> Any:
        with LLVM_LOCK.hold():
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
            target = llvm.Target.from_triple(self.triple)
            return target.create_target_machine(self.cpu_name, self.features, opt=2, reloc="pic", codemodel="small")

    @cached_property
    def _llvm_machine(self) -> Any:
        return self.create_llvm_machine()

    @cached_property
    def _data_layout(self) -> str:
        with LLVM_LOCK.hold():
            return str(self._llvm_machine.target_data)

    def compile(self, module: Module) -> bytes:
        """The object code of `module`."""
        return self._convert_module(module, self.emit_object)

    def emit_assembly(self, module: Module) -> str:
        return self._convert_module(module, self._llvm_machine.emit_assembly)

    def emit_optimized_ir(self, module: Module) -> str:
        return self._convert_module(module, str)

    def emit_object(self, parsed: Any) -> bytes:
        """The object code of a result of `parse_and_optimize`. The caller holds `LLVM_LOCK`."""
        return self._llvm_machine.emit_object(parsed)

    def parse_and_optimize(self, module: Module, resources: ExitStack) -> Any:
        """LLVM's form of `module`, which is valid until `resources` is closed."""
        module.triple = self.triple
        module.data_layout = self._data_layout
        text = str(module)
        with LLVM_LOCK.hold():
            # Each module gets its own context, because the global context never frees a constant.
            context = resources.enter_context(llvm.create_context())
            parsed = resources.enter_context(llvm.parse_assembly(text, context))
            parsed.verify()
            self._optimize(parsed)
        return parsed

    def _convert_module[Result](self, module: Module, convert: Callable[[Any], Result]) -> Result:
        with ExitStack() as resources:
            parsed = self.parse_and_optimize(module, resources)
            with LLVM_LOCK.hold(), resources:
                return convert(parsed)

    def _optimize(self, parsed: Any) -> None:
        """The generators vectorize and unroll, so LLVM need only promote variables to registers and fold constants."""
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_sccp_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, llvm.create_pass_builder(self._llvm_machine, llvm.create_pipeline_tuning_options()))


def emit_object_unlocked(llvm_machine: Any, parsed: Any) -> Any:
    """Generates object code without llvmlite's global lock, and returns a buffer for `take_buffer_contents`.

    LLVM allows that if no other thread uses `llvm_machine` or the context of `parsed`. llvmlite has no public way to
    skip its lock. Without the private `_cfn` the result is the same, but one thread at a time generates code.
    """
    locked_function = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    function = getattr(locked_function, "_cfn", locked_function)
    error_message = ctypes.c_char_p()
    return function(llvm_machine, parsed, True, ctypes.byref(error_message))


def take_buffer_contents(buffer: Any) -> bytes:
    """Copies and frees `buffer`."""
    if not buffer:
        raise RuntimeError("LLVM cannot emit object code for this target machine")
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


@cache
def get_host_machine() -> TargetMachine:
    with LLVM_LOCK.hold():
        triple = llvm.get_process_triple()
        features = _get_arm_features() if triple.startswith(("aarch64", "arm64")) else _get_x86_features()
        return TargetMachine(triple, llvm.get_host_cpu_name(), features)


def _get_x86_features() -> str:
    features: str = llvm.get_host_cpu_features().flatten()
    return features if request_amx_permission() else features.replace("+amx-", "-amx-")


def _get_arm_features() -> str:
    """They come from the operating system, because LLVM omits those that the kernels are selected by.

    A processor's name implies features, so each absent one is disabled explicitly. So is SVE, which is untested.
    """
    try:
        host_features = list_processor_features()
    except OSError:
        host_features = frozenset()
    optional_features = [("+" if name in host_features else "-") + feature for name, feature in _ARM_FEATURES.items()]
    return ",".join(["+neon", *optional_features, "-sve", "-sme"])


@lru_cache(1)
def _get_linker(generation: int) -> Any:
    """A linker leaks 10 KiB per unloaded library until its last library is unloaded, so each `generation` gets its own.

    JITLink puts all sections of a library in one mapping. The default linker, RuntimeDyld, maps each separately, and
    aborts the process if code and constants are further apart than a 32-bit relocation reaches.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def link_object(object_code: bytes, *symbols: str) -> Any:
    """Loads `object_code`. The returned library maps `symbols` to addresses, and unloads the code when it is collected.

    An undefined symbol, such as a compiler-rt routine, raises here and so cannot crash a later call.
    """
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    library_id = next(_library_ids)
    with LLVM_LOCK.hold():
        return builder.link(_get_linker(library_id // _LIBRARIES_PER_LINKER), f"library{library_id}")
