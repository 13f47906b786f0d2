"""Finds the first occurrence of each key, with an open-addressing hash table."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.values import INT32, INT64, Val
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel

_SLOTS_PER_KEY = 2
_EMPTY_SLOT = -1
_MULTIPLIER = 0x61C8864680B583EB
"""2**64 divided by the square of the golden ratio."""
_HASH_BITS = 31
_WORK_PER_KEY = 30


@dataclass(eq=False, repr=False)
class FirstOccurrences:
    """At least half of the slots stay empty, so linear probing ends even if another thread changes a feed."""

    keys: Buffer
    result: Buffer
    slots: Buffer
    """Each holds the index of a key's first occurrence."""
    length: Dim
    lanes: int

    @property
    def work(self) -> Dim:
        return _WORK_PER_KEY * self.length

    def emit(self, builder: KernelBuilder) -> None:
        with builder.single_chunk():
            length = LoopScope(builder).emit_dim(self.length)
            keys = builder.buffers[self.keys]
            slots = builder.buffers[self.slots]
            slot_count = _SLOTS_PER_KEY * length
            with builder.loop(0, slot_count, self.lanes) as first:
                (slots + first).store(builder.constant(_EMPTY_SLOT, self.slots.dtype, self.lanes))
            # The seed is a randomized address, so that no fixed input makes all keys collide.
            seed = slots.to_address() * _MULTIPLIER
            with builder.loop(0, length) as index:
                key = keys[index]
                slot = builder.variable(_emit_slot_index(key ^ seed, slot_count))
                with builder.do_while() as has_collided:
                    stored = slots[slot.get()].to(INT64)
                    first_index = stored.eq(_EMPTY_SLOT).select(index, stored)
                    slots[slot.get()] = first_index
                    builder.buffers[self.result][index] = first_index
                    has_collided.set(stored.ne(_EMPTY_SLOT) & keys[first_index].ne(key))
                    next_slot = slot.get() + 1
                    slot.set(next_slot.eq(slot_count).select(0, next_slot))


def _emit_slot_index(key: Val, slot_count: Val) -> Val:
    """Scales the high bits of a multiplicative hash to the range of `slot_count`."""
    product = key * _MULTIPLIER
    mixed = (product ^ (product >> 32)) * _MULTIPLIER
    fraction = (mixed >> (64 - _HASH_BITS)) & ((1 << _HASH_BITS) - 1)
    return (fraction * slot_count.min(1 << _HASH_BITS)) >> _HASH_BITS


def schedule_first_occurrences(kernel: ExternKernel, unit: VectorUnit) -> FirstOccurrences:
    (keys,) = kernel.inputs
    ((length,),) = kernel.input_shapes
    lanes = unit.get_lane_count()
    fits_int32 = isinstance(length, int) and length < 1 << 31
    slots = Buffer(INT32 if fits_int32 else INT64, _SLOTS_PER_KEY * length + lanes)
    return FirstOccurrences(keys, kernel.buffer, slots, length, lanes)
