"""LLVM IR as text: types, values, functions and modules.

LLVM reads a module only as text. `llvmlite.ir` keeps an object graph and formats it afterwards, which costs more than
LLVM's code generator does. Here each instruction is formatted once, as it is emitted, and LLVM's verifier checks it.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any


class Type:
    """There is one instance for each type, so types are compared by identity."""

    def __init__(self, text: str, intrinsic_name: str = "", element: Type | None = None, lanes: int = 1) -> None:
        self.text = text
        self.intrinsic_name = intrinsic_name
        """A scalar type as the name of an overloaded intrinsic spells it."""
        self.element = element or self
        self.lanes = lanes

    def __call__(self, value: Any) -> Constant:
        """A constant. A vector type takes a list with a number for each lane, or one number to splat."""
        if self.element is self:
            return Constant(self, self._format_number(value), value)
        if isinstance(value, list):
            return Constant(self, f"<{', '.join([self.element(number).operand for number in value])}>", value)
        return Constant(self, f"splat ({self.element(value).operand})", value)

    def _format_number(self, value: Any) -> str:
        """LLVM spells a float or a double as the bits of the double that equals it."""
        if self is FLOAT:
            (value,) = struct.unpack("f", struct.pack("f", value))
        elif self is not DOUBLE:
            return str(int(value))
        return f"0x{struct.pack('>d', value).hex()}"


VOID = Type("void")
POINTER = Type("ptr")
HALF = Type("half", "f16")
BFLOAT = Type("bfloat", "bf16")
FLOAT = Type("float", "f32")
DOUBLE = Type("double", "f64")


@cache
def get_integer_type(bit_count: int) -> Type:
    return Type(f"i{bit_count}", f"i{bit_count}")


@cache
def get_vector_type(element: Type, lanes: int) -> Type:
    """It is `element` itself if `lanes` is 1."""
    return element if lanes == 1 else Type(f"<{lanes} x {element.text}>", element=element, lanes=lanes)


class Value:
    """`reference` is a register, a global or a literal, and `operand` is that with its type."""

    __slots__ = ("operand", "reference", "type")

    def __init__(self, value_type: Type, reference: str) -> None:
        self.type = value_type
        self.reference = reference
        self.operand = f"{value_type.text} {reference}"


class Constant(Value):
    __slots__ = ("constant",)

    def __init__(self, value_type: Type, reference: str, constant: Any) -> None:
        super().__init__(value_type, reference)
        self.constant = constant


class Block:
    def __init__(self, name: str) -> None:
        self.reference = f"%{name}"
        self.lines = [f"{name}:"]
        self.is_terminated = False


class Function(Value):
    """A function of `module`. It is a declaration until it has a block."""

    def __init__(self, module: Module, name: str, result_type: Type, parameter_types: Sequence[Type]) -> None:
        super().__init__(POINTER, f"@{name}")
        if module.functions.setdefault(name, self) is not self:
            raise ValueError(f"the module already has a function named {name!r}")
        self.module = module
        self.result_type = result_type
        self.parameter_types = list(parameter_types)
        self.arguments = [Value(value_type, f"%a{index}") for index, value_type in enumerate(parameter_types)]
        self.parameter_attributes: dict[Value, str] = {}
        self.prologue = Block("prologue")
        """The entry block, which holds the stack allocations. Its branch to the first of `blocks` is implicit."""
        self.blocks: list[Block] = []
        self.register_numbers = itertools.count()

    def append_basic_block(self) -> Block:
        self.blocks.append(Block(f"b{len(self.blocks)}"))
        return self.blocks[-1]

    def __str__(self) -> str:
        parameters = ", ".join(map(self._format_parameter, self.arguments))
        signature = f"{self.result_type.text} {self.reference}({parameters})"
        if not self.blocks:
            return f"declare {signature}"
        prologue_lines = [*self.prologue.lines, f"br label {self.blocks[0].reference}"]
        blocks = map("\n  ".join, [prologue_lines, *(block.lines for block in self.blocks)])
        return "\n".join([f"define {signature} nounwind {{", *blocks, "}"])

    def _format_parameter(self, argument: Value) -> str:
        attributes = self.parameter_attributes.get(argument)
        return f"{argument.type.text} {attributes} {argument.reference}" if attributes else argument.operand


class Module:
    """An LLVM module for a processor with `features`."""

    def __init__(self, features: frozenset[str] = frozenset()) -> None:
        self.features = features
        self.triple = ""
        self.data_layout = ""
        self.functions: dict[str, Function] = {}
        self._global_lines: list[str] = []

    def add_global_variable(self, name: str, initializer: Constant) -> Value:
        """Returns its address."""
        self._global_lines.append(f"@{name} = global {initializer.operand}")
        return Value(POINTER, f"@{name}")

    def discard_instructions(self) -> None:
        """Frees the text at once. The module and its builders have reference cycles, and a load collects rarely."""
        for function in self.functions.values():
            for block in (function.prologue, *function.blocks):
                block.lines.clear()

    def __str__(self) -> str:
        header = [f'target triple = "{self.triple}"', f'target datalayout = "{self.data_layout}"']
        return "\n".join([*header, *self._global_lines, *map(str, self.functions.values()), ""])
