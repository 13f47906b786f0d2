"""Emits LLVM instructions on untyped `ir.Value`s. Generators use it through `Val`, `Pointer` and `FunctionBuilder`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tenonrt_cpu.llvm import ir

_BRANCH_WEIGHTS = {
    None: "",
    True: ', !prof !{!"branch_weights", i32 99, i32 1}',
    False: ', !prof !{!"branch_weights", i32 1, i32 99}',
}
"""By whether the condition is likely."""


class Phi(ir.Value):
    """Its instruction is the next line of `block`, which `add_incoming` extends."""

    def __init__(self, value_type: ir.Type, reference: str, block: ir.Block) -> None:
        super().__init__(value_type, reference)
        self._lines = block.lines
        self._line_index = len(block.lines)
        self._separator = " "
        block.lines.append(f"{reference} = phi {value_type.text}")

    def add_incoming(self, value: ir.Value, predecessor: ir.Block) -> None:
        _check_equal_types(self, value)
        self._lines[self._line_index] += f"{self._separator}[{value.reference}, {predecessor.reference}]"
        self._separator = ", "


class IRBuilder:
    """Appends instructions to `block`, which the caller may set to another block of `function`."""

    def __init__(self, function: ir.Function, block: ir.Block) -> None:
        self.function = function
        self.module = function.module
        self.block = block
        self._register_numbers = function.register_numbers

    def emit(self, result_type: ir.Type, instruction: str) -> ir.Value:
        """Appends the text of an instruction that has a result."""
        reference = f"%v{next(self._register_numbers)}"
        self.block.lines.append(f"{reference} = {instruction}")
        return ir.Value(result_type, reference)

    def emit_void(self, instruction: str) -> None:
        self.block.lines.append(instruction)

    def binary(self, opcode: str, a: ir.Value, b: ir.Value) -> ir.Value:
        """`opcode` may include flags, as in `add nsw`."""
        _check_equal_types(a, b)
        return self.emit(a.type, f"{opcode} {a.operand}, {b.reference}")

    def unary(self, opcode: str, value: ir.Value) -> ir.Value:
        return self.emit(value.type, f"{opcode} {value.operand}")

    def compare(self, opcode: str, a: ir.Value, b: ir.Value) -> ir.Value:
        """`opcode` includes the predicate, as in `icmp slt`."""
        _check_equal_types(a, b)
        result_type = ir.get_vector_type(ir.get_integer_type(1), a.type.lanes)
        return self.emit(result_type, f"{opcode} {a.operand}, {b.reference}")

    def cast(self, opcode: str, value: ir.Value, result_type: ir.Type) -> ir.Value:
        """A value that already has `result_type` is returned unchanged."""
        if value.type is result_type:
            return value
        return self.emit(result_type, f"{opcode} {value.operand} to {result_type.text}")

    def select(self, condition: ir.Value, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
        return self.emit(if_true.type, f"select {condition.operand}, {if_true.operand}, {if_false.operand}")

    def extract_element(self, vector: ir.Value, lane: int) -> ir.Value:
        return self.emit(vector.type.element, f"extractelement {vector.operand}, i32 {lane}")

    def insert_element(self, vector: ir.Value, scalar: ir.Value, lane: int) -> ir.Value:
        return self.emit(vector.type, f"insertelement {vector.operand}, {scalar.operand}, i32 {lane}")

    def shuffle_vector(self, first: ir.Value, second: ir.Value, indices: Sequence[int]) -> ir.Value:
        mask = f"<i32 {', i32 '.join(map(str, indices))}>" if any(indices) else "zeroinitializer"
        instruction = f"shufflevector {first.operand}, {second.operand}, <{len(indices)} x i32> {mask}"
        return self.emit(ir.get_vector_type(first.type.element, len(indices)), instruction)

    def alloca(self, value_type: ir.Type, count: int | None = None, alignment: int | None = None) -> ir.Value:
        count_text = "" if count is None else f", i32 {count}"
        return self.emit(ir.POINTER, f"alloca {value_type.text}{count_text}{_format_alignment(alignment)}")

    def offset_pointer(self, pointer: ir.Value, offset: ir.Value, element_type: ir.Type) -> ir.Value:
        """The result is a vector if `pointer` or `offset` is."""
        result_type = pointer.type if offset.type.lanes == 1 else ir.get_vector_type(ir.POINTER, offset.type.lanes)
        return self.emit(result_type, f"getelementptr {element_type.text}, {pointer.operand}, {offset.operand}")

    def load(self, pointer: ir.Value, value_type: ir.Type, alignment: int | None = None) -> ir.Value:
        return self.emit(value_type, f"load {value_type.text}, {pointer.operand}{_format_alignment(alignment)}")

    def store(
        self, value: ir.Value, pointer: ir.Value, alignment: int | None = None, *, is_nontemporal: bool = False
    ) -> None:
        metadata = ", !nontemporal !{i32 1}" if is_nontemporal else ""
        self.emit_void(f"store {value.operand}, {pointer.operand}{_format_alignment(alignment)}{metadata}")

    def fence(self, ordering: str) -> None:
        self.emit_void(f"fence {ordering}")

    def call(self, function: ir.Function, arguments: Sequence[ir.Value]) -> ir.Value:
        """LLVM's verifier accepts a call whose types differ from its callee's, so they are checked here."""
        if [argument.type for argument in arguments] != function.parameter_types:
            actual = ", ".join(argument.type.text for argument in arguments)
            expected = ", ".join(parameter_type.text for parameter_type in function.parameter_types)
            raise TypeError(f"{function.reference} takes ({expected}), but the arguments are ({actual})")
        return self.call_pointer(function, function.result_type, arguments)

    def call_pointer(self, pointer: ir.Value, result_type: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
        operands = ", ".join([argument.operand for argument in arguments])
        instruction = f"call {result_type.text} {pointer.reference}({operands})"
        if result_type is not ir.VOID:
            return self.emit(result_type, instruction)
        self.emit_void(instruction)
        return ir.Value(ir.VOID, "")

    def phi(self, value_type: ir.Type) -> Phi:
        return Phi(value_type, f"%v{next(self._register_numbers)}", self.block)

    def branch(self, target: ir.Block) -> None:
        self._terminate_block(f"br label {target.reference}")

    def branch_if(self, condition: ir.Value, if_true: ir.Block, if_false: ir.Block, likely: bool | None = None) -> None:
        targets = f"label {if_true.reference}, label {if_false.reference}"
        self._terminate_block(f"br {condition.operand}, {targets}{_BRANCH_WEIGHTS[likely]}")

    def emit_return(self, value: ir.Value) -> None:
        self._terminate_block(f"ret {value.operand}")

    @contextmanager
    def if_then(self, condition: ir.Value, likely: bool | None = None) -> Iterator[None]:
        """The body may end with a return or a branch."""
        body_block = self.function.append_basic_block()
        end_block = self.function.append_basic_block()
        self.branch_if(condition, body_block, end_block, likely)
        self.block = body_block
        yield
        if not self.block.is_terminated:
            self.branch(end_block)
        self.block = end_block

    def _terminate_block(self, instruction: str) -> None:
        assert not self.block.is_terminated, f"block {self.block.reference} already has a terminator"
        self.block.is_terminated = True
        self.emit_void(instruction)


def _check_equal_types(a: ir.Value, b: ir.Value) -> None:
    """The text of such an instruction has only `a`'s type, so LLVM would accept a literal `b` of another."""
    if a.type is not b.type:
        raise TypeError(f"the operands have different types: {a.type.text} and {b.type.text}")


def _format_alignment(alignment: int | None) -> str:
    return "" if alignment is None else f", align {alignment}"
