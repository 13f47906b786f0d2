"""Typed pointers: contiguous, masked, strided and gathered loads and stores."""

from __future__ import annotations

from tenonrt.plugin import DType
from tenonrt_cpu.llvm import ir
from tenonrt_cpu.llvm.ir_builder import IRBuilder
from tenonrt_cpu.llvm.values import (
    BOOL,
    INT32,
    INT64,
    UINT8,
    Operand,
    Val,
    call_external,
    create_constant,
    create_iota,
    get_llvm_type,
    get_type_suffix,
)

NONTEMPORAL_ALIGNMENT = 16  # NumPy aligns the memory of every array that it allocates to this.
_PREFETCH_DATA_FOR_READ_IN_L2 = (0, 2, 1)  # The `rw`, `locality` and `cache type` arguments of `llvm.prefetch`.


class Pointer:
    """A pointer to elements of `dtype`. Adding a vector of offsets gives a vector of pointers, to gather or scatter."""

    def __init__(self, ir_builder: IRBuilder, raw: ir.Value, dtype: DType, lanes: int = 1) -> None:
        self.ir_builder = ir_builder
        self.raw = raw
        self.dtype = dtype
        self.lanes = lanes
        self._storage_dtype = UINT8 if dtype == BOOL else dtype

    @classmethod
    def from_address(cls, address: Val, dtype: DType) -> Pointer:
        return cls(address.ir_builder, address.ir_builder.cast("inttoptr", address.raw, ir.POINTER), dtype)

    def to_address(self) -> Val:
        return Val(self.ir_builder, self.ir_builder.cast("ptrtoint", self.raw, get_llvm_type(INT64)), INT64)

    def with_stride(self, stride: Val | int, lanes: int) -> Pointer:
        """A vector of `lanes` pointers, `stride` elements apart."""
        return _StridedPointer(self, stride, lanes)

    def with_dtype(self, dtype: DType) -> Pointer:
        return Pointer(self.ir_builder, self.raw, dtype)

    def __add__(self, offset: Val | int) -> Pointer:
        if isinstance(offset, int):
            if offset == 0:
                return self
            offset = create_constant(self.ir_builder, offset, INT64)
        raw = self.ir_builder.offset_pointer(self.raw, offset.raw, get_llvm_type(self._storage_dtype))
        return Pointer(self.ir_builder, raw, self.dtype, offset.lanes)

    def __getitem__(self, offset: Val | int) -> Val:
        return (self + offset).load()

    def __setitem__(self, offset: Val | int, value: Operand) -> None:
        target = self + offset
        target.store(value if isinstance(value, Val) else create_constant(self.ir_builder, value, self.dtype))

    def load(self, lanes: int = 1, mask: Val | None = None) -> Val:
        """Lanes outside `mask` access no memory, and read as 0."""
        lanes = max(lanes, self.lanes)
        zero = create_constant(self.ir_builder, 0, self._storage_dtype, lanes)
        if mask is None and self.lanes == 1:
            raw = self.ir_builder.load(self.raw, zero.raw.type, self._storage_dtype.itemsize)
        else:
            name = self._get_masked_intrinsic("load", "gather", lanes)
            raw = call_external(self.ir_builder, name, zero.raw.type, self.raw, self._get_raw_mask(mask), zero.raw)
        return zero.with_raw(raw).to(self.dtype)

    def store(self, value: Val, mask: Val | None = None) -> None:
        value = value.to(self._storage_dtype).splat(self.lanes)
        if mask is None and self.lanes == 1:
            self.ir_builder.store(value.raw, self.raw, self._storage_dtype.itemsize)
        else:
            name = self._get_masked_intrinsic("store", "scatter", value.lanes)
            call_external(self.ir_builder, name, ir.VOID, value.raw, self.raw, self._get_raw_mask(mask))

    def store_nontemporal(self, value: Val) -> None:
        """Bypasses the caches. It needs `NONTEMPORAL_ALIGNMENT`, and a fence before another thread reads the value."""
        self.ir_builder.store(value.raw, self.raw, NONTEMPORAL_ALIGNMENT, is_nontemporal=True)

    def prefetch(self) -> None:
        """Prefetches this cache line into L2. It cannot fault, whatever the address."""
        hints = map(get_llvm_type(INT32), _PREFETCH_DATA_FOR_READ_IN_L2)
        call_external(self.ir_builder, "llvm.prefetch.p0", ir.VOID, self.raw, *hints)

    def _get_masked_intrinsic(self, contiguous_name: str, indexed_name: str, lanes: int) -> str:
        value_suffix = get_type_suffix(self._storage_dtype, lanes)
        if self.lanes == 1:
            return f"llvm.masked.{contiguous_name}.{value_suffix}.p0"
        return f"llvm.masked.{indexed_name}.{value_suffix}.v{lanes}p0"

    def _get_raw_mask(self, mask: Val | None) -> ir.Value:
        return (mask or create_constant(self.ir_builder, 1, BOOL, self.lanes)).raw


class _StridedPointer(Pointer):
    """An unmasked access is scalarized, which is faster than a gather that must first compute its addresses."""

    def __init__(self, base: Pointer, stride: Val | int, lanes: int) -> None:
        super().__init__(base.ir_builder, base.raw, base.dtype, lanes)
        self._base = base
        self._stride = stride

    def load(self, lanes: int = 1, mask: Val | None = None) -> Val:
        if mask is not None:
            return self._to_pointer_vector().load(mask=mask)
        if self._stride == 2 and self.lanes > 2:
            return self._load_even_elements()
        result = create_constant(self.ir_builder, 0, self.dtype, self.lanes)
        for lane in range(self.lanes):
            result = result.insert(lane, self._base[self._stride * lane])
        return result

    def store(self, value: Val, mask: Val | None = None) -> None:
        if mask is not None:
            self._to_pointer_vector().store(value, mask)
            return
        for lane in range(self.lanes):
            self._base[self._stride * lane] = value.extract(lane)

    def _load_even_elements(self) -> Val:
        """Two loads and a shuffle. The loads overlap by one element, so that neither reads past the last lane's."""
        low = self._base.load(self.lanes)
        high = (self._base + (self.lanes - 1)).load(self.lanes)
        offsets = range(0, 2 * self.lanes, 2)
        return low.shuffle([offset if offset < self.lanes else offset + 1 for offset in offsets], high)

    def _to_pointer_vector(self) -> Pointer:
        return self._base + create_iota(self.ir_builder, self.lanes) * self._stride
