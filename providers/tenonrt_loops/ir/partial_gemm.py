"""An extern GEMM whose count of useful rows is data, as for the last tile of an expert's tokens."""

from dataclasses import dataclass

from tenonrt_loops.ir.extern import IndexedBlockQuantizedGemmParams


@dataclass(frozen=True)
class PartialBlockQuantizedGemmParams(IndexedBlockQuantizedGemmParams):
    """Each group's int64 count of used rows precedes the indices. The result's other rows are unspecified."""
