"""A mixed-radix Stockham FFT. Each lane transforms one row, so that no butterfly needs a shuffle."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tenonrt.dims import Dim
from tenonrt.plugin import Weight
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT64, Val
from tenonrt_cpu.target import VectorUnit, select_vector_width
from tenonrt_loops.ir.extern import FourierParams
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel

_MAX_RADIX = 31  # A butterfly is unrolled, and has about radix² operations.
_MAX_SCRATCH_BYTES = 512 << 10
_SCRATCH_ELEMENTS_PER_POINT = 4  # Two arrays of complex numbers.
_WORK_PER_POINT_AND_STAGE = 16


@dataclass(frozen=True)
class _Complex:
    real: Val
    imag: Val

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: _Complex) -> _Complex:
        real = self.real.fma(other.real, -(self.imag * other.imag))
        return _Complex(real, self.real.fma(other.imag, self.imag * other.real))

    def scale(self, factor: float) -> _Complex:
        return _Complex(self.real * factor, self.imag * factor)

    def add_scaled(self, term: _Complex, factor: float) -> _Complex:
        return _Complex(term.real.fma(factor, self.real), term.imag.fma(factor, self.imag))

    def multiply_by_minus_i(self) -> _Complex:
        return _Complex(self.imag, -self.real)

    def swap_parts(self) -> _Complex:
        return _Complex(self.imag, self.real)


@dataclass(frozen=True)
class _ComplexArray:
    """Each element is a vector of real parts and then one of imaginary parts."""

    start: Pointer
    lanes: int

    def __getitem__(self, index: Val) -> _Complex:
        element = self.start + index * (2 * self.lanes)
        return _Complex(element.load(self.lanes), (element + self.lanes).load(self.lanes))

    def __setitem__(self, index: Val, value: _Complex) -> None:
        element = self.start + index * (2 * self.lanes)
        element.store(value.real)
        (element + self.lanes).store(value.imag)


def _emit_butterfly(points: Sequence[_Complex]) -> list[_Complex]:
    """Returns the DFT of `points`, whose count is 2, 4 or odd."""
    radix = len(points)
    if radix == 2:
        return [points[0] + points[1], points[0] - points[1]]
    if radix == 4:
        even_sum, even_difference = _emit_butterfly(points[::2])
        odd_sum, odd_difference = _emit_butterfly(points[1::2])
        rotated = odd_difference.multiply_by_minus_i()
        return [even_sum + odd_sum, even_difference + rotated, even_sum - odd_sum, even_difference - rotated]
    # Points j and -j have equal cosines and opposite sines, and so have bins k and -k.
    half = range(1, radix // 2 + 1)
    sums = {j: points[j] + points[-j] for j in half}
    differences = {j: points[j] - points[-j] for j in half}
    bins = [sum(sums.values(), points[0])] * radix
    for k in half:
        angles = {j: math.tau * (j * k % radix) / radix for j in half}
        cosine_sum = points[0]
        for j in half:
            cosine_sum = cosine_sum.add_scaled(sums[j], math.cos(angles[j]))
        sine_sum = differences[1].scale(math.sin(angles[1]))
        for j in half[1:]:
            sine_sum = sine_sum.add_scaled(differences[j], math.sin(angles[j]))
        rotated = sine_sum.multiply_by_minus_i()
        bins[k] = cosine_sum + rotated
        bins[-k] = cosine_sum - rotated
    return bins


@dataclass(eq=False, repr=False)
class FourierTransform:
    """A work item is `lanes` rows. The inverse is the forward transform with both ends' parts swapped."""

    signal: Buffer
    twiddles: Buffer
    result: Buffer
    row_count: Dim
    component_count: int
    radices: tuple[int, ...]
    bin_count: int
    is_inverse: bool
    lanes: int

    @property
    def work(self) -> Dim:
        return self.row_count * self._row_work

    @property
    def _length(self) -> int:
        return math.prod(self.radices)

    @property
    def _row_work(self) -> int:
        return _WORK_PER_POINT_AND_STAGE * self._length * (len(self.radices) + 2)

    def emit(self, builder: KernelBuilder) -> None:
        lanes = self.lanes
        row_count = LoopScope(builder).emit_dim(self.row_count)
        array_size = 2 * self._length * lanes
        source, target = (_ComplexArray(builder.allocate_scratch(self.signal.dtype, array_size), lanes) for _ in "ab")
        with builder.parallel_for(row_count.ceil_div(lanes), builder.constant(self._row_work * lanes)) as work_item:
            # The lanes past the last row repeat it.
            rows = [(work_item * lanes + lane).min(row_count - 1) for lane in range(lanes)]
            self._emit_loads(builder, rows, source)
            stride = 1
            for radix in self.radices:
                self._emit_stage(builder, source, target, radix, stride)
                source, target = target, source
                stride *= radix
            self._emit_stores(builder, rows, source)

    def _emit_loads(self, builder: KernelBuilder, rows: Sequence[Val], points: _ComplexArray) -> None:
        starts = [builder.buffers[self.signal] + row * (self._length * self.component_count) for row in rows]
        with builder.loop(0, self._length) as index:
            parts = [builder.constant(0, self.signal.dtype, self.lanes)] * 2
            for component in range(self.component_count):
                for lane, start in enumerate(starts):
                    parts[component] = parts[component].insert(lane, start[index * self.component_count + component])
            point = _Complex(*parts)
            points[index] = point.swap_parts() if self.is_inverse else point

    def _emit_stage(
        self, builder: KernelBuilder, source: _ComplexArray, target: _ComplexArray, radix: int, stride: int
    ) -> None:
        """Splits each of `stride` interleaved transforms into `radix` shorter ones, by decimation in frequency."""
        short_length = self._length // stride // radix
        twiddles = _ComplexArray(builder.buffers[self.twiddles], 1)
        with builder.loop(0, short_length) as position, builder.loop(0, stride) as transform:
            points = [source[(position + j * short_length) * stride + transform] for j in range(radix)]
            for k, value in enumerate(_emit_butterfly(points)):
                has_twiddle = k > 0 and short_length > 1
                rotated = value * twiddles[position * (k * stride)] if has_twiddle else value
                target[(position * radix + k) * stride + transform] = rotated

    def _emit_stores(self, builder: KernelBuilder, rows: Sequence[Val], bins: _ComplexArray) -> None:
        starts = [builder.buffers[self.result] + row * (2 * self.bin_count) for row in rows]
        with builder.loop(0, self.bin_count) as index:
            value = bins[index].swap_parts().scale(1 / self._length) if self.is_inverse else bins[index]
            for lane, start in enumerate(starts):
                start[2 * index] = value.real.extract(lane)
                start[2 * index + 1] = value.imag.extract(lane)


