"""Loads x86-64 ELF object code without LLVM, whose import would take longer than the rest of a warm load.

The image has the code and constants, then a stub for each symbol, and on pages of their own the writable sections. A
stub is an indirect jump followed by the symbol's address, so it serves as both the PLT and the GOT entry.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Sequence
from typing import NamedTuple

from tenonrt.platform import find_c_symbol, make_executable, map_private_memory

_IDENTIFICATION = b"\x7fELF\x02\x01"  # 64-bit and little-endian.
_HEADER = struct.Struct("<18xH20xQ12xH")
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<I2xHQ8x")
_RELOCATION = struct.Struct("<QIIq")
_STUB = struct.Struct("<8sQ")
_STUB_CODE = b"\xff\x25\x02\x00\x00\x00"  # jmp *2(%rip)
_STUB_ADDRESS_OFFSET = 8

_EM_X86_64 = 62
_SHT_SYMTAB = 2
_SHT_RELA = 4
_SHT_NOBITS = 8
_SHT_X86_64_UNWIND = 0x70000001
_SHF_WRITE = 1
_SHF_ALLOC = 2
_SHN_UNDEF = 0
_R_64 = 1
_R_PC32 = 2
_R_PLT32 = 4
_R_GOTPCREL_KINDS = (9, 41, 42)


class UnsupportedObject(Exception):
    """The object code needs LLVM's linker."""


class _Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


def load_elf_object(code: bytes, names: Sequence[str]) -> tuple[mmap.mmap, list[int]]:
    """Returns the mapping, which unloads the code when it is collected, and the address of each symbol in `names`."""
    if not code.startswith(_IDENTIFICATION):
        raise UnsupportedObject("it is not a 64-bit ELF object")
    machine, table_offset, section_count = _HEADER.unpack_from(code)
    if machine != _EM_X86_64:
        raise UnsupportedObject(f"its machine is {machine}")
    table = code[table_offset : table_offset + section_count * _SECTION.size]
    sections = list(map(_Section._make, _SECTION.iter_unpack(table)))
    symbol_table = next(section for section in sections if section.type == _SHT_SYMTAB)
    symbols = list(_SYMBOL.iter_unpack(_get_contents(code, symbol_table)))
    strings = _get_contents(code, sections[symbol_table.link])

    offsets: dict[int, int] = {}
    stubs_offset = _align(_place_sections(sections, _SHF_ALLOC, 0, offsets), _STUB.size)
    code_size = _align(stubs_offset + len(symbols) * _STUB.size, mmap.PAGESIZE)
    image = map_private_memory(_place_sections(sections, _SHF_ALLOC | _SHF_WRITE, code_size, offsets))
    base = ctypes.addressof(ctypes.c_char.from_buffer(image))
    for index, offset in offsets.items():
        if sections[index].type != _SHT_NOBITS:
            image[offset : offset + sections[index].size] = _get_contents(code, sections[index])

    addresses: dict[int, int] = {}
    addresses_by_name = {}
    for index, (name_offset, section_index, value) in enumerate(symbols):
        name = strings[name_offset : strings.index(0, name_offset)].decode()
        if section_index in offsets:
            addresses[index] = addresses_by_name[name] = base + offsets[section_index] + value
        elif section_index == _SHN_UNDEF and name:
            external_address = find_c_symbol(name)
            if external_address is not None:
                addresses[index] = external_address
        _STUB.pack_into(image, stubs_offset + index * _STUB.size, _STUB_CODE, addresses.get(index, 0))

    for section in sections:
        if section.type == _SHT_RELA and section.info in offsets:
            for offset, kind, index, addend in _RELOCATION.iter_unpack(_get_contents(code, section)):
                if index not in addresses:
                    raise UnsupportedObject(f"its symbol {index} is undefined")
                stub_address = base + stubs_offset + index * _STUB.size
                _relocate(image, base, offsets[section.info] + offset, kind, addresses[index], stub_address, addend)
    try:
        make_executable(base, code_size)
    except OSError as error:
        raise UnsupportedObject(str(error)) from error
    return image, [addresses_by_name[name] for name in names]


def _relocate(
    image: mmap.mmap, base: int, offset: int, kind: int, address: int, stub_address: int, addend: int
) -> None:
    if kind == _R_64:
        struct.pack_into("<Q", image, offset, address + addend)
        return
    is_internal = base <= address <= base + len(image)
    if kind in (_R_PC32, _R_PLT32) and is_internal:
        target = address
    elif kind == _R_PLT32:
        target = stub_address
    elif kind in _R_GOTPCREL_KINDS:
        target = stub_address + _STUB_ADDRESS_OFFSET
    else:
        raise UnsupportedObject(f"it has a relocation of type {kind}")
    struct.pack_into("<i", image, offset, target + addend - (base + offset))


def _place_sections(sections: Sequence[_Section], flags: int, start: int, offsets: dict[int, int]) -> int:
    """Adds each section with exactly those `flags` of allocation and writing to `offsets`. Returns where they end."""
    end = start
    for index, section in enumerate(sections):
        if section.flags & (_SHF_ALLOC | _SHF_WRITE) == flags and section.type != _SHT_X86_64_UNWIND:
            offsets[index] = _align(end, max(section.alignment, 1))
            end = offsets[index] + section.size
    return end


def _get_contents(code: bytes, section: _Section) -> bytes:
    return code[section.offset : section.offset + section.size]


def _align(offset: int, alignment: int) -> int:
    return offset + -offset % alignment
