"""Formats the loop IR and kernel schedules as text.

    for i0 < n, i1 < 24:
      %2 = dot for k0 < 24 : float32
        %0 = load input0[24*i0 + k0] : float32
        %1 = load weight0[i1 + 24*k0] : float32
        yield %0, %1
      store output0[24*i0 + i1] = %2

In a kernel, each value is printed in the outermost block that binds all its loop indices.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from tenonrt.dims import Symbol
from tenonrt_loops.ir import loop_ir
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel, Program, SequentialLoop, Value
from tenonrt_loops.ir.printing import NameTable, Printer, format_comment, format_flags, get_fields, join_lines
from tenonrt_loops.ir.sequential_loops import get_enclosing_loops
from tenonrt_loops.ir.undefined import UndefinedLiteral


def format_loop_ir(program: Program) -> str:
    return join_lines(_ProgramPrinter(program).format_program())


def format_schedules(program: Program, schedules: Sequence[tuple[Kernel | ExternKernel, Any]]) -> str:
    """Formats any dataclasses, field by field. The buffers of `program` have the names that its own text gives them."""
    return join_lines(_ProgramPrinter(program).format_schedules(schedules))


class _Block(NamedTuple):
    """The body of a kernel or of a reduction."""

    loops: Sequence[Symbol]
    lines: list[str]
    value_names: dict[Value, str]


class _ProgramPrinter(Printer):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program
        self._buffers = NameTable()
        self._blocks: list[_Block] = []
        self._value_count = 0
        self._reduction_loop_count = 0
        for index, buffer in sorted(program.inputs.items()):
            self._buffers.names[buffer] = f"input{index}"
        for buffer in program.outputs:
            self._buffers.get_name(buffer, "output")
        for kernel in program.kernels:
            for loop in get_enclosing_loops(kernel.enclosing_loop):
                self._symbols.get_name(loop.counter, "t")
            for buffer in (*kernel.get_read_buffers(), kernel.buffer):
                self._get_buffer_name(buffer)
        for buffer in self._buffers.names:
            self._format_dim(buffer.size)  # Names the symbolic dims, alike for the program and its schedules.

    def format_program(self) -> list[str]:
        return self._add_declarations(self._format_kernels(list(enumerate(self._program.kernels)), depth=0))

    def format_schedules(self, schedules: Sequence[tuple[Kernel | ExternKernel, Any]]) -> list[str]:
        lines = []
        for index, (kernel, schedule) in enumerate(schedules):
            self._indices = {}
            lines += ["", f"step {index}: {type(schedule).__name__}{format_comment(kernel.source_nodes)}"]
            lines += _indent(self._format_fields(get_fields(schedule) or {}))
        return self._add_declarations(lines)

    def _add_declarations(self, body: list[str]) -> list[str]:
        buffers = [self._format_buffer(buffer, name) for buffer, name in self._buffers.names.items()]
        return [*self._format_symbol_legend(), *buffers, *body]

    def _get_buffer_name(self, buffer: Buffer) -> str:
        return self._buffers.get_name(buffer, "weight" if buffer.weight else "temp")

    def _format_buffer(self, buffer: Buffer, name: str) -> str:
        text = f"buffer {name} : {buffer.dtype}{self._format_dims([buffer.size])}"
        return f"{text} as {buffer.float16_dtype}" if buffer.float16_dtype else text

    def _format_kernels(self, kernels: Sequence[tuple[int, Kernel | ExternKernel]], depth: int) -> list[str]:
        """`kernels` are numbered, and share their `depth` outermost sequential loops."""

        def get_loop(numbered_kernel: tuple[int, Kernel | ExternKernel]) -> SequentialLoop | None:
            loops = get_enclosing_loops(numbered_kernel[1].enclosing_loop)
            return loops[depth] if depth < len(loops) else None

        lines = []
        for loop, members in groupby(kernels, get_loop):
            if loop:
                body = self._format_kernels(list(members), depth + 1)
                lines += ["", self._format_sequential_loop(loop), *_indent(body[1:])]
                continue
            for index, kernel in members:
                lines += ["", f"kernel {index}:{format_comment(kernel.source_nodes)}"]
                lines += _indent(self._format_kernel(kernel))
        return lines

    def _format_sequential_loop(self, loop: SequentialLoop) -> str:
        counter = self._format_dim(loop.counter)
        condition = f" while {self._get_buffer_name(loop.condition)}[{counter} % 2]" if loop.condition else ""
        return f"repeat {counter} < {self._format_dim(loop.trip_count)}{condition}:"

    def _format_kernel(self, kernel: Kernel | ExternKernel) -> list[str]:
        target = self._get_buffer_name(kernel.buffer)
        if isinstance(kernel, ExternKernel):
            inputs = ", ".join(map(self._get_buffer_name, kernel.inputs))
            return [f"{target} = extern {self._format_attribute(kernel.params)} {inputs}"]
        self._indices = {loop: f"i{depth}" for depth, loop in enumerate(kernel.loops)}
        self._value_count = 0
        self._reduction_loop_count = 0
        body = _Block(kernel.loops, [], {})
        self._blocks = [body]
        value = self._emit_value(kernel.value)
        body.lines.append(f"store {target}{self._format_dims([kernel.offset])} = {value}")
        return [f"{self._format_nest(kernel.loops)}:", *_indent(body.lines)] if kernel.loops else body.lines

    def _format_nest(self, loops: Sequence[Symbol]) -> str:
        bounds = [f"{self._format_dim(loop)} < {self._format_attribute(loop.extent)}" for loop in loops]
        return f"for {', '.join(bounds) or '()'}"

    def _emit_value(self, value: Value) -> str:
        """Appends the definition of `value` to a block, unless it is already in scope, and returns its name."""
        if isinstance(value, loop_ir.Literal):
            return "undefined" if isinstance(value, UndefinedLiteral) else str(value.value)
        block = self._find_defining_block(value)
        if value not in block.value_names:
            if isinstance(value, loop_ir.Reduction):
                operation, body = self._format_reduction(value)
            else:
                operation = self._format_scalar_operation(value)
                body = []
            name = f"%{self._value_count}"
            self._value_count += 1
            block.value_names[value] = name
            block.lines.extend([f"{name} = {operation} : {value.dtype}", *_indent(body)])
        return block.value_names[value]

    def _find_defining_block(self, value: Value) -> _Block:
        for block in reversed(self._blocks):
            if not value.free_indices.isdisjoint(block.loops):
                return block
        return self._blocks[0]

    def _format_reduction(self, reduction: loop_ir.Reduction) -> tuple[str, list[str]]:
        """The operation, and the lines of its body."""
        for loop in reduction.loops:
            if loop not in self._indices:
                self._indices[loop] = f"k{self._reduction_loop_count}"
                self._reduction_loop_count += 1
        self._blocks.append(_Block(reduction.loops, [], {}))
        operands = ", ".join(map(self._emit_value, reduction.operands))
        body = [*self._blocks.pop().lines, f"yield {operands}"]
        if isinstance(reduction, loop_ir.SoftmaxDot):
            mnemonic = "softmax_dot" + format_flags(zero_nans=reduction.zero_nans)
        elif isinstance(reduction, loop_ir.Dot):
            mnemonic = "dot"
        else:
            mnemonic = f"reduce_{reduction.op.value}"
        return f"{mnemonic} {self._format_nest(reduction.loops)}", body

    def _format_scalar_operation(self, value: Value) -> str:
        operands = [self._emit_value(operand) for operand in value.operands]
        match value:
            case loop_ir.IndexExpr():
                return f"index {self._format_dim(value.dim)}"
            case loop_ir.Load():
                self._indices.update(zip(value.indirect_indices, operands))
                return f"load {self._get_buffer_name(value.buffer)}{self._format_dims([value.offset])}"
            case loop_ir.Apply():
                return f"{value.op.value} {', '.join(operands)}{format_flags(checked=value.check)}"
        # A provider's own subclass.
        fields = get_fields(value) or {}
        own_fields = [field for name, field in fields.items() if name not in ("dtype", "operands")]
        return f"{type(value).__name__.lstrip('_')} {', '.join([*operands, *map(self._format_attribute, own_fields)])}"

    def _format_attribute(self, attribute: Any) -> str:
        if isinstance(attribute, Buffer):
            return self._get_buffer_name(attribute)
        if isinstance(attribute, loop_ir.Load):
            return f"{self._get_buffer_name(attribute.buffer)}{self._format_dims([attribute.offset])}"
        if isinstance(attribute, Value | Kernel | ExternKernel):
            return type(attribute).__name__
        if isinstance(attribute, Symbol) and attribute.extent is not None:
            return f"{self._format_dim(attribute)} < {self._format_dim(attribute.extent)}"
        return super()._format_attribute(attribute)

    def _format_fields(self, fields: dict[str, Any]) -> list[str]:
        """One line for each field, and a nested block for a field that contains a kernel."""
        lines = []
        for name, field in fields.items():
            if isinstance(field, Kernel):
                lines += [f"{name}:", *_indent(self._format_kernel(field))]
            elif _contains_kernel(field):
                lines += [f"{name}: {type(field).__name__}", *_indent(self._format_fields(_get_children(field)))]
            else:
                lines.append(f"{name} = {self._format_attribute(field)}")
        return lines


def _get_children(node: Any) -> dict[str, Any]:
    if isinstance(node, Value | Buffer | SequentialLoop):
        return {}
    fields = get_fields(node)
    if fields is None and isinstance(node, tuple | list):
        return {str(index): element for index, element in enumerate(node)}
    return fields or {}


def _contains_kernel(node: Any) -> bool:
    return isinstance(node, Kernel) or any(map(_contains_kernel, _get_children(node).values()))


def _indent(lines: Iterable[str]) -> list[str]:
    return [line and f"  {line}" for line in lines]