def _select_radices(length: int) -> tuple[int, ...]:
    """An even radix comes last, so that the Nyquist bin meets no twiddle and stays exactly real for a real signal."""
    radices = []
    for radix in (*range(3, _MAX_RADIX + 1, 2), 4, 2):
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return tuple(radices)


def _get_max_lane_count(length: int, item_size: int) -> int:
    return _MAX_SCRATCH_BYTES // (_SCRATCH_ELEMENTS_PER_POINT * length * item_size)


def supports_fourier_transform(params: FourierParams) -> bool:
    length = params.length
    if not isinstance(length, int) or not isinstance(params.component_count, int):
        return False
    return _get_max_lane_count(length, FLOAT64.itemsize) > 0 and math.prod(_select_radices(length)) == length


def schedule_fourier_transform(kernel: ExternKernel, unit: VectorUnit) -> FourierTransform:
    params = kernel.get_params(FourierParams)
    length = params.length
    assert isinstance(length, int) and isinstance(params.component_count, int)
    (signal,) = kernel.inputs
    row_count = kernel.input_shapes[0][0]
    register_lanes = unit.get_lane_count(signal.dtype)
    lanes = min(select_vector_width(row_count, register_lanes), register_lanes)
    while lanes > _get_max_lane_count(length, signal.dtype.itemsize):
        lanes //= 2
    twiddles = np.exp(-1j * math.tau / length * np.arange(length)).view(FLOAT64).astype(signal.dtype)
    return FourierTransform(
        signal,
        Buffer(signal.dtype, twiddles.size, Weight(twiddles)),
        kernel.buffer,
        row_count,
        params.component_count,
        _select_radices(length),
        length // 2 + 1 if params.is_onesided else length,
        params.is_inverse,
        lanes,
    )
