"""The few functions that must be machine code: they catch C++ exceptions, or run after interpreter shutdown."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from tenonrt.plugin import CACHE_LINE, InterruptibleLock

_CPP_RUNTIME = "libc++.1.dylib" if sys.platform == "darwin" else "libstdc++.so.6"
_PERSONALITY = "__gxx_personality_v0"
_STANDARD_EXCEPTION = "_ZTISt9exception"
_WORD = ir.IntType(64)
_POINTER = ir.PointerType()
_NULL = _POINTER(None)
_llvm_lock = InterruptibleLock(blocks_fork=True)  # A child must not inherit llvmlite's own lock while it is held.
MAX_ARGUMENT_COUNT = 4
"""Library functions take at most this many arguments, all in integer registers, so one signature serves them all."""


def _get_function_type(parameter_count: int) -> Any:
    return ir.FunctionType(_POINTER, [_POINTER] * parameter_count)


def _define_function(module: Any, name: str, parameter_count: int) -> tuple[Any, Any]:
    function = ir.Function(module, _get_function_type(parameter_count), name)
    return function, ir.IRBuilder(function.append_basic_block())


def _emit_call(builder: Any, name: str, *arguments: Any) -> Any:
    function_type = ir.FunctionType(_POINTER, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, function_type, name), arguments)


def _cast_to_function(builder: Any, pointer: Any, parameter_count: int) -> Any:
    return builder.inttoptr(builder.ptrtoint(pointer, _WORD), ir.PointerType(_get_function_type(parameter_count)))


def _define_catching_function(module: Any, name: str, exception_type: Any) -> tuple[Any, Any, Any, Any]:
    """Starts a function of (target, result pointer, *arguments). The caller emits its body and its handler."""
    function, builder = _define_function(module, name, 2 + MAX_ARGUMENT_COUNT)
    function.attributes.add("uwtable")
    function.attributes.personality = module.globals[_PERSONALITY]
    handler = ir.IRBuilder(function.append_basic_block())
    landing_pad = handler.landingpad(ir.LiteralStructType([_POINTER, ir.IntType(32)]))
    landing_pad.add_clause(ir.CatchClause(exception_type))
    return function, builder, handler, landing_pad


def _emit_invoke(builder: Any, target: Any, arguments: Any, handler: Any) -> Any:
    normal_block = builder.append_basic_block()
    result = builder.invoke(target, arguments, normal_block, handler.block)
    builder.position_at_end(normal_block)
    return result


def _define_catch_standard(module: Any) -> Any:
    """Defines a function that returns a copy of a `std::exception`'s message, or null if the target returned."""
    function, builder, handler, landing_pad = _define_catching_function(
        module, "catch_standard", module.globals[_STANDARD_EXCEPTION]
    )
    target, result_pointer, *arguments = function.args
    builder.store(
        _emit_invoke(builder, _cast_to_function(builder, target, MAX_ARGUMENT_COUNT), arguments, handler),
        result_pointer,
    )
    builder.ret(_NULL)
    exception = _emit_call(handler, "__cxa_begin_catch", handler.extract_value(landing_pad, 0))
    vtable = handler.load(exception, typ=_POINTER)
    # `what()` follows the two destructors.
    what = handler.load(handler.gep(vtable, [_WORD(2)], source_etype=_POINTER), typ=_POINTER)
    message = _emit_call(handler, "strdup", handler.call(_cast_to_function(handler, what, 1), [exception]))
    _emit_call(handler, "__cxa_end_catch")
    handler.ret(message)
    return function


def _define_guarded_call(module: Any) -> None:
    """Defines `guarded`, which extends `catch_standard` with an empty message for any other exception."""
    function, builder, handler, landing_pad = _define_catching_function(module, "guarded", _NULL)
    builder.ret(_emit_invoke(builder, _define_catch_standard(module), function.args, handler))
    unwind_exception = handler.extract_value(landing_pad, 0)
    with handler.if_then(handler.icmp_unsigned("==", handler.load(unwind_exception, typ=_WORD), _WORD(0))):
        handler.resume(landing_pad)  # Exception class 0 is a forced unwind, which terminates the thread.
    _emit_call(handler, "__cxa_begin_catch", unwind_exception)
    _emit_call(handler, "__cxa_end_catch")
    handler.ret(_emit_call(handler, "calloc", _WORD(1), _WORD(1)))


def _build_module() -> Any:
    module = ir.Module()
    module.triple = llvm.get_process_triple()
    ir.Function(module, _get_function_type(0), _PERSONALITY)
    ir.GlobalVariable(module, _POINTER, _STANDARD_EXCEPTION)
    _define_guarded_call(module)
    function, builder = _define_function(module, "noop", 0)
    builder.ret(_NULL)
    function, builder = _define_function(module, "allocate", 2)
    size = builder.and_(builder.add(builder.ptrtoint(function.args[1], _WORD), _WORD(CACHE_LINE)), _WORD(-CACHE_LINE))
    builder.ret(_emit_call(builder, "aligned_alloc", _WORD(CACHE_LINE), size))
    function, builder = _define_function(module, "deallocate", 2)
    builder.ret(_emit_call(builder, "free", function.args[1]))
    return module


@cache
def _get_engine() -> Any:
    runtime = ctypes.CDLL(_CPP_RUNTIME)
    for name in (_PERSONALITY, _STANDARD_EXCEPTION, "__cxa_begin_catch", "__cxa_end_catch", "_Unwind_Resume"):
        llvm.add_symbol(name, ctypes.cast(runtime[name], ctypes.c_void_p).value)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # `jit` selects the large code model, whose 64-bit relocations reach wherever the sections are mapped.
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0, jit=True)
    module = llvm.parse_assembly(str(_build_module()))
    module.verify()
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return make_immortal(engine)


def get_shim_address(name: str) -> int:
    """The address of `guarded`, `noop`, or the allocator's `allocate` or `deallocate`."""
    with _llvm_lock.hold():
        return _get_engine().get_function_address(name)


def make_immortal(target: Any) -> Any:
    """A library's static destructors run after Python has freed its objects, and must still find `target`."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(target))
    return target
